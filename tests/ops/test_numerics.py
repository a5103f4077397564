"""The numerical promises: precision, the five core families, and edge cases that other runtimes have got wrong."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper

import ipusim
from ipusim import ops
from support.nodes import Constant, model_of, one_node, run_model

INF, NAN = np.inf, np.nan
half = functools.partial(np.array, dtype=np.float16)
single = functools.partial(np.array, dtype=np.float32)


@pytest.fixture(params=[1, 3, None], ids=["1 tile", "3 tiles", "all tiles"])
def options(request):
    return {"tiles": request.param, "spread": True}


def run(model, feeds, **options):
    return ipusim.Session(model, **options).run(feeds)


def assert_is(y, expected, dtype):
    """Right to the precision of its type."""
    assert (y.shape, y.dtype) == (np.shape(expected), dtype)
    np.testing.assert_allclose(y, expected, rtol=1e-3 if dtype == np.float16 else 1e-6 if y.dtype.kind == "f" else 0)


def through_python(function, *arrays, dy=None, **options):
    """A function's result and, for floats, the gradient of each operand."""
    graph, feeds = ipusim.Graph(**options), {f"x{number}": x for number, x in enumerate(arrays)}
    inputs = [graph.input(name, x.shape, x.dtype) for name, x in feeds.items()]
    graph.output("y", y := function(*inputs))
    if y.dtype.kind == "f":
        seed = None if dy is None else graph.constant(dy)
        for name, gradient in zip(feeds, ops.gradients(y, inputs, seed), strict=True):
            graph.output(f"{name}.grad", gradient)
    return list(run(graph, feeds).values())


def through_onnx(model, feeds, **options):
    return list(run(model, feeds, gradients=[n for n, x in feeds.items() if x.dtype.kind == "f"], **options).values())


def test_float16_is_computed_in_float32_and_reduced_in_float32(options):
    y, _ = through_python(lambda x: ops.map(lambda x: x * x / x, x), half([300]), **options)
    assert_is(y, [300], np.float16)
    x = half([2048] + [1] * 3000 + [6e4] * 6 + [-6e4] * 6)
    assert_is(run(*one_node("ReduceSum", x), **options)["y"], [5048], np.float16)


@pytest.mark.parametrize("mask", [np.finfo(np.float32).min, [0, -3.4e38, -3.4e38]], ids=["scalar", "tensor"])
def test_half_precision_keeps_an_attention_mask_finite(mask, options):
    nodes = [
        helper.make_node("Mul", ["hidden", "mask"], ["bias"]),
        helper.make_node("Softmax", ["bias"], ["y"]),
    ]
    feeds = {"hidden": single([[0, 0, 1], [0, 1, 1]])}
    y = run(model_of(nodes, feeds, constants={"mask": single(mask)}), feeds, precision="float16", **options)["y"]
    assert_is(y, [[0.5, 0.5, 0], [1, 0, 0]], np.float32)


def test_half_precision_keeps_a_maps_scalars_in_float32(options):
    nodes = [helper.make_node("Div", ["epsilon", "x"], ["y"])]
    feeds = {"x": single([2**-24])}
    model = model_of(nodes, feeds, constants={"epsilon": single(1e-12)})
    assert run(model, feeds, precision="float16", **options)["y"] == np.float16(1e-12 * 2**24)
    model, feeds = one_node("LayerNormalization", single([[3, 3]]), single([1, 1]), epsilon=1e-12)
    assert_is(run(model, feeds, precision="float16", **options)["y"], [[0, 0]], np.float32)


@pytest.mark.parametrize(("value", "stored"), [(0.1, np.float16(0.1)), (-1e9, -65504), (-INF, -INF)])
def test_half_precision_rounds_padding_like_a_constant_in_any_grouping(value, stored):
    nodes = [
        helper.make_node("Pad", ["x", "pads", "value"], ["padded"]),
        helper.make_node("Sub", ["padded", "c"], ["y"]),
    ]
    feeds, c = {"x": single([1, 2, 3])}, np.float32(0.1)
    model = model_of(nodes, feeds, constants={"pads": [0, 6], "value": single(value), "c": c})
    assert_is(run_model(model, feeds, precision="float16")["y"][3:], half([stored - c] * 6), np.float32)


