"""The normalisations, LogSoftmax and the losses."""

import numpy as np
import pytest
from onnx.helper import make_node

import ipusim
from support.nodes import (
    Constant,
    assert_gradients_match_differences,
    assert_matches_onnxruntime,
    model_of,
    one_node,
    run_model,
)

LABELS = np.array([[0, 3, 1, 1, 2], [3, 3, 0, 1, 2], [2, 1, 0, 0, 3]])


def cases(dtype):
    random = np.random.default_rng(0)

    def values(*shape):
        return random.uniform(0.5, 2, shape).astype(np.float16).astype(dtype)

    x, channels = values(3, 4, 5), [values(4) for _ in range(4)]
    return [
        one_node("LayerNormalization", x, values(4, 5), values(4, 5), axis=1),
        one_node("LayerNormalization", x, values(5)),
        one_node("RMSNormalization", x, values(5), opset=23),
        one_node("InstanceNormalization", x, *channels[:2], opset=7),
        one_node("GroupNormalization", x, values(2), values(2), num_groups=2, opset=18),
        one_node("GroupNormalization", x, *channels[:2], num_groups=2),
        one_node("BatchNormalization", x, *channels, opset=9),
        one_node("BatchNormalization", x, *(values(4, 5) for _ in range(4)), spatial=0, opset=7),
        one_node("BatchNormalization", x, *channels, training_mode=1, outputs=3, momentum=0.7),
        one_node("BatchNormalization", x[..., 0], *channels, training_mode=1, outputs=3),
        one_node("MeanVarianceNormalization", x, axes=[0, 2]),
        one_node("LpNormalization", x - 1, p=1, axis=1),
        one_node("LpNormalization", x),
        one_node("LogSoftmax", x, axis=1),
        one_node("LogSoftmax", x, opset=11),
        one_node("NegativeLogLikelihoodLoss", x, LABELS, reduction="sum"),
        one_node("NegativeLogLikelihoodLoss", x, LABELS, channels[0], ignore_index=1, reduction="none"),
        one_node("SoftmaxCrossEntropyLoss", x[..., 0], LABELS[:, 0]),
        one_node("SoftmaxCrossEntropyLoss", x, np.where(LABELS == 1, -100, LABELS), ignore_index=-100),
        one_node("SoftmaxCrossEntropyLoss", x, LABELS, channels[0], ignore_index=3, outputs=2),
    ]


CASES = list(zip(cases(np.float16), cases(np.float32), cases(np.float64), strict=True))


@pytest.mark.parametrize(("half", "single", "double"), CASES, ids=[case[0][0].graph.node[0].op_type for case in CASES])
def test_values_in_each_precision_and_gradients(half, single, double):
    assert_matches_onnxruntime(*single)
    for y, exact in zip(run_model(*half).values(), run_model(*double).values(), strict=True):
        assert y.dtype == np.float16
        np.testing.assert_allclose(y, exact, rtol=2e-3, atol=1e-5)
    assert_gradients_match_differences(*double)


def test_old_batch_normalization_trains_when_its_statistics_are_asked_for():
    x = np.random.default_rng(0).standard_normal((6, 2))
    model, feeds = one_node("BatchNormalization", x, *np.ones((4, 2)), outputs=5, momentum=0.75, opset=9)
    mean, variance = x.mean(0), x.var(0)
    expected = [(x - mean) / np.sqrt(variance + 1e-5) + 1, 0.75 + mean / 4, 0.75 + variance / 4, mean, variance]
    for y, wanted in zip(run_model(model, feeds).values(), expected, strict=True):
        np.testing.assert_allclose(y, wanted)
    assert_gradients_match_differences(model, feeds)


def test_a_gradient_passes_through_the_statistics_of_layer_normalization():
    x = np.random.default_rng(0).standard_normal((3, 4))
    assert_gradients_match_differences(*one_node("LayerNormalization", x, x[0], outputs=3, stash_type=11))


@pytest.mark.parametrize("op_type", ["LayerNormalization", "RMSNormalization", "LpNormalization"])
def test_squares_do_not_overflow_float16(op_type):
    x = np.array([[-6e4, 6e4, -6e4, 6e4]], np.float16)
    inputs, size = ([x], 0.5) if op_type == "LpNormalization" else ([x, np.ones(4, np.float16)], 1)
    np.testing.assert_array_equal(run_model(*one_node(op_type, *inputs, opset=23))["y"], np.sign(x) * size)


