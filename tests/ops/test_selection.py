"""Operators whose results' shapes depend on data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ipusim
from support.detector import detector
from support.effort import examples
from support.models import onnxruntime_outputs
from support.nodes import Constant, one_node
from support.running import assert_same_bits

TILES = st.sampled_from([1, 3, 7])
TYPES = st.sampled_from([np.float32, np.float16, np.int64, np.int8, np.uint8, bool])


def few_values(draw, dtype, min_dims=1, min_side=0):
    shape = draw(arrays.array_shapes(min_dims=min_dims, max_dims=3, min_side=min_side, max_side=5))
    return draw(arrays.arrays(np.int64, shape, elements=st.integers(-1, 2))).astype(dtype)


def run(model, feeds, tiles):
    return ipusim.Session(model, tiles=tiles, spread=True).run(feeds)


@settings(max_examples=examples(40))
@given(st.data(), TYPES, TILES)
def test_non_zero_is_numpys(data, dtype, tiles):
    x = few_values(data.draw, dtype)
    assert_same_bits(run(*one_node("NonZero", x), tiles), {"y": np.stack(np.nonzero(x))})


def test_nan_is_not_zero_and_minus_zero_is():
    x = np.float32([np.nan, -0.0, 1e-45, 0, -np.inf])
    assert run(*one_node("NonZero", x), 2)["y"].tolist() == [[0, 2, 4]]


@settings(max_examples=examples(40))
@given(st.data(), TYPES, TILES)
def test_compress_is_numpys_also_with_a_short_condition(data, dtype, tiles):
    x = few_values(data.draw, dtype)
    axis = data.draw(st.none() | st.integers(-x.ndim, x.ndim - 1))
    flags = data.draw(arrays.arrays(bool, st.integers(0, x.size if axis is None else x.shape[axis])))
    model, feeds = one_node("Compress", x, flags, **({} if axis is None else {"axis": axis}))
    assert_same_bits(run(model, feeds, tiles), {"y": np.compress(flags, x, axis)})


def test_a_condition_may_be_longer_than_the_axis_only_where_it_is_false():
    x = np.float32([1, 2])
    assert run(*one_node("Compress", x, np.array([False, True, False])), 2)["y"].tolist() == [2]
    with pytest.raises(ipusim.Error, match="a position at which the condition holds"):
        run(*one_node("Compress", x, np.array([False, True, True])), 2)


@settings(max_examples=examples(40))
@given(st.data(), st.sampled_from([np.float32, np.int64, np.int8]), st.booleans(), TILES)
def test_unique_is_onnxruntimes(data, dtype, is_sorted, tiles):
    x = few_values(data.draw, dtype, min_side=1)
    axis = data.draw(st.none() | st.integers(-x.ndim, x.ndim - 1))
    model, feeds = one_node("Unique", x, outputs=4, sorted=int(is_sorted), **({} if axis is None else {"axis": axis}))
    assert_same_bits(run(model, feeds, tiles), onnxruntime_outputs(model, feeds))


def test_unique_takes_nans_for_one_value_and_booleans_and_nothing():
    for x in (np.float32([np.nan, 1, np.nan, -0.0, 0]), np.array([True, False, True]), np.zeros(0, np.int64)):
        outputs = run(*one_node("Unique", x, outputs=4), 3)
        for found, expected in zip(outputs.values(), np.unique(x, True, True, True), strict=True):
            np.testing.assert_array_equal(found, expected)


@settings(max_examples=examples(40))
@given(st.integers(0, 2**32), st.booleans(), st.sampled_from([0, 1, 3, 2**63 - 1]), st.integers(0, 2), TILES)
def test_suppression_is_onnxruntimes_also_with_ties_and_flipped_or_empty_boxes(seed, centred, most, given, tiles):
    random = np.random.default_rng(seed)
    images, classes, count = random.integers(1, [3, 4, 12])
    boxes = random.integers(0, 6, (images, count, 4)).astype(np.float32)
    scores = random.integers(-2, 6, (images, classes, count)).astype(np.float32) / 4
    thresholds = np.float32([random.choice([0, 0.25, 0.5, 1])]), np.float32([0.25])
    inputs = boxes, scores, Constant([most]), *thresholds[:given]
    model, feeds = one_node("NonMaxSuppression", *inputs, center_point_box=int(centred))
    assert_same_bits(run(model, feeds, tiles), onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((np.zeros((1, 2, 4), np.float32), np.zeros((1, 1, 3), np.float32)), r"scores \(image, class, box\)"),
        ((np.zeros((1, 2, 4), np.float32), np.zeros((1, 1, 2), np.float32), [1], np.float32([2])), "iou_threshold"),
    ],
)
def test_suppression_names_what_is_wrong(inputs, message):
    with pytest.raises(ipusim.Error, match=message):
        run(*one_node("NonMaxSuppression", *inputs), 2)


@pytest.mark.parametrize(
    ("pixels", "classes", "tiles"),
    [(64, 3, 1), (64, 3, 7), (640, 4, 1472), pytest.param(640, 80, 1472, marks=pytest.mark.thorough)],
)
def test_a_detector_keeps_onnxruntimes_boxes(pixels, classes, tiles):
    def in_order(outputs):
        """Scores that differ in their last bit may change places."""
        order = np.lexsort(outputs["kept"].T)
        return outputs["kept"][order], outputs["boxes"][0, order], outputs["scores"][order]

    model, feeds = detector(pixels, classes, most=100, threshold=0.6)
    session = ipusim.Session(model, tiles=tiles, allow_oom=pixels == 64)
    outputs, expected = session.run(feeds), onnxruntime_outputs(model, feeds)
    assert len(expected["kept"]) > 2 * classes
    for found, wanted in zip(in_order(outputs), in_order(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-4)  # onnxruntime approximates Sigmoid.
    assert session.profile.cycles.total <= ipusim.estimate(model, feeds, tiles=tiles).cycles.total
