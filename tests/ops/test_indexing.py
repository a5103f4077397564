"""Gathers and scatters."""

import numpy as np
import pytest

import ipusim
from ipusim.ops.onnx.updates import scatter_elements
from support.nodes import Constant, assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model
from support.running import run_function

random = np.random.default_rng(0)
REDUCTIONS = ("none", "add", "mul", "max", "min")


def floats(*shape, dtype=np.float32):
    return random.standard_normal(shape).astype(dtype)


def cases(dtype):
    def x(*shape):
        return floats(*shape, dtype=dtype)

    yield one_node("Gather", x(3, 7, 2), random.integers(-7, 7, (2, 6)), axis=1)
    yield one_node("GatherElements", x(4, 5, 3), random.integers(-5, 5, (3, 8, 2)), axis=-2)
    yield one_node("GatherND", x(2, 3, 4, 2), random.integers(-3, 3, (2, 5, 2)), batch_dims=1)
    yield one_node("GatherND", x(3, 4), random.integers(-3, 3, 2), opset=11)
    yield one_node("ReverseSequence", x(5, 3, 2), np.array([5, 1, 3]))
    yield one_node("Scatter", x(3, 4), np.array([[1, 0], [2, 1]]), x(2, 2), opset=9)
    yield one_node("TensorScatter", x(2, 3, 5, 2), x(2, 3, 2, 2), np.array([9, 1]), mode="circular", opset=24)
    yield one_node("TensorScatter", x(2, 5, 3), x(2, 2, 3), opset=24)
    for reduction in REDUCTIONS:
        indices = random.integers(-3, 3, (3, 9, 2))
        yield one_node("ScatterElements", x(4, 3, 3), indices, x(3, 9, 2), axis=1, reduction=reduction)
        yield one_node("ScatterND", x(2, 3, 4), random.integers(-2, 2, (7, 2)), x(7, 4), reduction=reduction)


def name_of(case):
    return case[0].graph.node[0].op_type


@pytest.mark.parametrize("case", list(cases(np.float32)), ids=name_of)
def test_matches_onnxruntime(case):
    assert_matches_onnxruntime(*case, tiles=5)


@pytest.mark.parametrize("case", list(cases(np.float64)), ids=name_of)
def test_gradients(case):
    assert_gradients_match_differences(*case)


def test_gradient_of_a_mean():
    inputs = floats(3, 2, dtype=float), random.integers(0, 3, (6, 1)), floats(6, 2, dtype=float)
    assert_gradients_match_differences(*one_node("ScatterND", *inputs, reduction="mean", opset=29))


def test_gradient_of_a_product_with_zeros():
    inputs = np.array([0.0, 2, 3]), np.array([0, 1, 1, 2, 2]), np.array([5.0, 0, 4, 0, 0])
    assert_gradients_match_differences(*one_node("ScatterElements", *inputs, reduction="mul"))


@pytest.mark.parametrize("tiles", [1, 3, 1472])
def test_a_scalar_index_gives_a_scalar(tiles):
    model, feeds = one_node("Gather", np.arange(5.0), np.array(-2))
    y = ipusim.Session(model, tiles=tiles, spread=True).run(feeds)["y"]
    assert (y.shape, y) == ((), 3)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_many_updates_of_few_elements_are_split_over_tiles(reduction):
    indices, updates = random.integers(0, 2, 3000), 1 + floats(3000) / 100
    assert_matches_onnxruntime(*one_node("ScatterElements", floats(3), indices, updates, reduction=reduction), tiles=16)


@pytest.mark.parametrize("tiles", [1, 3])
def test_half_precision_updates_are_added_in_float32(tiles):
    arrays = np.zeros(1, np.float16), np.zeros(5000, np.int64), np.ones(5000, np.float16)
    assert run_function(lambda *each: scatter_elements(*each, reduction="add"), *arrays, tiles=tiles) == 5000


def test_the_mean_of_integers_is_floored_and_does_not_overflow():
    top = np.iinfo(np.int64).max
    inputs = np.array([top, -top - 1, -1]), np.array([0, 0, 1, 2]), np.array([top, top - 1, -top, -2])
    y = run_model(*one_node("ScatterElements", *inputs, reduction="mean", opset=29))["y"]
    assert y.tolist() == [top - 1, -top - 1, -2]


def test_no_indices():
    x, none = floats(3, 2), np.zeros((0, 2), np.int64)
    np.testing.assert_array_equal(run_model(*one_node("ScatterND", x, none, floats(0)))["y"], x)
    assert run_model(*one_node("GatherND", x, none))["y"].shape == (0,)
    assert run_model(*one_node("GatherElements", x, none))["y"].shape == (0, 2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("GatherND", floats(4, 3), np.array([[0, 3]])), r"axis 1 is 3, which is outside \[-3, 2\]"),
        (one_node("GatherND", floats(4, 3), Constant([[-5, 0]])), "axis 0 is -5"),
        (one_node("GatherND", floats(4), np.array([[0, 0]])), "too long"),
        (one_node("GatherElements", floats(2, 3), np.array([[2]])), "index 2 is outside"),
        (one_node("GatherElements", floats(2, 3), np.zeros((1, 4), np.int64)), "fit it beside axis 0"),
        (one_node("ScatterND", floats(2), np.array([[7]]), floats(1)), "index 7 is outside"),
        (one_node("ScatterND", floats(2), np.array([[0]]), floats(2)), r"must have the shape \(1,\)"),
        (one_node("ScatterND", floats(2), np.array([[0]]), floats(1), reduction="or"), "reduction is 'or'"),
        (one_node("ReverseSequence", floats(2, 1), np.array([3])), "length is 3"),
        (one_node("TensorScatter", floats(1, 4, 1), floats(1, 2, 1), np.array([3]), opset=24), "write index is 3"),
    ],
)
def test_errors_name_the_value(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