@pytest.mark.parametrize("op_type", ["LpNormalization", "ReduceL2"])
def test_the_norm_of_zeros_has_a_gradient_of_zero(op_type):
    model, feeds = one_node(op_type, np.zeros((2, 3), np.float32))
    assert not any(y.any() for y in ipusim.Session(model, gradients=["x0"], tiles=2).run(feeds).values())


def test_a_masked_softmax_row_passes_back_nan_only_if_it_is_used():
    model, feeds = one_node("Softmax", np.array([[0, 0], [-np.inf, -np.inf], [-np.inf, -np.inf]], np.float32))
    dy = np.array([[1, 0], [0, 0], [1, 2]], np.float32)
    gradient = run_model(model, feeds | {"y.grad": dy}, gradients=["x0"])["x0.grad"]
    np.testing.assert_array_equal(gradient, [[0.25, -0.25], [0, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"gradients": ["x"]}], ids=str)
def test_a_spelled_out_rms_norm_does_not_overflow_in_half_precision(options):
    nodes = [
        make_node("Pow", ["x", "two"], ["squares"]),
        make_node("ReduceMean", ["squares"], ["mean"]),
        make_node("Add", ["mean", "epsilon"], ["sum"]),
        make_node("Sqrt", ["sum"], ["root"]),
        make_node("Div", ["x", "root"], ["y"]),
    ]
    feeds = {"x": np.array([3000, 1, 200, -5], np.float32), "y.grad": np.ones(4, np.float32)}
    model = model_of(nodes, {"x": feeds["x"]}, constants={"two": np.float32(2), "epsilon": np.float32(1e-5)})
    outputs = run_model(model, feeds, precision="float16", **options)
    for name, expected in run_model(model, feeds, **options).items():
        np.testing.assert_allclose(outputs[name], expected, atol=3e-3 * np.abs(expected).max(), err_msg=name)


def test_a_mean_loss_over_many_float16_samples_does_not_overflow():
    model, feeds = one_node("SoftmaxCrossEntropyLoss", np.zeros((70_000, 4), np.float16), np.zeros(70_000, np.int32))
    assert run_model(model, feeds)["y"] == np.float16(np.log(4))


@pytest.mark.parametrize("op_type", ["LayerNormalization", "InstanceNormalization", "RMSNormalization"])
def test_an_empty_batch(op_type):
    parameters = np.ones((1 if op_type == "RMSNormalization" else 2, 4), np.float32)
    model, feeds = one_node(op_type, np.ones((0, 4, 4), np.float32), *parameters, opset=23)
    assert run_model(model, feeds)["y"].shape == (0, 4, 4)


X = np.ones((3, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("GroupNormalization", X, X[0, :, 0], X[0, :, 0], num_groups=2, outputs=2), "output 1"),
        (one_node("GroupNormalization", X, X[0, :, 0], X[0, :, 0], num_groups=3), "4 channels do not divide into 3"),
        (one_node("InstanceNormalization", X, X[0, 0], X[0, 0]), r"shape \(4,\), not \(5,\)"),
        (one_node("LpNormalization", X, p=3), "p is 3"),
        (one_node("SoftmaxCrossEntropyLoss", X, LABELS + 1), "a label is 4, which is outside"),
        (one_node("SoftmaxCrossEntropyLoss", X, LABELS[0]), r"labels of shape \(5,\)"),
        (one_node("NegativeLogLikelihoodLoss", X, LABELS, Constant(X[0, 0])), "4 classes"),
    ],
)
def test_bad_nodes_are_named(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)


@pytest.mark.parametrize(("op_type", "size"), [("LayerNormalization", 20), ("InstanceNormalization", 3)])
def test_a_constant_is_normalized_with_a_scale_that_is_fed(op_type, size):
    random = np.random.default_rng(0)
    x, scale, bias = (random.standard_normal(shape, np.float32) for shape in ((2, 3, 20), size, size))
    assert_matches_onnxruntime(*one_node(op_type, Constant(x), scale, bias))