@pytest.mark.parametrize("size", [3, 30], ids=["while compiling", "when loading"])
def test_half_precision_keeps_a_folded_cast_from_integers_in_float32(size):
    nodes = [helper.make_node("Cast", ["counts"], ["real"], to=1), helper.make_node("Div", ["x", "real"], ["y"])]
    feeds = {"x": single([1000] * size)}
    model = model_of(nodes, feeds, constants={"counts": [128_000] * size})
    assert_is(run(model, feeds, precision="float16", tiles=3)["y"], [1 / 128] * size, np.float32)


@pytest.mark.parametrize("exponent", [np.array([2049, 70001]), single([2049, 70001])])
def test_an_exponent_is_not_rounded_to_the_type_of_the_base(exponent):
    assert_is(run(*one_node("Pow", half([-1, -1]), exponent), tiles=1)["y"], [-1, -1], np.float16)


@pytest.mark.parametrize("x", [np.int32(-(2**30)), np.uint32(2**31)])
def test_a_mean_of_integers_whose_sum_overflows(x):
    assert_is(run_model(*one_node("ReduceMean", np.full(5, x)))["y"], [x], x.dtype)


@pytest.mark.parametrize(("operation", "expected"), [("max", [0, 0, 6.6]), ("min", [2.2, 0, 0])])
def test_half_precision_finds_the_extreme_of_a_float32_tensor_for_its_gradient(operation, expected):
    graph = ipusim.Graph(precision="float16", tiles=3, spread=True)
    x = graph.input("x", 3)
    y = ops.reduce(ops.map(lambda x: x * x, x, wide=True), operation)
    graph.output("dx", ops.gradients(y, [x])[0])
    np.testing.assert_allclose(run(graph, {"x": single([1.1, 2.2, 3.3])})["dx"], expected, rtol=2e-3)


def test_half_precision_finds_a_scattered_float32_maximum_for_its_gradient():
    nodes = [
        helper.make_node("Pow", ["x", "two"], ["squares"]),
        helper.make_node("ScatterElements", ["table", "at", "squares"], ["y"], reduction="max"),
    ]
    feeds = {"x": single([1.1, 3.3])}
    model = model_of(nodes, feeds, constants={"two": single(2), "table": single([0, 0]), "at": [1, 1]})
    dx = run(model, feeds, gradients=["x"], precision="float16", tiles=3)["x.grad"]
    np.testing.assert_allclose(dx, [0, 6.6], rtol=2e-3)


def test_half_precision_shifts_a_softmax_of_float32_values_by_their_exact_maximum():
    nodes = [helper.make_node("Cast", ["n"], ["x"], to=1), helper.make_node("Softmax", ["x"], ["y"])]
    feeds = {"n": np.array([1, 100_001, 100_001])}
    assert_is(run(model_of(nodes, feeds), feeds, precision="float16", tiles=3)["y"], [0, 0.5, 0.5], np.float32)


def test_overflow_gives_infinity(options):
    x = [6e4, -6e4]
    assert_is(run(*one_node("Add", half(x), half(x)), **options)["y"], [INF, -INF], np.float16)
    assert_is(run(*one_node("Add", single(x), single(x)), precision="float16", **options)["y"], [INF, -INF], np.float32)


