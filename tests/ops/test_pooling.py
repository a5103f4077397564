"""Pooling, its indices and its gradients."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import ipusim
from support.nodes import Constant, assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model


def normal(*shape, dtype="float32"):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(dtype)


WINDOWS = [
    ((2, 2, 9), {"kernel_shape": [2], "strides": [3]}),
    ((2, 3, 7, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    (
        (1, 2, 8, 9),
        {"kernel_shape": [3, 2], "strides": [2, 3], "dilations": [2, 1], "pads": [2, 0, 1, 1], "ceil_mode": 1},
    ),
    ((1, 2, 4, 5, 3), {"kernel_shape": [2, 3, 1], "auto_pad": "SAME_LOWER"}),
    ((2, 2, 3, 4), {"kernel_shape": [3, 4]}),
    ((1, 2, 45, 40), {"kernel_shape": [5, 4], "strides": [2, 3], "dilations": [9, 11], "pads": [2, 0, 1, 3]}),
]


@pytest.mark.parametrize(("shape", "window"), WINDOWS, ids=str)
@pytest.mark.parametrize(
    ("op", "more"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("LpPool", {"p": 3}),
    ],
    ids=str,
)
def test_pooling_and_its_gradient(op, more, shape, window):
    assert_matches_onnxruntime(*one_node(op, normal(*shape), **window, **more), tiles=7)
    assert_gradients_match_differences(*one_node(op, normal(*shape, dtype="float64"), **window, **more))


@pytest.mark.parametrize(
    ("op", "attributes"), [("LRN", {"size": 3, "alpha": 0.5}), ("GlobalLpPool", {"p": 1}), ("GlobalLpPool", {})]
)
def test_other_windows_and_their_gradients(op, attributes):
    assert_matches_onnxruntime(*one_node(op, normal(2, 5, 3, 2), **attributes))
    assert_gradients_match_differences(*one_node(op, normal(2, 5, 3, 2, dtype="float64"), **attributes))


def test_the_first_of_equal_maxima_in_a_large_window_takes_the_gradient():
    x = np.zeros((1, 1, 41, 40), np.float32)
    x[0, 0, [3, 3, 9], [30, 35, 2]] = 1
    model, feeds = one_node("MaxPool", x, kernel_shape=[40, 40])
    gradient = ipusim.Session(model, gradients=["x0"], tiles=3).run(feeds)["x0.grad"]
    assert (np.argwhere(gradient).tolist(), gradient.sum()) == ([[0, 0, 3, 30]], 2)


@pytest.mark.parametrize("tiles", [1, 3, None])
def test_ceil_mode_starts_no_window_in_the_padding(tiles):
    x = np.array([[[-1, -2, -3]]], np.float32)
    node = one_node("MaxPool", x, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1, opset=22)
    np.testing.assert_array_equal(ipusim.Session(node[0], tiles=tiles, spread=True).run(node[1])["y"], [[[-1, -2]]])


def test_what_ceil_mode_adds_is_not_averaged():
    window = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1, "count_include_pad": 1}
    assert_matches_onnxruntime(*one_node("AveragePool", normal(1, 2, 6), **window))


def test_a_dilated_average_follows_one_oracle_on_all_its_axes():
    window = {"dilations": [1, 2], "ceil_mode": 1, "count_include_pad": 1, "opset": 22}
    model, feeds = one_node("AveragePool", normal(1, 1, 6, 8), kernel_shape=[3, 2], strides=[2, 2], **window)
    np.testing.assert_allclose(run_model(model, feeds)["y"], ReferenceEvaluator(model).run(None, feeds)[0], atol=1e-6)
    # These windows overhang by two elements.
    assert_matches_onnxruntime(
        *one_node("AveragePool", normal(1, 1, 6, 7), kernel_shape=[3, 2], strides=[2, 3], **window)
    )


@pytest.mark.parametrize("value", [0, -np.inf, np.nan])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_first_of_tied_maxima_takes_the_whole_gradient(value, dtype):
    model, feeds = one_node("MaxPool", np.full((1, 1, 4), value, dtype), kernel_shape=[3], pads=[1, 1])
    dy = np.array([[[1, 2, 4, 8]]], dtype)
    outputs = ipusim.Session(model, gradients=["x0"], tiles=3, spread=True).run(feeds | {"y.grad": dy})
    np.testing.assert_array_equal(outputs["x0.grad"], np.array([[[3, 4, 8, 0]]], dtype), strict=True)


def test_an_index_never_points_at_padding_that_ties():
    node = one_node("MaxPool", np.zeros((1, 1, 3), np.uint8), kernel_shape=[2], pads=[1, 1], outputs=2)
    np.testing.assert_array_equal(run_model(*node)["y1"], [[[0, 0, 1, 2]]])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("batch", [0, 1])
def test_float16_gradients_of_zeros_are_finite(op, batch):
    model, feeds = one_node(op, np.zeros((batch, 2, 6), np.float16), kernel_shape=[3])
    gradient = ipusim.Session(model, gradients=["x0"], tiles=3).run(feeds)["x0.grad"]
    assert (gradient.shape, gradient.dtype) == ((batch, 2, 6), np.float16)
    assert np.isfinite(gradient).all()


def test_a_larger_window_takes_no_more_supersteps_backwards():
    def steps(taps):
        model, _ = one_node("MaxPool", normal(1, 4, 40, 40), kernel_shape=[taps, taps])
        return len(ipusim.estimate(model, gradients=["x0"], tiles=16).steps)

    assert steps(13) == steps(2)


def test_max_unpool_and_its_gradient():
    def node(dtype, indices=(1, 2, 5, 7, 8, 11)):
        return one_node(
            "MaxUnpool", normal(1, 2, 3, dtype=dtype), np.reshape(indices, (1, 2, 3)), kernel_shape=[2], strides=[2]
        )

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"))
    with pytest.raises(ipusim.Error, match="12"):
        run_model(*node("float32", range(7, 13)))
    with pytest.raises(ipusim.Error, match="output_shape"):
        run_model(*one_node("MaxUnpool", normal(1, 1, 1), np.zeros((1, 1, 1), int), Constant([2]), kernel_shape=[2]))
