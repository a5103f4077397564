"""Weights of 4 and 8 bits, from a file or by the option `quantize`."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ipusim
from support.chips import run_on_chips, text_model
from support.models import onnxruntime_outputs
from support.systems import weights_for

TINY = ipusim.load_target(overrides={"tiles": 4, "tile_memory_bytes": 2048})
MACHINES = {
    "1 tile": {"tiles": 1},
    "7 tiles": {"tiles": 7, "spread": True},
    "slices": {"tiles": 6, "splits": {"y": {"inner_slices": 3, "columns": 2}}},
    "pipeline": {"tiles": 3, "ipus": 2, "micro_batches": 2},
    "pieces": {"target": TINY.with_tiles(1), "ipus": 4},
    "tensor parallel": {"tiles": 3, "tensor_parallel": 2},
    "offloaded": {"tiles": 5, "io_tiles": 1, "offload": "weights"},
}
on_machines = pytest.mark.parametrize("options", MACHINES.values(), ids=MACHINES)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def codes(shape, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(2).integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def rounded(weight, bits, axis=0):
    """Each group of 32 inputs in steps of its largest weight over the lowest code."""
    found, low = np.moveaxis(weight.copy(), axis, 0), -(2 ** (bits - 1))
    for start in range(0, len(found), 32):
        group = found[start : start + 32]
        step = np.take_along_axis(group, np.abs(group).argmax(axis=0)[None], 0) / low
        group[...] = np.rint(group / step).clip(low, -low - 1) * step
    return np.moveaxis(found, 0, axis)


def resident_bytes(profile):
    return sum(chip["resident_bytes"] for chip in profile.summary()["chips"])


def assert_matches(model, feeds, oracle=None, **options):
    outputs, profile = run_on_chips(model, feeds, **options)
    for name, expected in onnxruntime_outputs(oracle or model, feeds).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=0, atol=2e-6 * np.abs(expected).max())
    return profile


def exactly(model):
    """onnxruntime would join a DequantizeLinear and a MatMul into a product that rounds the activations."""
    shown = onnx.ModelProto.FromString(model.SerializeToString())
    for node in shown.graph.node:
        if node.op_type == "DequantizeLinear":
            shown.graph.output.append(onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None))
    return shown


def assert_file_matches(model, feeds, **options):
    outputs, profile = run_on_chips(model, feeds, **options)
    expected = onnxruntime_outputs(exactly(model), feeds)["y"]
    np.testing.assert_allclose(outputs["y"], expected, rtol=0, atol=2e-6 * np.abs(expected).max())
    return profile


@on_machines
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_layers_multiply_by_the_rounded_weights(bits, options):
    text = """g (float[batch, 80] x) => (float[batch, 36] y) {
        h = Gemm <transB = 1> (x, v) t = Tanh(h) y = MatMul(t, w) }"""
    v, w = weights_for(v=(64, 80), w=(64, 36)).values()
    oracle = text_model(text, v=rounded(v, bits, 1), w=rounded(w, bits))
    assert_matches(text_model(text, v=v, w=w), {"x": normal(4, 80)}, oracle, quantize=f"int{bits}", **options)


@on_machines
def test_a_tied_embedding_is_quantised_once(options):
    text = """g (int64[batch] x) => (float[batch, 70] y) {
        h = Gather(table, x) t = Tanh(h) head = Transpose(table) y = MatMul(t, head) }"""
    table, feeds = normal(70, 96), {"x": np.array([3, 69, -2, 3])}
    oracle = text_model(text, table=rounded(table, 4, 1))
    profile = assert_matches(text_model(text, table=table), feeds, oracle, quantize="int4", **options)
    if options == {"tiles": 1}:
        assert resident_bytes(profile) == 70 * 96 // 2 + 70 * 3 * 4


@pytest.mark.parametrize(
    ("text", "shapes", "axis"),
    [
        ("y = MatMul(w, x)", {"w": (5, 40), "x": (40, 3)}, 1),
        ("y = MatMul(x, w)", {"w": (2, 40, 5), "x": (2, 3, 40)}, 1),
        ("y = MatMul(x, w)", {"w": (2, 40, 5), "x": (4, 2, 3, 40)}, 1),
        ("y = MatMul(w, x)", {"w": (2, 5, 40), "x": (2, 40, 3)}, 2),
        ("y = ConvTranspose <strides = [2, 2]> (x, w)", {"w": (4, 6, 3, 3), "x": (1, 4, 5, 5)}, None),
        ("y = Conv <group = 2> (x, w)", {"w": (6, 4, 3, 3), "x": (1, 8, 5, 5)}, None),
    ],
)
def test_any_product_can_be_quantised(text, shapes, axis):
    text, w = f"g (float{list(shapes['x'])} x) => (float[] y) {{ {text} }}", normal(*shapes["w"])
    expected = rounded(w, 4, axis) if axis else rounded(w.reshape(len(w), -1), 4, 1).reshape(w.shape)
    feeds, oracle = {"x": normal(*shapes["x"]) + 1}, text_model(text, w=expected)
    profile = assert_matches(text_model(text, w=w), feeds, oracle, quantize="int4", tiles=3, spread=True)
    assert resident_bytes(profile) < w.nbytes / 4


@on_machines
@pytest.mark.parametrize(
    ("dtype", "attributes", "shape", "has_zeros"),
    [
        (ml_dtypes.int4, "axis = 0, block_size = 16", (5, 60), False),
        (ml_dtypes.uint4, "axis = 0, block_size = 32", (3, 60), True),
        (ml_dtypes.uint4, "axis = 1, block_size = 16", (72, 4), True),
        (np.int8, "axis = 1", (60,), True),
        (np.uint8, "axis = 0", (72,), True),
        (np.int8, "axis = 1", (), False),
    ],
)
def test_weights_that_a_file_has_packed(dtype, attributes, shape, has_zeros, options):
    parts = {"w": codes((72, 60), dtype), "s": normal(*shape), **({"z": codes(shape, dtype)} if has_zeros else {})}
    body = f"d = DequantizeLinear <{attributes}> ({', '.join(parts)}) y = MatMul(x, d)"
    model = text_model(f"g (float[batch, 72] x) => (float[batch, 60] y) {{ {body} }}", **parts)
    profile = assert_file_matches(model, {"x": normal(2, 72)}, **options)
    if options == {"tiles": 1}:
        sizes = (x.size * (4 if x.dtype == np.float32 else ml_dtypes.iinfo(x.dtype).bits / 8) for x in parts.values())
        assert resident_bytes(profile) <= sum(sizes)


@pytest.mark.parametrize(
    ("body", "shape", "x"),
    [
        ("y = Gemm <transB = 1> (x, d)", (6, 32), normal(2, 32)),
        ("y = Gather(d, x)", (6, 32), np.array([[5, 0], [1, 5]])),
        ("y = Conv(x, d)", (3, 32, 2), normal(1, 32, 5)),
        ("t = Transpose <perm = [0, 2, 1]> (d) y = MatMul(x, t)", (3, 32, 2), normal(3, 4, 2)),
    ],
)
def test_packed_weights_stay_small_for_each_reader(body, shape, x):
    kind, scales = "float" if x.dtype == np.float32 else "int64", normal(shape[0], 2, *shape[2:])
    text = f"""g ({kind}{list(x.shape)} x) => (float[] y) {{
        d = DequantizeLinear <axis = 1, block_size = 16> (w, s) {body} }}"""
    model = text_model(text, w=codes(shape, ml_dtypes.int4), s=scales)
    assert resident_bytes(assert_file_matches(model, {"x": x}, tiles=1)) == np.prod(shape) // 2 + scales.nbytes
    assert_file_matches(model, {"x": x}, tiles=5, spread=True)


def contrib_model(text, **weights):
    model = text_model(text, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@on_machines
@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, np.uint8), (4, np.float32), (8, None), (8, np.uint8)])
def test_matmul_n_bits(bits, zeros, options):
    parts = {"w": codes((60, 5, 2 * bits), np.uint8), "s": normal(60, 5)}
    if zeros:
        parts["z"] = codes((60, (5 * bits + 7) // 8), zeros) if zeros == np.uint8 else 8 + normal(60, 5)
    inputs = f'w, s, {"z" if zeros else chr(34) * 2}, "", bias'
    text = f"""g (float[batch, 72] x) => (float[batch, 60] y) {{
        y = com.microsoft.MatMulNBits <K = 72, N = 60, bits = {bits}, block_size = 16> (x, {inputs}) }}"""
    assert_matches(contrib_model(text, bias=normal(60), **parts), {"x": normal(2, 72)}, **options)


@pytest.mark.parametrize(("dtype", "width"), [(np.uint8, 32), (ml_dtypes.int4, 64), (ml_dtypes.uint4, 64)])
def test_gather_block_quantized(dtype, width):
    text = """g (int64[3] x) => (float[3, 64] y) {
        y = com.microsoft.GatherBlockQuantized <block_size = 16> (w, x, s) }"""
    model = contrib_model(text, w=codes((9, width), dtype), s=normal(9, 4))
    assert resident_bytes(assert_matches(model, {"x": np.array([8, 0, 2])}, tiles=1)) == 9 * 32 + 9 * 4 * 4


def test_int4_takes_a_third_of_float16_and_unpacking_takes_time():
    model = text_model("g (float[1, 4096] x) => (float[1, 4096] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((4096, 4096), np.float32), "w"))
    half, int8, int4 = (ipusim.estimate(model, precision="float16", quantize=kind) for kind in (None, "int8", "int4"))
    assert resident_bytes(int4) / resident_bytes(half) == pytest.approx(1 / 4 + 1 / 32, abs=1e-3)
    assert resident_bytes(int8) / resident_bytes(half) == pytest.approx(1 / 2 + 1 / 32, abs=1e-3)
    assert half.memory.max_tile_bytes - int4.memory.max_tile_bytes > 0.6 * resident_bytes(half) / 1472
    assert int4.cycles.compute > int8.cycles.compute > half.cycles.compute + 4096**2 / 1472


def test_gradients_pass_through_packed_weights():
    text, w = "g (float[2, 40] x) => (float[2, 7] y) { y = MatMul(x, w) }", normal(40, 7)
    found, _ = run_on_chips(text_model(text, w=w), {"x": normal(2, 40)}, gradients=["x"], quantize="int4", tiles=3)
    np.testing.assert_allclose(found["x.grad"], np.ones((2, 7)) @ rounded(w, 4).T, atol=1e-5)


def test_numerics_blame_the_node_that_quantising_harms_and_keeping_it_helps():
    text = "g (float[4, 64] x) => (float[4, 64] y) { h = MatMul(x, fine) y = MatMul(h, coarse) }"
    model = text_model(text, fine=codes((64, 64), ml_dtypes.int4).astype(np.float32), coarse=normal(64, 64))
    feeds = {"x": normal(4, 64)}
    expected = onnxruntime_outputs(model, feeds)["y"]
    session = ipusim.Session(model, tiles=4, quantize="int4")
    worst, error = session.numerics(feeds, suggest=False).nodes[0], session.run(feeds)["y"] - expected
    assert worst.name == "y"
    assert worst.error == pytest.approx(np.linalg.norm(error) / np.linalg.norm(expected), rel=0.01)
    spared = ipusim.Session(model, tiles=4, quantize="int4", keep_float32=["y"]).run(feeds)["y"]
    assert np.linalg.norm(spared - expected) < np.linalg.norm(error) / 2


def test_groups_of_zeros_stay_zeros():
    model = text_model("g (float[1, 32] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=np.zeros((32, 4), np.float32))
    assert not ipusim.Session(model, tiles=2, quantize="int4").run({"x": normal(1, 32)})["y"].any()


def test_arithmetic_in_four_bits_is_refused():
    text = "g (float[4] x) => (float[4] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    with pytest.raises(ipusim.Error, match=r"QuantizeLinear node q: .* 4 bits only as weights"):
        ipusim.estimate(text_model(text, s=np.float32(1), z=np.array(0, ml_dtypes.int4)))


def test_a_note_says_when_nothing_is_quantised():
    model = text_model("g (float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=normal(4, 4))
    assert "--quantize changes nothing" in " ".join(ipusim.estimate(model, quantize="int8").notes)


def test_a_tile_graph_is_not_quantised():
    with pytest.raises(ipusim.Error, match="are for models"):
        ipusim.estimate(lambda graph: graph.output("y", graph.input("x", 4)), quantize="int4")