@pytest.mark.parametrize(("x", "narrow"), [(np.int64(2**60 + 1), np.int32), (np.float64(1 + 2**-50), np.float32)])
def test_64_bit_values_are_exact_and_charged_as_32_bit(x, narrow):
    sessions = {}
    for value in (np.ones(4096, narrow), np.full(4096, x)):
        model, feeds = one_node("Add", value, value)
        sessions[value.dtype] = session = ipusim.Session(model, tiles=3)
        np.testing.assert_array_equal(session.run(feeds)["y"], value * 2)
    narrowed, wide = (session.profile for session in sessions.values())
    np.testing.assert_array_equal(narrowed.memory.peak_bytes, wide.memory.peak_bytes)
    assert wide.cycles == narrowed.cycles
    assert ["64-bit" in " ".join(profile.notes) for profile in (narrowed, wide)] == [False, True]


FUNCTIONS = {"ReduceLogSumExp": ops.reduce_log_sum_exp, "ReduceLogSum": ops.reduce_log_sum, "Atan": ops.atan}


@pytest.mark.parametrize(
    ("op_type", "x", "y", "dx"),
    [
        ("ReduceLogSumExp", single([1, 1 + np.log(3)]), 1 + np.log(4), [0.25, 0.75]),
        ("ReduceLogSumExp", single([INF, 0]), INF, None),
        ("ReduceLogSumExp", single([-INF, -INF]), -INF, [0, 0]),
        ("ReduceLogSumExp", single([-INF] * 4 + [2, -INF]), 2, [0, 0, 0, 0, 1, 0]),
        ("ReduceLogSumExp", half([0] * 70_000), 11.156, None),
        ("ReduceLogSumExp", half([1000, 1000]), 1000.5, [0.5, 0.5]),
        ("ReduceLogSum", single([1, 3]), np.log(4), [0.25, 0.25]),
        ("ReduceLogSum", half([6e4, 6e4]), 11.695, half([1 / 12e4] * 2)),
        ("ReduceLogSum", single([8]), np.log(8), [0.125]),
        *(("ReduceLogSum", np.array([9, 11], dtype), 2, None) for dtype in ("int32", "int64", "uint32", "uint64")),
        *(("ReduceLogSumExp", np.array([9, 9], dtype), 9, None) for dtype in ("int32", "int64", "uint32", "uint64")),
        ("Atan", half([0, 2, 256, INF]), [0, 1.107, 1.566, np.pi / 2], half([1, 0.2, 1 / 65537, 0])),
    ],
)
def test_core_function_and_its_gradient(op_type, x, y, dx, options):
    case = one_node(op_type, x) if op_type == "Atan" else one_node(op_type, x, keepdims=0, opset=27)
    for outputs in (through_python(FUNCTIONS[op_type], x, **options), through_onnx(*case, **options)):
        assert_is(outputs[0], y, x.dtype)
        if dx is not None:
            assert_is(outputs[1], dx, x.dtype)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axes", [None, [-1], [2, 0]])
@pytest.mark.parametrize(("op_type", "term"), [("ReduceLogSumExp", np.exp), ("ReduceLogSum", np.positive)])
def test_both_reductions_take_any_axes_in_any_form(op_type, term, axes, keepdims):
    x, options = np.random.default_rng(0).uniform(1, 2, (2, 3, 4)), {"tiles": 3, "spread": True}
    total = term(x).sum(axes and tuple(axes), keepdims=True)
    y = np.log(total if keepdims else total.squeeze(axes and tuple(axes)))
    dx = (np.exp(x) if term is np.exp else np.ones_like(x)) / total
    for outputs in (
        through_python(lambda x: FUNCTIONS[op_type](x, axes, keepdims=keepdims), x, **options),
        through_onnx(*one_node(op_type, x, axes=axes, keepdims=int(keepdims), opset=13), **options),
        through_onnx(*one_node(op_type, x, axes and Constant(axes), keepdims=int(keepdims)), **options),
    ):
        assert_is(outputs[0], y, np.float64)
        assert_is(outputs[1], dx, np.float64)


