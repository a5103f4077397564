"""Gradients of maps, reductions, products and views, against finite differences in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import ipusim
from ipusim import ops
from support.effort import examples
from support.nodes import Constant, assert_gradients_match_differences, model_of, one_node
from support.running import run_by_the_rules
from support.views import PADDING, World


def uniform(*shape, low=-0.9, high=0.9):
    return np.random.default_rng([len(shape), *shape]).uniform(low, high, shape)


UNARY = "Abs Neg Sign Floor Ceil Round Exp Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh Sigmoid Relu"
REDUCTIONS = "Sum Prod Max Min Mean LogSum LogSumExp SumSquare L1 L2"
CASES = [
    *(one_node(op, uniform(2, 5)) for op in UNARY.split()),
    *(one_node(op, uniform(2, 5, low=1.2, high=3)) for op in ("Reciprocal", "Sqrt", "Log", "Acosh")),
    *(
        one_node(op, uniform(4, 1, 3, low=0.5), uniform(2, 1, low=0.5))
        for op in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean")
    ),
    *(one_node(f"Reduce{op}", uniform(3, 2, 4, low=0.1), Constant([0, -1]), keepdims=0) for op in REDUCTIONS.split()),
    one_node("ReduceProd", np.array([[0.0, 2, 3], [0, 0, 5]]), Constant([1])),
    one_node("ReduceLogSumExp", uniform(3, 1), Constant([1])),
    one_node("Pow", uniform(5), Constant(2.0)),
    one_node("Pow", uniform(5), Constant(4.0)),
    one_node("Scale", uniform(5), domain="ai.graphcore", scale=2.5),
    one_node("Where", uniform(2, 3) > 0, uniform(3), uniform(2, 1)),
    one_node("Softmax", uniform(2, 3, 4), axis=1),
    one_node("Softmax", uniform(2, 3, 4), opset=11),
    one_node("MatMul", uniform(2, 1, 3, 4), uniform(3, 4, 5)),
    one_node("MatMul", uniform(4), uniform(2, 4, 3)),
    one_node("Gemm", uniform(4, 3), uniform(5, 4), uniform(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    one_node("Split", uniform(2, 7), outputs=3, axis=1, num_outputs=3),
    one_node("Concat", uniform(2, 3), uniform(2, 1), axis=1),
    one_node("Expand", uniform(3, 1), Constant([2, 1, 4])),
    one_node("GlobalAveragePool", uniform(2, 3, 4, 2)),
    one_node("GlobalMaxPool", uniform(2, 3, 4, 2)),
]


@pytest.mark.parametrize(("model", "feeds"), CASES, ids=[model.graph.node[0].op_type for model, _ in CASES])
def test_gradient_matches_finite_differences(model, feeds):
    model.graph.output[0].type.tensor_type.elem_type = helper.TensorProto.DOUBLE
    assert_gradients_match_differences(model, feeds)


@settings(max_examples=examples(100))
@given(st.randoms(use_true_random=True))
def test_the_gradient_of_a_view_sums_over_the_places_that_show_an_element(random):
    world = World(ipusim.Graph(tiles=random.choice([1, 3]), spread=True), random, "float64")
    graph, twin = world.graph, world.view(random.randint(0, 5))
    dy = np.random.default_rng(0).integers(1, 9, twin.ids.shape).astype(float)
    found = ops.gradients(twin.tensor, world.inputs, graph.input("dy", dy.shape, "float64"))
    graph.output("dx", ops.concatenate([each.flatten() for each in found]))

    outputs, _ = run_by_the_rules(graph, world.feeds | {"dy": dy})

    real = twin.ids != PADDING
    np.testing.assert_array_equal(outputs["dx"], np.bincount(twin.ids[real], dy[real], len(world.owners)))


def weighted_model():
    nodes = [
        helper.make_node("Mul", ["x", "w"], ["p"], name="mul"),
        helper.make_node("Atan", ["p"], ["y"], name="atan"),
    ]
    feeds = {"x": np.array([1.0, 2, 3], np.float32), "unused": np.ones(2, np.float32), "n": np.ones(1, np.int64)}
    return model_of(nodes, feeds, constants={"w": np.float32(0.5)}), feeds


def test_a_session_adds_gradients_of_inputs_and_weights_with_ones_as_the_seed():
    model, feeds = weighted_model()
    session = ipusim.Session(model, gradients=["w", "x", "unused"])
    outputs = session.run(feeds)

    slope = 1 / (1 + (0.5 * feeds["x"]) ** 2)
    assert list(outputs) == ["y", "w.grad", "x.grad", "unused.grad"]
    np.testing.assert_allclose(outputs["x.grad"], 0.5 * slope, rtol=1e-6)
    np.testing.assert_allclose(outputs["w.grad"], (feeds["x"] * slope).sum(), rtol=1e-6)
    np.testing.assert_array_equal(outputs["unused.grad"], [0, 0])
    summary = session.profile.summary()
    assert {"AtanGrad", "MulGrad"} <= {row["type"] for row in summary["ops"]}
    assert summary == ipusim.estimate(model, gradients=["w", "x", "unused"]).summary()
    doubled = session.run(feeds | {"y.grad": np.full(3, 2, np.float32)})
    np.testing.assert_array_equal(doubled["x.grad"], 2 * outputs["x.grad"])


@pytest.mark.parametrize(
    ("names", "extra", "message"),
    [
        (["p"], {}, "no input or weight called p"),
        (["n"], {}, "n is int64, and only floats have gradients"),
        (["x"], {"y.grad": np.ones(4, np.float32)}, r"y.grad has the shape \[4\], not \[3\]"),
    ],
)
def test_bad_gradient_requests_are_named(names, extra, message):
    model, feeds = weighted_model()
    with pytest.raises(ipusim.Error, match=message):
        ipusim.Session(model, gradients=names).run(feeds | extra)


def test_no_gradient_is_taken_through_a_tensor_that_was_overwritten():
    graph = ipusim.Graph(tiles=2)
    x = graph.input("x", 4)
    y = ops.atan(x)
    ops.scale(x, 2, out=x)
    with pytest.raises(ipusim.Error, match="x, which is written in place"):
        ops.gradients(y, [x])
