"""Transposed and deformable convolutions, integer products, and the gradients of convolutions."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import ipusim
from ipusim import ops
from support import effort
from support.effort import examples
from support.nodes import (
    Constant,
    assert_gradients_match_differences,
    assert_matches_onnxruntime,
    model_of,
    one_node,
    run_model,
)
from support.running import run_by_the_rules, run_function

randoms = st.randoms(use_true_random=True)


def normal(*shape, dtype="float32"):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [
        ("int8", 127),
        ("int32", 255),
        ("int32", 2**12),
        ("int32", 2**23),
        ("int32", 2**31 - 1),
        ("int64", 2**40),
        ("uint64", 2**25),
    ],
)
def test_integer_products_are_exact_and_wrap(dtype, limit):
    random = np.random.default_rng(0)
    a, b = (
        random.integers(0 if dtype[0] == "u" else -limit, limit, shape).astype(dtype) for shape in ((9, 40), (40, 7))
    )
    a[:4] //= limit // 2  # so that groups of tiles choose different types
    np.testing.assert_array_equal(run_function(ops.matmul, a, b, tiles=5, spread=True), a @ b, strict=True)
    y = run_function(ops.conv, a.reshape(9, 20, 2), b.T.reshape(7, 20, 2), tiles=5, spread=True)
    np.testing.assert_array_equal(y[..., 0], a @ b, strict=True)


@settings(max_examples=examples(25))
@given(randoms)
def test_convolution_gradients_are_its_adjoints(random):
    rank = random.choice([1, 2, 2, 3])
    taps, strides, dilations = ([random.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    field = [(tap - 1) * gap + random.randint(1, 14 // rank) for tap, gap in zip(taps, dilations, strict=True)]
    padding = [(random.randint(0, 3), random.randint(0, 2)) for _ in range(rank)]
    batch, groups, channels, filters = (random.randint(1, most) for most in (3, 2, 5, 5))
    graph = ipusim.Graph(tiles=random.choice([1, 3, 7]), spread=random.random() < 0.7)
    shapes = (batch, groups * channels, *field), (groups * filters, channels, *taps)
    x, w, other_x, other_w = (
        graph.input(name, shape, "float64") for name, shape in zip("xwuv", shapes * 2, strict=True)
    )
    y, moved_x, moved_w = (
        ops.conv(*pair, strides=strides, dilations=dilations, padding=padding, groups=groups)
        for pair in ((x, w), (other_x, w), (x, other_w))
    )
    dx, dw = ops.gradients(y, [x, w], graph.input("dy", y.shape, "float64"))
    for name, tensor in {"dx": dx, "dw": dw, "of u": moved_x, "of v": moved_w}.items():
        graph.output(name, tensor)
    values = np.random.default_rng(0)
    feeds = {name: values.standard_normal(each.variable.shape) for name, each in graph.inputs.items()}

    outputs, _ = run_by_the_rules(graph, feeds)

    for gradient, direction in ("dx", "u"), ("dw", "v"):
        expected = np.vdot(outputs[f"of {direction}"], feeds["dy"])
        assert np.vdot(outputs[gradient], feeds[direction]) == pytest.approx(expected, abs=1e-9)


def test_the_gradients_of_a_strided_convolution_do_little_more_than_its_own_work():
    def profile(*gradients):
        model, _ = one_node("Conv", normal(4, 128, 56, 56), normal(128, 128, 3, 3), strides=[2, 2], pads=[1] * 4)
        return ipusim.estimate(model, gradients=gradients)

    forward, with_x, with_w = profile(), profile("x0"), profile("x1")
    assert with_x.cycles.total < 3.5 * forward.cycles.total
    assert with_w.cycles.total < 2.5 * forward.cycles.total


@mock.patch("ipusim.ops.primitives.convolution._WIDE_WINDOW", 1)
@settings(max_examples=60 if effort.is_thorough else 12)
@given(randoms, st.sampled_from(["Conv", "ConvTranspose"]))
def test_long_and_widely_dilated_windows_and_their_gradients(random, op):
    rank = random.choice([1, 2])
    taps, strides, dilations, pads = (
        [random.choice(choices) for _ in range(count)]
        for choices, count in (
            ([1, 2, 9, 17, 26], rank),
            ([1, 1, 2, 3], rank),
            ([1, 1, 2, 5], rank),
            ([0, 1], 2 * rank),
        )
    )
    field = [random.choice([1, 1, 2, 3, 5]) for _ in range(rank)]
    if random.random() < 0.4:
        axis = random.randrange(rank)
        taps[axis], dilations[axis], field[axis] = random.choice([2, 3]), 33, random.choice([1, 7, 33, 70])
    if op == "Conv":
        field = [n + (tap - 1) * gap for n, tap, gap in zip(field, taps, dilations, strict=True)]
    else:
        pads = [pad * (tap > 2) for pad, tap in zip(pads, taps * 2, strict=True)]

    def node(dtype):
        shapes = (2, 4, *field), (6, 2, *taps) if op == "Conv" else (4, 3, *taps)
        attributes = {"strides": strides, "dilations": dilations, "pads": pads, "group": 2}
        return one_node(op, *(normal(*shape, dtype=dtype) / 4 for shape in shapes), **attributes)

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"))


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_batch_norm_after_a_window_in_uneven_pieces(is_constant):
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node("BatchNormalization", [*"cssss"], ["y"])]
    constants, x = {"w": normal(3, 2, 35), "s": abs(normal(3)) + 1}, {"x": normal(2, 2, 37)}
    feeds, constants = ({}, constants | x) if is_constant else (x, constants)
    assert_matches_onnxruntime(model_of(nodes, feeds, constants=constants), feeds)


def test_the_patches_of_a_weights_gradient_take_memory_up_to_the_targets_limit():
    model, _ = one_node("Conv", normal(1, 8, 12, 12), normal(8, 8, 3, 3))

    def peak_bytes(limit_bytes):
        target = ipusim.load_target("gc200")
        target = replace(target, matrix=replace(target.matrix, patches_bytes=limit_bytes))
        profile = ipusim.estimate(model, gradients=["x1"], tiles=1, target=target, memory_proportion=1)
        return next(step.live_bytes[0] for step in profile.steps if step.name == "weights' gradient")

    assert peak_bytes(10**6) - peak_bytes(1000) == 8 * 9 * 100 * 4 - 1000


TRANSPOSED = [
    {},
    {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]},
    {"strides": [4, 1], "dilations": [1, 2], "group": 2},
    {"strides": [2, 3], "dilations": [2, 2], "pads": [3, 1, 0, 0]},
    {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
    {"strides": [2, 2], "auto_pad": "VALID"},
    {"strides": [2, 2], "output_shape": [8, 9]},
    {"strides": [3, 2], "output_shape": [13, 10]},
]


@pytest.mark.parametrize("attributes", TRANSPOSED, ids=str)
def test_conv_transpose_and_its_gradients(attributes):
    def node(dtype):
        shapes = (2, 4, 4, 5), (4, 3, 3, 2), (3 * attributes.get("group", 1),)
        return one_node("ConvTranspose", *(normal(*shape, dtype=dtype) for shape in shapes), **attributes)

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"))


@pytest.mark.parametrize(("op", "filters"), [("Conv", (2, 2, 3)), ("ConvTranspose", (2, 2, 3))])
def test_an_empty_batch_gives_the_weights_no_gradient(op, filters):
    model, feeds = one_node(op, normal(0, 2, 5), normal(*filters), strides=[2])
    outputs = ipusim.Session(model, gradients=["x0", "x1"], tiles=3).run(feeds)
    assert outputs["x0.grad"].shape == (0, 2, 5)
    np.testing.assert_array_equal(outputs["x1.grad"], np.zeros(filters))


def test_the_weights_gradient_of_float16_is_summed_in_float32():
    model, feeds = one_node("Conv", np.ones((1, 1, 5002), np.float16), np.ones((1, 1, 3), np.float16))
    outputs = ipusim.Session(model, gradients=["x1"], tiles=3).run(feeds)
    np.testing.assert_array_equal(outputs["x1.grad"], np.full((1, 1, 3), 5000, np.float16), strict=True)


def test_deform_conv_and_its_gradients():
    def node(dtype):
        shapes = (2, 4, 5, 6), (6, 2, 2, 3), (2, 24, 3, 3), (6,), (2, 12, 3, 3)
        attributes = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
        return one_node("DeformConv", *(normal(*shape, dtype=dtype) for shape in shapes), opset=22, **attributes)

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"))


def test_offsets_that_start_at_zero_have_a_gradient():
    x, w = np.arange(5, dtype=np.float32).reshape(1, 1, 5) ** 2, np.ones((1, 1, 1), np.float32)
    model, feeds = one_node("DeformConv", x, w, np.zeros_like(x))
    outputs = ipusim.Session(model, gradients=["x2"], tiles=3).run(feeds)
    np.testing.assert_array_equal(outputs["x2.grad"], [[[1, 3, 5, 7, -16]]])


def test_col2im_and_its_gradient():
    def node(dtype):
        attributes = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 1]}
        return one_node("Col2Im", normal(2, 12, 9, dtype=dtype), Constant([7, 8]), Constant([3, 2]), **attributes)

    assert_matches_onnxruntime(*node("float32"))
    assert_gradients_match_differences(*node("float64"))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (one_node("ConvTranspose", normal(1, 2, 3), normal(3, 2, 3)), "do not suit"),
        (one_node("ConvTranspose", normal(1, 2, 3), normal(2, 2, 3), pads=[4, 4]), r"sizes \[-3\]"),
        (one_node("ConvTranspose", normal(1, 2, 3), normal(2, 2, 3), output_padding=[1, 1]), "output_padding"),
        (one_node("DeformConv", normal(1, 2, 3), normal(2, 2, 3), normal(1, 2, 1)), r"offset must have .*\(1, 3, 1\)"),
        (one_node("Col2Im", normal(1, 4, 5), Constant([3, 3]), Constant([2, 2])), r"channels \* 4, 4\)"),
    ],
)
def test_bad_shapes_are_named(node, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*node)