@pytest.mark.parametrize("op_type", ["ReduceLogSumExp", "ReduceLogSum"])
def test_an_axis_out_of_range_is_named_with_the_range(op_type):
    x, message = single([[1, 2]]), r"axis -3 .* \[-2, 1\]"
    with pytest.raises(ipusim.Error, match=message):
        through_python(lambda x: FUNCTIONS[op_type](x, -3), x)
    with pytest.raises(ipusim.Error, match=message):
        run(*one_node(op_type, x, Constant([-3])))


@pytest.mark.parametrize("order", [1, -1], ids=["second is lower", "first is lower"])
def test_add_with_an_axis_stretches_both_operands(order, options):
    x, y, dy = (np.random.default_rng(0).random(shape) for shape in [(4, 1, 20, 10), (10, 20), (4, 10, 20, 10)])
    total, *gradients = through_python(lambda a, b: ops.add(a, b, axis=1), *(x, y)[::order], dy=dy, **options)
    dx, d_lower = gradients[::order]
    assert_is(total, x + y[:, :, None], np.float64)
    assert_is(dx, dy.sum(1, keepdims=True), np.float64)
    assert_is(d_lower, dy.sum((0, 3)), np.float64)


@pytest.mark.parametrize("axis", [None, -1, -2])
def test_add_without_an_axis_aligns_as_numpy_does(axis):
    x, y = single([[1, 2], [3, 4]]), single([10, 20])
    assert_is(through_python(lambda a, b: ops.add(a, b, axis), x, y, tiles=3)[0], x + y, np.float32)


def test_the_gradient_of_an_add_that_stretches_nothing_is_dy_itself():
    graph = ipusim.Graph(tiles=3)
    x, y, dy = (graph.input(name, (2, 3)) for name in ("x", "y", "dy"))
    assert [each.view for each in ops.gradients(ops.add(x, y), [x, y], dy)] == [dy.view] * 2


def test_onnxs_old_add_stretches_only_its_second_operand(options):
    x, y = np.arange(24.0).reshape(2, 3, 4), np.arange(3.0)
    total, dx, dy = through_onnx(*one_node("Add", x, y, axis=1, broadcast=1, opset=6), **options)
    np.testing.assert_equal([total, dx, dy], [x + y[:, None], np.ones_like(x), [8] * 3])
    with pytest.raises(ipusim.Error, match="cannot broadcast"):
        run(*one_node("Add", x[:, :1], y, axis=1, broadcast=1, opset=6), **options)


def test_scale_does_not_round_its_factor(options):
    x, model = half([0.001]), one_node("Scale", half([0.001]), domain="ai.graphcore", scale=1e5)[0]
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    python = through_python(lambda x: ops.scale(x, 1e5), x, dy=x, **options)
    for y in (*python, *run(model, {"x0": x, "y.grad": x}, gradients=["x0"], **options).values()):
        assert_is(y, [100.04], np.float16)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.scale(x, 1e5, out=x), [100.04, INF]),
        (lambda x: ops.atan(x, out=x), [0.001, 1.566]),
        (lambda x: ops.add(x, x[::-1], out=x), [256, 256]),
    ],
    ids=["scale", "atan", "add"],
)
def test_out_overwrites_an_operand(function, expected, options):
    graph = ipusim.Graph(**options)
    x = graph.input("x", 2, "float16")
    function(x)
    graph.output("y", x)
    assert_is(run(graph, {"x": half([0.001, 256])})["y"], expected, np.float16)


def test_in_placing_spares_what_the_gradient_of_atan_needs(options):
    nodes = [
        helper.make_node("Scale", ["x"], ["s"], domain="ai.graphcore", scale=2.0),
        helper.make_node("Atan", ["s"], ["y"]),
    ]
    feeds = {"x": single([0.5, 1])}
    model, kinds = model_of(nodes, feeds), []
    for gradients in ([], ["x"]):
        session = ipusim.Session(model, gradients=gradients, fuse=False, **options)
        outputs = session.run(feeds)
        assert_is(outputs["y"], np.arctan([1, 2]), np.float32)
        kinds.append([operator.type for operator in session.profile.operators][:2])
    assert kinds == [["ScaleInplace", "AtanInplace"], ["ScaleInplace", "Atan"]]
    assert_is(outputs["x.grad"], [1, 0.4], np.float32)


