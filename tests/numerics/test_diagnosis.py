import json

import numpy as np
import pytest
from onnx import parser

import ipusim


def model(body, kind="float", inputs="x"):
    declared = ", ".join(f"{kind}[] {name}" for name in inputs.split())
    proto = parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> g ({declared}) => ({kind}[] y) {{ {body} }}')
    for node in proto.graph.node:
        node.name = f"/{node.output[0]}"
    return proto


def diagnosed(body, kind="float", options=None, **feeds):
    options = {"tiles": 4, "precision": "float16", **(options or {})}
    feeds = {name: np.array(value, "float32" if kind == "float" else kind) for name, value in feeds.items()}
    session = ipusim.Session(model(body, kind, " ".join(feeds)), **options)
    return session.numerics(feeds, suggest=False), session.run(feeds)


def faults(numerics):
    return [(fault.name, fault.kind) for fault in numerics.faults]


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("mode", ["inf", "clip", "nan"])
def test_an_overflow_that_fusion_hides_is_named(kind, mode):
    body = "a = Neg(x) big = Mul(a, a) y = Tanh(big)"
    numerics, outputs = diagnosed(body, kind, {"half_overflow": mode}, x=[1, 300, 400])
    assert np.isfinite(outputs["y"]).all()
    assert faults(numerics) == [("/big", "overflow")]
    assert (numerics.first_fault.count, numerics.first_fault.magnitude) == (2, 160_000)
    assert numerics.nodes[0].name == "/big"
    assert json.loads(json.dumps(numerics.summary(), allow_nan=False))["first_fault"]["type"] == "Mul"


def test_an_overflow_in_partial_sums_is_named():
    x = np.repeat([[300, -300]], 2048, axis=1)
    options = {"partials": "float16", "half_overflow": "clip", "tiles": 16}
    numerics, outputs = diagnosed("y = MatMul(x, w)", options=options, x=x, w=np.ones((4096, 1)))
    assert abs(outputs["y"].item()) < 65504
    assert faults(numerics) == [("/y", "overflow")]


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("a = Neg(x) b = Sqrt(a) y = Abs(b)", [-1, 1], [("/b", "nan")]),
        ("a = Exp(x) y = Tanh(a)", [100, 1], [("/a", "overflow")]),
        ("y = Abs(x)", [np.nan, 1], [("x", "nan")]),
        ("a = Log(x) y = Softmax(a)", [0, 1], []),
        ("y = Elu(x)", [1000, 1], []),
        ("m = Constant<value = float[2] {-inf, 0}>() a = Add(x, m) y = Softmax(a)", [-50, 1], []),
        ("m = Constant<value = float[2] {-3.4028235e38, 0}>() a = Add(x, m) y = Softmax(a)", [-50, 1], []),
    ],
)
def test_only_the_maker_of_a_fault_is_blamed_and_masks_are_none(body, x, expected, precision):
    numerics, _ = diagnosed(body, options={"precision": precision}, x=x)
    assert faults(numerics) == expected
    assert expected or all(node.error < 0.01 for node in numerics.nodes)


def test_a_fault_in_the_last_part_of_a_batch_on_several_chips_is_named():
    options = {"ipus": 2, "micro_batches": 2, "replicas": 2, "stochastic_rounding": True}
    numerics, _ = diagnosed("big = Mul(x, x) y = Tanh(big)", options=options, x=[[1], [2], [3], [300]])
    assert faults(numerics) == [("/big", "overflow")]


def test_an_input_that_overflows_is_named():
    assert faults(diagnosed("y = Tanh(x)", x=[1e6])[0]) == [("x", "overflow")]


def test_own_error_is_told_from_inherited_error():
    x = np.random.default_rng(0).uniform(1, 2, 500).astype(np.float16).astype(np.float64)
    body = "k = Constant<value = float {1000}>() up = Add(x, k) down = Sub(up, k) y = Neg(down)"
    rows = {row.name: row for row in diagnosed(body, x=x)[0].nodes}
    lost = np.linalg.norm((x + 1000).astype(np.float16).astype(np.float64) - 1000 - x)
    assert rows["/up"].own_error == pytest.approx(lost / np.linalg.norm(x + 1000), rel=1e-3)
    assert rows["/up"].largest == pytest.approx(1000 + x.max())
    assert rows["/down"].own_error == rows["/y"].own_error == 0
    assert rows["/y"].error == pytest.approx(lost / np.linalg.norm(x), rel=1e-3)


