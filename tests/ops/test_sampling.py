"""Resizing, sampling at a grid, and pooling over regions."""

import numpy as np
import pytest

import ipusim
from support.nodes import Constant, assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model


def normal(*shape, dtype="float32"):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(dtype)


def scales(*values):
    return Constant([1, 1, *values], "float32")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "transform", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize("target", [(scales(0.7, 2.3),), (scales(1 / 3, 3),), (None, Constant([1, 2, 1, 12]))])
def test_resize(mode, transform, target):
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    assert_matches_onnxruntime(*one_node("Resize", normal(1, 2, 10, 6), None, *target, **attributes))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op", "opset", "factors"), [("Upsample", 7, (2, 1.5)), ("Upsample", 9, (3, 2)), ("Resize", 10, (0.6, 1.7))]
)
def test_older_opsets(mode, op, opset, factors):
    inputs, more = ((), {"scales": [1.0, 1.0, *map(float, factors)]}) if opset == 7 else ((scales(*factors),), {})
    assert_matches_onnxruntime(*one_node(op, normal(1, 2, 7, 5), *inputs, mode=mode, opset=opset, **more))


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "nearest"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0},
    ],
    ids=str,
)
def test_resize_and_its_gradient(attributes):
    def node(dtype):
        roi = Constant([0, 0, -0.3, 1.2, 1, 1, 0.8, 0.1], "float32")
        return one_node("Resize", normal(1, 2, 30, 4, dtype=dtype), roi, None, Constant([1, 2, 3, 8]), **attributes)

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"))


def test_doubling_to_the_nearest_is_a_view():
    assert ipusim.estimate(one_node("Resize", normal(1, 8, 9, 9), None, scales(2, 2))[0]).cycles.compute == 0


def test_resized_integers_are_rounded_and_saturate():
    x = np.array([[[0, 0, 255, 255]]], np.uint8)
    real, whole = (run_model(*one_node("Resize", each, None, scales(3), mode="cubic"))["y"] for each in (x / 1, x))
    np.testing.assert_array_equal(whole, np.clip(np.rint(real), 0, 255).astype(np.uint8), strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", pytest.param("border", marks=pytest.mark.thorough), "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample_and_its_gradients(mode, padding_mode, align_corners):
    def node(dtype):
        x, grid = normal(2, 3, 4, 5, dtype=dtype), 1.5 * normal(2, 6, 5, 2, dtype=dtype)
        return one_node("GridSample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)

    assert_matches_onnxruntime(*node("float32"))
    if align_corners:
        assert_gradients_match_differences(*node("float64"))


def test_points_outside_read_zero_whatever_the_image_holds():
    x, grid = np.full((1, 1, 2, 2), np.inf, np.float32), np.array([[[[9, 0], [0, -np.inf], [1e30, 0]]]], np.float32)
    np.testing.assert_array_equal(run_model(*one_node("GridSample", x, grid, opset=16))["y"], np.zeros((1, 1, 1, 3)))


def test_coordinates_are_not_rounded_to_float16():
    x, grid = (np.arange(5000) % 2).astype(np.float16).reshape(1, 1, -1), np.array([[[0.75]]], np.float16)
    np.testing.assert_array_equal(run_model(*one_node("GridSample", x, grid))["y"], [[[0.5]]])


@pytest.mark.parametrize("size", [[2, 1, 3, 4], [2, 1, 2, 4, 3]])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid_and_its_gradient(size, align_corners):
    def node(dtype):
        theta = normal(2, len(size) - 2, len(size) - 1, dtype=dtype)
        return one_node("AffineGrid", theta, Constant(size), align_corners=align_corners)

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"))


ROIS = np.array(
    [
        [0.3, 1.1, 9.2, 12.6],
        [-7.3, -4.1, 60.2, 41.3],
        [5.2, 5.3, 5.9, 6.1],
        [40.1, 3.3, 50.7, 8.2],
        [2.1, 0.7, 21.3, 17.4],
    ]
)
IMAGES = np.array([1, 0, 0, 1, 1])


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 3)])
def test_roi_align_and_its_gradient(mode, ratio, opset):
    def node(dtype):
        attributes = {
            "mode": mode,
            "sampling_ratio": ratio,
            "output_height": 2,
            "output_width": 3,
            "spatial_scale": 0.5,
        }
        return one_node(
            "RoiAlign", normal(2, 3, 9, 11, dtype=dtype), ROIS.astype(dtype), IMAGES, opset=opset, **attributes
        )

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"))


def test_max_roi_pool_and_its_gradient():
    def node(dtype):
        rois = np.column_stack([IMAGES, ROIS]).astype(dtype)
        return one_node("MaxRoiPool", normal(2, 3, 9, 11, dtype=dtype), rois, pooled_shape=[2, 3], spatial_scale=0.5)

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"), names=["x0"])


IMAGE, BOX = normal(1, 2, 4, 4), np.ones((1, 4), np.float32)


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        (one_node("Resize", IMAGE[:0], None, scales(2, 1.5), mode="linear"), (0, 2, 8, 6)),
        (one_node("GridSample", IMAGE, normal(1, 0, 3, 2)), (1, 2, 0, 3)),
        (one_node("RoiAlign", IMAGE, BOX[:0], IMAGES[:0]), (0, 2, 1, 1)),
        (one_node("RoiAlign", IMAGE, BOX[:0], IMAGES[:0], sampling_ratio=2), (0, 2, 1, 1)),
        (one_node("MaxRoiPool", IMAGE, normal(0, 5), pooled_shape=[2, 2]), (0, 2, 2, 2)),
    ],
)
def test_empty_outputs(node, shape):
    assert run_model(*node)["y"].shape == shape


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (one_node("Resize", IMAGE, None, scales(2)), "either scales or sizes must have 4"),
        (one_node("Resize", IMAGE, None, scales(2, np.nan)), "scales must be finite"),
        (one_node("Resize", IMAGE, None, scales(1e9, 1e9)), "past the limit"),
        (one_node("Resize", IMAGE, None, scales(2, 2), mode="area"), "mode is 'area'"),
        (one_node("Resize", IMAGE > 0, None, scales(2, 2), mode="linear"), "bool"),
        (one_node("GridSample", IMAGE, normal(1, 2, 2, 3)), "does not suit"),
        (one_node("RoiAlign", IMAGE, BOX, np.array([-1])), "batch index.*-1"),
        (one_node("RoiAlign", IMAGE, BOX, np.array([0]), mode="max"), "sampling_ratio must be above 0"),
    ],
)
def test_refusals_say_why(node, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*node)
