"""Files outside the specification. Where the meaning is plain they run with a note, and otherwise they are refused."""

import math

import numpy as np
import onnx
import pytest
from onnx import helper

import ipusim
from ipusim.cli import main
from support.contrib import normal
from support.models import onnxruntime_outputs
from support.nodes import Constant, model_of, one_node

A, B, C = normal(3, 4), normal(4, 5), normal(5)
X, W, CHANNELS = normal(2, 4, 5, 6), normal(3, 4, 2, 2), normal(4)
CODES, FILTERS = (3 * X).astype(np.int8), W.astype(np.int8)
SIGNAL, COLUMN = normal(2, 40), CHANNELS[:, None, None]
SCALES, NORM = np.float32([1, 1, 2, 3]), (CHANNELS, -CHANNELS, 2 * CHANNELS, CHANNELS**2)


def ints(*values, dtype=np.int64):
    return Constant(values, dtype)


def valid(*arguments, **keywords):
    """What onnxruntime gives for the node as the specification wants it."""
    return next(iter(onnxruntime_outputs(*one_node(*arguments, **keywords)).values()))


def node(*arguments, **keywords):
    """As `one_node`, but out of sight of ONNX's shape inference, which would refuse it."""
    model, feeds = one_node(*arguments, domain="hidden", **keywords)
    model.graph.node[0].domain = ""
    del model.opset_import[0]
    return model, feeds


def stft(signal, make):
    return make("STFT", signal, Constant(4), Constant(np.hanning(8), np.float32), opset=17)