EDGE_CASES = [
    (one_node("ReduceLogSumExp", single([[-INF, -INF], [-INF, 2]]), Constant([1]), keepdims=0), [-INF, 2]),
    (one_node("ReduceSumSquare", single([-3, 4]), Constant([], np.int64), noop_with_empty_axes=1), [9, 16]),
    *(
        (one_node(op_type, single([[], []]), Constant([1]), keepdims=0), [identity] * 2)
        for op_type, identity in [("ReduceMax", -INF), ("ReduceMin", INF), ("ReduceProd", 1)]
    ),
    (one_node("ReduceMax", single(np.where(np.eye(7), NAN, 1)), Constant([1]), keepdims=0), [NAN] * 7),
    *((one_node("ReduceMax", single(np.insert(np.ones(4000), place, NAN))), [NAN]) for place in (0, 1777, 4000)),
    (one_node("ReduceMean", half([100] * 1000)), [100]),
    (one_node("Gather", single([1, 2, 3]), np.int64(-2)), 2),
    (one_node("Gather", single([1, 2, 3]), Constant(-2)), 2),
    (one_node("Div", np.array([-9, 9]), np.array([4, -4])), [-2, -2]),
    (
        one_node(
            "MaxPool", single([[[-1, -2, -3]]]), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1, opset=22
        ),
        [[[-1, -2]]],
    ),
    (one_node("Slice", single([1, 2, 3]), *(Constant([n]) for n in (-1, -(2**63), 0, -1))), [3, 2, 1]),
    (one_node("Softmax", single(np.zeros((1, 2, 4))), opset=11), np.full((1, 2, 4), 0.125)),
    (one_node("Softmax", single(np.zeros((1, 2, 4))), opset=13), np.full((1, 2, 4), 0.25)),
]


@pytest.mark.parametrize(("case", "expected"), EDGE_CASES, ids=[c[0].graph.node[0].op_type for c, _ in EDGE_CASES])
def test_edge_case(case, expected, options):
    assert_is(run(*case, **options)["y"], expected, case[1]["x0"].dtype)


def test_an_initializer_that_is_an_input_is_used_unless_it_is_fed(options):
    x, w = single([1, 2]), single([10, 20])
    model = model_of([helper.make_node("Add", ["x", "w"], ["y"])], {"x": x, "w": w}, constants={"w": w})
    session = ipusim.Session(model, **options)
    for feeds, expected in [({"x": x}, x + w), ({"x": x, "w": x}, x + x), ({"x": x}, x + w)]:
        assert_is(session.run(feeds)["y"], expected, np.float32)


def test_nodes_stored_out_of_order_are_sorted(options):
    nodes, feeds = (
        [helper.make_node("Neg", ["a"], ["y"]), helper.make_node("Abs", ["x"], ["a"])],
        {"x": single([-1, 2])},
    )
    assert_is(run(model_of(nodes, feeds), feeds, **options)["y"], [-1, -2], np.float32)


def test_external_data_is_found_beside_the_model_and_nowhere_else(tmp_path, monkeypatch, options):
    w, path = single(range(2000)), tmp_path / "folder" / "model.onnx"
    model, feeds = one_node("Add", w, Constant(w))
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights")
    monkeypatch.chdir(tmp_path)
    assert_is(run("folder/model.onnx", feeds, **options)["y"], w * 2, np.float32)

    (path.parent / "weights").rename(tmp_path / "weights")
    model = onnx.load(path, load_external_data=False)
    next(each for each in model.graph.initializer[0].external_data if each.key == "location").value = "../weights"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ipusim.Error, match=r"\.\./weights"):
        run(path, feeds, **options)
