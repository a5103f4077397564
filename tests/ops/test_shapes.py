"""Padding and other views, and the operators whose shapes depend on constants."""

import numpy as np
import pytest

import ipusim
from support.nodes import Constant, assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model

X = np.random.default_rng(0).standard_normal((2, 4, 2, 6))
REPEATS = np.array([[3, 1, 0], [0, 5, 2], [3, 1, 0]], np.float32)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("widths", [((1, 0), (2, 3)), ((5, 4), (0, 9))])
@pytest.mark.parametrize("shape", [(3, 4), (1, 2)])
def test_pad_is_numpys_for_any_width(mode, widths, shape):
    x = X.ravel()[: np.prod(shape)].reshape(shape)
    model, feeds = one_node("Pad", x, Constant(np.transpose(widths).ravel()), mode=mode)
    np.testing.assert_array_equal(run_model(model, feeds)["y"], np.pad(x, widths, mode))
    assert_gradients_match_differences(model, feeds)


def test_pad_can_crop_past_the_other_end():
    y = run_model(*one_node("Pad", np.ones(2), Constant([4, -3]), Constant(7.0)))["y"]
    assert y.tolist() == [7, 7, 7]


def test_squeeze_with_empty_axes_removes_every_axis_of_size_1():
    x = X[:, None, :, :1, 0]
    np.testing.assert_array_equal(run_model(*one_node("Squeeze", x, Constant([], int)))["y"], x.squeeze(), strict=True)


def views(x):
    return [
        one_node("Pad", x, pads=[0, 0, 1, 2, 0, 1, 0, 1], value=1.5, opset=7),
        one_node("Pad", x, Constant([-1, 2, 1, -3]), x.dtype.type(2.5), Constant([1, -1])),
        one_node("Pad", x, Constant([-2, 2]), None, Constant([3]), mode="reflect"),
        one_node("Pad", x, Constant([2, -1]), None, Constant([1]), mode="edge"),
        one_node("Tile", x, Constant([2, 1, 3, 2]), opset=7),
        one_node("CenterCropPad", x, Constant([5, 3]), axes=[-2, 3]),
        one_node("DepthToSpace", x, blocksize=2, opset=7),
        one_node("DepthToSpace", x, blocksize=2, mode="CRD"),
        one_node("SpaceToDepth", x, blocksize=2, opset=7),
        one_node("Compress", x, Constant([True, False, True]), axis=1),
        one_node("Compress", x, Constant([False, True, True])),
    ]


@pytest.mark.parametrize(("single", "double"), list(zip(views(X.astype(np.float32)), views(X), strict=True)))
def test_view_and_its_gradient(single, double):
    assert_matches_onnxruntime(*single)
    assert_gradients_match_differences(*double)


@pytest.mark.parametrize(
    "case",
    [
        one_node("Pad", X[:0], Constant([1, 0, 0, 0, 1, 0, 0, 1])),
        one_node("Tile", X, Constant([1, 0, 2, 1])),
        one_node("Compress", X, Constant([False, False]), axis=0),
        one_node("NonZero", Constant(REPEATS)),
        one_node("NonZero", Constant(np.zeros((2, 2), bool))),
        one_node("Unique", Constant(REPEATS), outputs=4),
        one_node("Unique", Constant(REPEATS), outputs=4, sorted=0),
        one_node("Unique", Constant(REPEATS), outputs=4, sorted=0, axis=-2),
    ],
)
def test_matches_onnxruntime(case):
    assert_matches_onnxruntime(*case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("Pad", X, Constant([1, 1])), "two numbers for each of 4 axes"),
        (one_node("Pad", X[0, 0, 0], Constant([-4, -3])), "more than the 6 elements"),
        (one_node("Pad", np.ones(0), Constant([1, 1]), mode="edge"), "no elements"),
        (one_node("Tile", X, Constant([2])), "a count for each axis"),
        (one_node("DepthToSpace", X, blocksize=3), "4 channels"),
        (one_node("SpaceToDepth", X, blocksize=4), "2 by 6"),
        (one_node("Compress", X, Constant([True] * 3), axis=0), "a position at which the condition holds"),
    ],
)
def test_bad_nodes_are_named(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