#: For the words of each kind's note, its cases: a node, and its result.
PLAIN = {
    "not the operator's own are ignored": [
        (node("Gemm", A, B, C, act_size=16, weight_size=8, quant_bits=8), A @ B + C),
        (node("Conv", X, W, layer_name="stride 2", core=[1, 2], data_format="NCHW"), valid("Conv", X, W)),
        (node("Conv", X, W, activation="none", engine="CUDNN"), valid("Conv", X, W)),
        (node("Tanh", A, debug_mode=1, execution_order=3), np.tanh(A)),
        (node("MaxPool", X, kernel_shape=[2, 2], count_include_pad=0), valid("MaxPool", X, kernel_shape=[2, 2])),
        (node("Relu", A, consumed_inputs=[0]), np.maximum(A, 0)),
        (node("Gemm", A, B, C, broadcast=1, opset=11), A @ B + C),
        (node("BatchNormalization", X, *NORM, is_test=1, spatial=1), valid("BatchNormalization", X, *NORM)),
    ],
    "of the wrong type are converted": [
        (node("Gemm", A, B, alpha=2), 2 * A @ B),
        (node("Concat", A, A, axis=[1]), np.hstack([A, A])),
        (node("Squeeze", A[None], axes=0, opset=11), A),
    ],
    "that a later opset adds": [
        (node("LayerNormalization", B, C, C, opset=11), valid("LayerNormalization", B, C, C)),
        (node("Gelu", A, approximate="tanh", opset=17), valid("Gelu", A, approximate="tanh")),
        (node("HardSwish", A, opset=12), valid("HardSwish", A)),
        (node("Trilu", A, opset=13), np.triu(A)),
        (node("Erf", A, opset=8), np.vectorize(math.erf, "f")(A)),
    ],
    "has dropped run as they did before": [
        (node("Upsample", X, Constant(SCALES), opset=13), X.repeat(2, 2).repeat(3, 3)),
        (node("Scatter", C, ints(1), C[:1], opset=13), C[[0, 0, 2, 3, 4]]),
    ],
    "attributes or inputs of another opset": [
        (node("Unsqueeze", A, axes=[1], opset=13), A[:, None]),
        (node("Unsqueeze", A, ints(1), opset=11), A[:, None]),
        (node("ReduceMean", A, axes=[1], keepdims=0, opset=18), A.mean(1)),
        (node("ReduceMax", A, ints(0), opset=13), A.max(0, keepdims=True)),
        (node("Clip", A, min=0.0, max=0.5, opset=13), A.clip(0, 0.5)),
        (node("Slice", A, starts=[1], ends=[3], axes=[1], opset=13), A[:, 1:3]),
        (node("Pad", A, pads=[1, 0, 0, 2], opset=13), np.pad(A, [(1, 0), (0, 2)])),
        (node("Add", X, CHANNELS, broadcast=1, axis=1, opset=9), X + COLUMN),
        (node("Shape", X, start=2, opset=13), np.int64([5, 6])),
        (
            node("AveragePool", X, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, opset=9),
            valid("AveragePool", X, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        ),
    ],
    "Types that the model's opset does not allow": [
        (node("Conv", CODES, FILTERS, opset=17), valid("ConvInteger", CODES, FILTERS).astype(np.int8)),
        (node("MatMul", CODES[0, 0], CODES[0, 1].T), CODES[0, 0] @ CODES[0, 1].T),
        (node("Relu", CODES, opset=13), np.maximum(CODES, 0)),
        (node("Equal", A, abs(A), opset=9), A >= 0),
        (node("Clip", CODES, min=-2.0, max=3.0, opset=9), CODES.clip(-2, 3)),
        (node("Clip", A, Constant(0), Constant(1)), A.clip(0, 1)),
        (node("Reshape", A, ints(2, -1, dtype=np.int32)), A.reshape(2, -1)),
        (node("Where", (A > 0).astype(np.uint8), A, -A), abs(A)),
        (node("Resize", X, None, Constant(SCALES, np.float16)), X.repeat(2, 2).repeat(3, 3)),
    ],
    "by their plain meaning": [
        (stft(SIGNAL, node), stft(SIGNAL[..., None], valid)),
        (node("DFT", SIGNAL, axis=1, opset=17), valid("DFT", SIGNAL[..., None], axis=1, opset=17)),
        (node("Gemm", X, normal(120, 5), C, opset=9), X.reshape(2, -1) @ normal(120, 5) + C),
        (node("Gemm", A[None], B[None], C), A[None] @ B + C),
        (node("Conv", X, W, C[None, :3, None, None]), valid("Conv", X, W, C[:3])),
        (node("Concat", C[:0], A, A, axis=1), np.hstack([A, A])),
        (node("Resize", X, None, Constant(SCALES), ints(2, 4, 10, 18)), X.repeat(2, 2).repeat(3, 3)),
        (node("PRelu", X, CHANNELS), np.where(X < 0, COLUMN * X, X)),
        (node("BatchNormalization", X, *NORM, spatial=0, opset=7), valid("BatchNormalization", X, *NORM)),
        (
            node("GroupNormalization", X, *NORM[:2], num_groups=2, opset=18),
            valid("GroupNormalization", X, *NORM[:2], num_groups=2),
        ),
        (node("GridSample", X, W[:2], mode="bilinear"), valid("GridSample", X, W[:2], mode="linear")),
    ],
    "has an old opset": [
        (node("Gemm", A, B, C, broadcast=1, opset=6), A @ B + C),
        (node("Mul", X, CHANNELS, broadcast=1, axis=1, opset=6), X * COLUMN),
        (node("Greater", X, CHANNELS, broadcast=1, axis=1, opset=1), X > COLUMN),
        (node("PRelu", X[..., :4], CHANNELS, opset=6), np.where(X < 0, COLUMN * X, X)[..., :4]),
        (node("BatchNormalization", X, *NORM, is_test=1, opset=6), valid("BatchNormalization", X, *NORM)),
        (node("Dropout", A, is_test=1, opset=6), A),
        (
            node("AveragePool", X, kernel_shape=[2, 2], pads=[1] * 4, opset=1),
            valid("AveragePool", X, kernel_shape=[2, 2], pads=[1] * 4),
        ),
        (node("Cast", A, to="INT32", opset=1), A.astype(np.int32)),
        (node("Reshape", A, shape=[0, 2, -1], opset=1), A.reshape(3, 2, 2)),
        (node("Concat", A, A, opset=1), np.hstack([A, A])),
        (node("Clip", A, min=0.0, opset=1), A.clip(0)),
        (node("Tile", A, Constant(2, np.float32), Constant(1, np.float32), opset=1), np.tile(A, (1, 2))),
        (node("Pad", A, paddings=[1, 2, 2, 0], opset=1), np.pad(A, [(1, 2), (2, 0)])),
        (node("Upsample", X, height_scale=2.0, width_scale=3.0, opset=1), X.repeat(2, 2).repeat(3, 3)),
        (node("Split", A, split=[1, 2], outputs=2, opset=2), A[:1]),
    ],
    "Experimental operators": [
        *(
            (node(name, A, alpha=0.5, beta=2.0, opset=8), valid(name, A, alpha=0.5, beta=2.0, opset=8))
            for name in ("Affine", "ScaledTanh", "ParametricSoftplus")
        ),
        (node("Scale", A, scale=3.0, opset=8), 3 * A),
        (node("ImageScaler", X, scale=2.0, bias=CHANNELS.tolist(), opset=8), 2 * X + COLUMN),
        (node("Crop", X, border=[1, 2, 0, 1], opset=8), valid("Crop", X, border=[1, 2, 0, 1], opset=8)),
        (node("Crop", X, border=[1, 2, 0, 0], scale=[2, 3], opset=8), X[:, :, 2:4, 1:4]),
        (node("DynamicSlice", A, ints(1), ints(3), ints(1), opset=9), A[:, 1:3]),
        (
            node("ConstantFill", ints(2, 3), input_as_shape=1, extra_shape=[4], value=1.5, opset=7),
            np.full((2, 3, 4), 1.5, np.float32),
        ),
    ],
}


@pytest.mark.parametrize(
    ("note", "case", "expected"),
    [
        pytest.param(note, case, expected, id=f"{case[0].graph.node[0].op_type} {note}")
        for note, cases in PLAIN.items()
        for case, expected in cases
    ],
)
def test_what_is_plain_runs_with_a_note(note, case, expected):
    model, feeds = case
    with ipusim.Session(model, tiles=3, spread=True) as session:
        found = next(iter(session.run(feeds).values()))
        assert any(note in each for each in session.profile.notes)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)