def test_values_flushed_to_zero_are_counted():
    numerics, _ = diagnosed("y = Mul(x, x)", "float16", x=[1e-5, 1, 0, 2])
    assert [row.flushed for row in numerics.nodes if row.name == "/y"] == [0.25]


def test_a_late_trip_of_a_tile_graphs_loop_is_seen():
    graph = ipusim.Graph(tiles=2, precision="float16", fuse=True)
    x = graph.input("x", 4)
    with graph.record() as body, graph.scope("doubling"):
        ipusim.ops.scale(x, 2, out=x)
    graph.add(ipusim.Repeat(20, body))
    graph.output("y", x)
    assert faults(ipusim.Session(graph).numerics({"x": np.ones(4, np.float32)})) == [("doubling", "overflow")]


NORMALIZED = """
    w = Constant<value = float[1,1,1] {3}>() one = Constant<value = float[1] {1}>()
    convolved = Conv(x, w) normal = BatchNormalization<epsilon = 0.0>(convolved, one, one, one, one)
    square = Mul(normal, normal) y = Tanh(square)
"""


def test_any_value_can_be_an_output_though_it_would_be_folded_or_fused():
    x = np.float32([[[1, 100]]])
    names = ["square", "convolved", "y", "x", "w", "square"]
    outputs = ipusim.Session(model(NORMALIZED), tiles=2, precision="float16", tensors=names).run({"x": x})
    assert list(outputs) == ["y", "square", "convolved", "x", "w"]
    np.testing.assert_array_equal(outputs["convolved"], 3 * x)
    np.testing.assert_array_equal(outputs["square"], [[[9, np.inf]]])


def test_a_shown_value_adds_nothing_to_gradients():
    session = ipusim.Session(model("a = Neg(x) y = Add(a, a)"), tiles=2, tensors=["a"], gradients=["x"])
    assert session.run({"x": np.float32([1])})["x.grad"] == -2


@pytest.mark.parametrize(("name", "hint"), [("convolve", "closest names are convolved"), ("/y", "node, which gives y")])
def test_an_unknown_value_gets_a_hint(name, hint):
    with pytest.raises(ipusim.Error, match=hint):
        ipusim.Session(model(NORMALIZED), tensors=[name])


def test_shown_values_need_not_fit_the_tiles_but_the_model_must():
    chain = model("v0 = Neg(x)" + "".join(f" v{n + 1} = Neg(v{n})" for n in range(8)) + " y = Neg(v8)")
    session = ipusim.Session(chain, tiles=1, tensors=[f"v{n}" for n in range(9)])
    assert (session.run({"x": np.ones(30_000, np.float32)})["v8"] == -1).all()
    assert not session.profile.memory.fits
    with pytest.raises(ipusim.DoesNotFitError):
        session.run({"x": np.ones(300_000, np.float32)})


@pytest.mark.parametrize("mode", ["inf", "clip", "nan"])
def test_a_nan_is_named_beside_an_overflow_of_the_same_node(mode):
    numerics, _ = diagnosed("y = Div(x, z)", options={"half_overflow": mode}, x=[100, 0, 0, 1], z=[4e-4, 0, 0, 1])
    assert [(each.name, each.kind, each.count) for each in numerics.faults] == [("/y", "overflow", 1), ("/y", "nan", 2)]


def test_an_input_can_overflow_and_hold_a_nan():
    assert faults(diagnosed("y = Neg(x)", x=[1e6, np.nan])[0]) == [("x", "overflow"), ("x", "nan")]


@pytest.mark.parametrize("columns", [5, 16])
def test_an_exact_infinity_beside_very_low_values_is_no_overflow(columns):
    x = [[-200] * columns, [np.inf] * columns]
    body = "axes = Constant<value_ints=[1]>() y = ReduceLogSumExp(x, axes)"
    assert "overflow" not in dict(faults(diagnosed(body, options={"tiles": 1, "precision": None}, x=x)[0])).values()
