"""The operators that onnxruntime's quantiser writes, and the bytes that quantised weights take."""

import copy

import numpy as np
import pytest
from onnx import helper, numpy_helper

import ipusim
from support.chips import text_model
from support.contrib import TILES, contrib, normal
from support.models import onnxruntime_outputs
from support.nodes import Constant, assert_matches_onnxruntime, one_node, run_model


def codes(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def weights(*shape, dtype=np.int8):
    """Of 7 bits, since onnxruntime's sums of pairs saturate on processors without VNNI."""
    return Constant(codes(*shape, dtype=dtype) // 2)


def scales(*shape):
    return Constant(np.random.default_rng(shape).uniform(0.002, 0.01, shape), np.float32)


def steps(scale, zero, dtype=np.uint8):
    return Constant(scale, np.float32), None if zero is None else Constant(zero, dtype)


def qlinear(dtype):
    a, b, image = codes(2, 6, 9, dtype=dtype), codes(6, 1, dtype=dtype), codes(2, 4, 7, 6, dtype=dtype)
    low, middle = np.iinfo(dtype).min, np.iinfo(dtype).min + 128
    first, second, y = (
        steps(0.0313, middle - 9, dtype),
        steps(0.0171, middle + 4, dtype),
        steps(0.0437, middle - 3, dtype),
    )
    shares, halves, whole = steps(1 / 256, low, dtype), steps(0.5, middle, dtype), steps(1.0, middle + 1, dtype)
    pool = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}
    cases = {
        "add": contrib("QLinearAdd", a, *first, b, *second, *y),
        "add with ties": contrib("QLinearAdd", a, *halves, a[::-1], *halves, *whole),
        "add without a zero point": contrib("QLinearAdd", b, *first, a, *second, y[0]),
        "mul": contrib("QLinearMul", a, *first, b, *second, *y),
        "sigmoid": contrib("QLinearSigmoid", a, *first, *shares),
        "leaky relu": contrib("QLinearLeakyRelu", a, *first, *second, alpha=0.2),
        "softmax": contrib("QLinearSoftmax", a, *first, *shares, axis=1),
        "old softmax": contrib("QLinearSoftmax", a, *first, *steps(1 / 255, low, dtype), axis=1),
        "concat": contrib("QLinearConcat", *y, a, *first, a[:, :2], *y, a, *second, axis=-2),
        "where": contrib("QLinearWhere", normal(2, 1, 9) > 0, a, *first, b, *y, *y),
        "pool": contrib("QLinearAveragePool", image, *first, *second, **pool),
        "pool that counts pads": contrib("QLinearAveragePool", image, *first, *y, count_include_pad=1, **pool),
        "pool with channels last": contrib(
            "QLinearAveragePool", image, *first, *y, channels_last=1, ceil_mode=1, **pool
        ),
        "global pool": contrib("QLinearGlobalAveragePool", image, *first, *second),
        "global pool with channels last": contrib("QLinearGlobalAveragePool", image, *first, *y, channels_last=1),
        "max pool": contrib("NhwcMaxPool", image, **pool),
        "conv with channels last": contrib(
            "QLinearConv",
            *(image, *first, weights(4, 3, 3, 2), scales(4), Constant([0] * 4, np.int8), *y, BIAS[:4]),
            channels_last=1,
            group=2,
            **pool,
        ),
        "gemm": contrib("QGemm", a[0], *first, weights(5, 9), scales(5), weights(5), BIAS[:5], *y, transB=1, alpha=0.7),
        "gemm to floats": contrib("QGemm", a[0], *first, weights(6, 5), scales(), weights(), transA=1),
    }
    for name, opset in ("softmax", 13), ("old softmax", 11):  # `one_node` takes `opset` for the model's.
        cases[name][0].graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return {f"{name} of {dtype.__name__}": case for name, case in cases.items()}


def lstm(directions, *by_column, dtype=np.int8, given=(None,) * 4, **attributes):
    w, r = weights(directions, 6, 20, dtype=dtype), weights(directions, 5, 20, dtype=dtype)
    zero = Constant(np.full((directions, *by_column), 0 if dtype == np.int8 else 61, dtype))
    w_scale = scales(directions, *by_column)
    parameters = w_scale, zero, Constant(w_scale.value[::-1] * 2), zero
    inputs = normal(4, 3, 6), w, r, normal(directions, 40), *given, *parameters
    return contrib("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=5, **attributes)


def embed(has_segments):
    shapes = (11, 8), (6, 8), (2, 8), (8,), (8,)
    parts = [(Constant(codes(*shape)), *steps(0.01 * (n + 1), 100 + n)) for n, shape in enumerate(shapes)]
    parts[2] = parts[2] if has_segments else [None] * 3
    (tables, *parameters), ids = zip(*parts, strict=True), np.array([[4, 0, 10], [1, 2, 3]], np.int32)
    inputs = ids, ids % 2 if has_segments else None, *tables, np.minimum(ids, 1), *parameters[0], *parameters[1]
    return contrib("QEmbedLayerNormalization", *inputs, outputs=2)


def attention(*optional, scale=(), **attributes):
    inputs = codes(2, 3, 12), weights(12, 48), normal(48), np.float32(0.01), scales(*scale)
    return contrib("QAttention", *inputs, *optional, num_heads=2, **attributes)


def levels(kind, block, inner=24, columns=5):
    """The blocks straddle the rows."""
    parts = Constant(codes(inner * columns // 2)), scales(-(-inner * columns // block))
    return contrib("MatMulBnb4", normal(2, inner), *parts, K=inner, N=columns, block_size=block, quant_type=kind)


BIAS, X, A = np.arange(-900, 900, 200, np.int32), normal(2, 3, 16), codes(2, 3, 16)
STATES = normal(2, 3, 5), normal(2, 3, 5)[::-1]
CASES = {
    **qlinear(np.uint8),
    "dynamic": contrib("DynamicQuantizeMatMul", X, weights(16, 5), scales()),
    "dynamic by column": contrib("DynamicQuantizeMatMul", X, weights(16, 5), scales(5), weights(5), normal(5)),
    "dynamic of zeros": contrib("DynamicQuantizeMatMul", 0 * X, weights(16, 5, dtype=np.uint8), *steps(0.1, 60)),
    "to floats": contrib(
        "MatMulIntegerToFloat", A, weights(16, 5), np.float32(0.02), scales(5), np.uint8(99), weights(5), normal(5)
    ),
    "to floats, of activations": contrib("MatMulIntegerToFloat", A, codes(2, 16, 4), scales(), scales(1)),
    "attention": attention(),
    "attention by column": attention(np.array([2, 3], np.int32), np.uint8(120), weights(48), scale=(48,)),
    "attention with a past": attention(
        None, np.uint8(120), weights(), normal(2, 2, 2, 4, 8), unidirectional=1, outputs=2
    ),
    "embedding": embed(has_segments=True),
    "embedding without segments": embed(has_segments=False),
    "lstm": lstm(1, dtype=np.uint8),
    "lstm both ways": lstm(2, 20, given=(None, *STATES, normal(2, 15)), direction="bidirectional"),
    "fp4": levels(0, 16),
    "nf4": levels(1, 32),
    "16-bit matmul": contrib("MatMulInteger16", codes(3, 4, dtype=np.int16) // 9, weights(4, 2, dtype=np.int16)),
    "quantise to 16 bits": contrib("QuantizeLinear", X, *steps(1e-4, 30000, np.uint16), opset=13),
    "quantise by axis": contrib("QuantizeLinear", X, scales(3), weights(3), axis=1),
    "dequantise 16 bits": contrib("DequantizeLinear", codes(3, 4, dtype=np.int16), *steps(0.1, -7, np.int16), opset=13),
    "dequantise a bias": contrib("DequantizeLinear", BIAS, scales(9), axis=0),
    "a matmul by weights with zero points": one_node("MatMulInteger", A, weights(16, 5), np.uint8(7), weights(5)),
    "a conv by weights with a zero point": one_node(
        "ConvInteger",
        codes(2, 4, 6),
        weights(6, 2, 3, dtype=np.uint8),
        np.uint8(7),
        Constant(60, np.uint8),
        group=2,
        pads=[1, 2],
    ),
}
SIGNED = qlinear(np.int8)


@TILES
@pytest.mark.parametrize("case", [*CASES, *(pytest.param(name, marks=pytest.mark.thorough) for name in SIGNED)])
def test_against_onnxruntime(case, tiles):
    """The tolerance is less than one step of any code."""
    assert_matches_onnxruntime(*(CASES | SIGNED)[case], rtol=1e-5, tiles=tiles)


def test_each_filter_of_a_convolution_can_have_its_own_zero_point():
    x, w, zero = codes(2, 4, 6), weights(6, 2, 3), weights(6)
    found = run_model(*one_node("ConvInteger", x, w, None, zero, group=2))["y"]
    real = one_node("Conv", x.astype(np.float32), w.value.astype(np.float32) - zero.value[:, None, None], group=2)
    np.testing.assert_array_equal(found, onnxruntime_outputs(*real)["y"])


@pytest.mark.parametrize(("case", "axis"), [("dynamic", 0), ("lstm both ways", 1)])
def test_each_micro_batch_is_quantised_by_its_own_range(case, axis):
    model, feeds = copy.deepcopy(CASES[case])
    x, constants = feeds["x0"], {name: value for name, value in feeds.items() if name not in ("x0", "x5", "x6")}
    model.graph.node[0].input[5:7] = [""] * len(model.graph.node[0].input[5:7])
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    del model.graph.input[1:], model.graph.output[1:]
    model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = "batch"
    samples = np.split(x, x.shape[axis], axis)
    with ipusim.Session(model, tiles=2, micro_batches=len(samples)) as session:
        (found,) = session.run({"x0": x}).values()
        assert any("each part of the batch alone" in note for note in session.profile.notes)
    alone = [next(iter(onnxruntime_outputs(model, {"x0": each}).values())) for each in samples]
    np.testing.assert_allclose(found, np.concatenate(alone, 2 * axis), rtol=1e-5, atol=1e-6)


def test_the_scales_of_quantised_weights_do_not_train():
    model, _ = contrib("DynamicQuantizeMatMul", X, weights(16, 5), scales(5), None, Constant(normal(5)))
    with ipusim.TrainingSession(model, ipusim.SGD(0.1), loss="mse", tiles=2) as session:
        assert list(session.trainable) == ["x4"]


def qdq(text, x, shape, dtype=np.int8, axis=0, **others):
    text = f"g (float{x} x) => (float[] y) {{ w = DequantizeLinear <axis = {axis}> (q, s, z) {text} }}"
    count = shape[axis]
    model = text_model(text, q=codes(*shape, dtype=dtype), s=scales(count).value, z=codes(count, dtype=dtype), **others)
    return model, {"x": normal(*x)}


SMALL = {
    "conv": qdq("y = Conv(x, w)", [1, 32, 3, 3], (24, 32, 3, 3)),
    "pointwise conv": qdq("y = Conv <strides = [2, 2]> (x, w)", [1, 256, 3, 3], (24, 256, 1, 1), np.uint8),
    "depthwise conv": qdq("y = Conv <group = 8> (x, w)", [1, 8, 15, 15], (8, 1, 13, 13)),
    "transposed conv": qdq("y = ConvTranspose <strides = [2, 2]> (x, w)", [1, 32, 2, 2], (32, 24, 3, 3), axis=1),
    "conv and norm": qdq(
        "c = Conv(x, w) y = BatchNormalization(c, s, b, b, s)", [1, 32, 3, 3], (24, 32, 3, 3), b=normal(24)
    ),
    "conv of 16 bits": qdq("y = Conv(x, w)", [1, 32, 3, 3], (24, 32, 3, 3), np.int16),
    "gemm": qdq("y = Gemm <transB = 1> (x, w)", [2, 256], (24, 256)),
    "matmul of 16 bits": qdq("y = MatMul(x, w)", [2, 256], (256, 24), np.uint16, axis=1),
    "a table that is added": qdq("y = Add(x, w)", [2, 24, 256], (24, 256)),
    "nf4": levels(1, 64, 256, 24),
    "integer matmul": one_node("MatMulInteger", codes(2, 256), weights(256, 24), None, weights(24)),
    "integer conv": one_node("ConvInteger", codes(1, 32, 3, 3), weights(24, 32, 3, 3), None, weights()),
}


@pytest.mark.parametrize("case", SMALL)
def test_quantised_weights_take_no_more_bytes_than_in_their_file(case):
    model, feeds = SMALL[case]
    with ipusim.Session(model, tiles=2) as session:
        found, (chip,) = session.run(feeds)["y"], session.profile.summary()["chips"]
    assert chip["resident_bytes"] < 1.1 * sum(len(each.raw_data) for each in model.graph.initializer)
    expected = onnxruntime_outputs(model, feeds, optimize=False)["y"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (contrib("QLinearAdd", X, *steps(1, 0), A, *steps(1, 0), *steps(1, 0)), "A and its zero point must both be"),
        (contrib("QLinearAdd", A, scales(3), None, A, *steps(1, 0), *steps(1, 0)), "A's scale must be a single number"),
        (contrib("QLinearSigmoid", A, None, None, *steps(1, 0)), "its input x_scale is missing"),
        (contrib("QLinearSoftmax", A, *steps(1, 0), *steps(1, 0)), "the attribute opset is missing"),
        (contrib("QLinearConcat", *steps(1, 0), A, scales(), axis=0), "needs a scale and a zero point"),
        (contrib("QGemm", A[0], *steps(1, 0), weights(16, 2), scales(), None, None, scales()), "given together"),
        (contrib("QGemm", A[0], *steps(1, 0), weights(16, 2), scales(), beta=2.0), "the attribute beta"),
        (contrib("DynamicQuantizeMatMul", A, weights(16, 5), scales()), "only float32"),
        (attention(do_rotary=1), "do_rotary"),
        (lstm(1, layout=1), "the attribute layout"),
        (lstm(1, 7), r"W_scale must have the shape \[1, 20\]"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