AMBIGUOUS = [
    (node("MatMul", A, B, adj_x=1), "adj_x, and ignoring it could change the result"),
    (node("Softmax", A, log=1), "log, and ignoring it could change the result"),
    (node("Gemm", A, B, transb=0), "transb, and that may stand for transB"),
    (node("LeakyRelu", A, alhpa=0.5), "alhpa, and that may stand for alpha"),
    (node("Softmax", A, axes=[0]), "no attribute axes"),
    (node("Conv", X, W, stride=2), "stride, and that may stand for strides"),
    (node("Conv", X, W, activation="Relu"), "activation, and ignoring it could change"),
    (node("Conv", X, W, tensors="NHWC"), "tensors, and ignoring it could change"),
    (node("MatMul", A, B, transpose_b=1), "transpose_b, and ignoring it could change"),
    (node("Gemm", A, B, transA=0.5), "transA must be INT, not FLOAT"),
    (node("Gelu", A, fast=1, opset=12), "without the attribute fast, so it may be a tool's own"),
    (node("MeanVarianceNormalization", X, opset=8), "not in opset 8"),
    (node("Unsqueeze", A, ints(0), axes=[1], opset=13), "no attribute axes"),
    (node("Resize", X, None, Constant(SCALES), opset=10), "at most 2 input"),
    (node("Add", A, CODES[0, 0, :3, :4].astype(np.int64)), "one type, but are float32 and int64"),
    (node("Conv", CODES, FILTERS, np.int32([1, 2, 3])), "one type, but are int8 and int32"),
    (node("Resize", X, None, Constant(SCALES), ints(2, 4, 10, 12)), "either scales or sizes"),
    (node("Sigmoid", CODES), "cannot be int8"),
    (node("AveragePool", CODES, kernel_shape=[2, 2]), "cannot be int8"),
    (node("Clip", CODES, max=2.5, opset=9), "max is 2.5, which is no int8"),
    (stft(normal(40, 2), node), r"must be \(batch, samples, 1 or 2\)"),
    (node("Pad", A, paddings=[1, 2, 0, 0], opset=1), "paddings two orders"),
    (node("BatchNormalization", X, *NORM, is_test=0, opset=6), "is_test asks for the opposite"),
    (node("Dropout", A, is_test=0, opset=9), "not clear whether it trains"),
    (node("ConstantFill", opset=7), "either the attribute shape or its input"),
]


@pytest.mark.parametrize(("case", "message"), AMBIGUOUS, ids=[message for _, message in AMBIGUOUS])
def test_what_is_ambiguous_is_refused_by_name(case, message):
    with pytest.raises(ipusim.Error, match=f"{case[0].graph.node[0].op_type}.*{message}"):
        ipusim.Session(case[0], tiles=2).run(case[1])


def test_a_valid_model_has_no_note():
    assert ipusim.estimate(node("Gemm", A, B, C, opset=7)[0], tiles=2).notes == ()


def test_a_file_from_before_opsets_has_the_first():
    model, feeds = node("Reshape", A, shape=[2, -1])
    model.ir_version = 2
    model.ClearField("opset_import")
    np.testing.assert_array_equal(ipusim.Session(model, tiles=2).run(feeds)["y"], A.reshape(2, -1))


def test_an_old_dropout_trains_unless_it_is_told_not_to():
    model, feeds = node("Dropout", np.ones(4000, np.float32), ratio=0.75, opset=6)
    with ipusim.Session(model, tiles=2) as session:
        y = session.run(feeds)["y"]
        assert any("results are random: Dropout" in note for note in session.profile.notes)
    assert set(y) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.1)


def chain():
    """Eight nodes, each with an attribute of its own."""
    nodes = [helper.make_node("Tanh", [f"h{n}"], [f"h{n + 1}"], **{f"hint{n}": 1}) for n in range(8)]
    return model_of(nodes, {"h0": normal(4, 3)}, ["h8"])


@pytest.mark.parametrize("options", [{}, {"gradients": ["h0"]}, {"ipus": 2, "micro_batches": 2}])
def test_a_kind_has_one_short_note_however_the_model_is_compiled(options):
    model = chain()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.output[0].ClearField("type")
    notes = ipusim.estimate(model, tiles=2, dims={"batch": 4}, **options).summary()["notes"]
    (note,) = (each for each in notes if "hint" in each)
    assert note.endswith("hint5 of Tanh; and 2 more.")


def test_a_note_reaches_the_terminal_and_outlasts_a_saved_profile(tmp_path, capsys):
    onnx.save(chain(), model := tmp_path / "model.onnx")
    assert main(["estimate", str(model), "--tiles", "2", "--profile", str(profile := tmp_path / "saved.profile")]) == 0
    assert "are ignored: hint0 of Tanh" in " ".join(capsys.readouterr().out.split())
    assert any("hint0 of Tanh" in note for note in ipusim.load_profile(profile).notes)
