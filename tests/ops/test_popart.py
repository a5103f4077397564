"""PopART's own operators, against NumPy."""

import math

import numpy as np
import onnx
import pytest

import ipusim
from support.contrib import normal
from support.nodes import assert_gradients_match_differences, one_node, run_model

X, Y = normal(2, 4, 3, 5), normal(5)
A, B = np.array([7, -7, 12, -1], np.int32), np.array([3, 3, -5, -6], np.int32)
GROUPS = X.reshape(2, 2, -1)
NORMAL = ((GROUPS - GROUPS.mean(2, keepdims=True)) / np.sqrt(GROUPS.var(2, keepdims=True) + 0.1)).reshape(X.shape)


def popart(op_type, *inputs, **attributes):
    return one_node(op_type, *inputs, domain="ai.graphcore", **attributes)


def written(value):
    """X with this in the window of WINDOW at AT."""
    result = X.copy()
    result[:, 1:3, :, 2:5] = value
    return result


WINDOW, AT, PATCH = {"axes": [3, 1], "sizes": [3, 2], "noOverlap": 1}, np.uint32([2, 1]), normal(2, 2, 3, 3)
EDGES = np.float32([-2, -0.0, 0, 1e-30, 3])
SHARES, LABELS = np.float32([[0.1, 0.9], [0.7, 0.3], [0.5, 0.5]]), np.int32([1, 0, 1])
CASES = [
    (popart("Atan2", X, Y), np.arctan2(X, Y)),
    (popart("Atan2", EDGES[:, None], EDGES), np.arctan2(EDGES[:, None], EDGES)),
    (popart("Round", np.float32([0.5, 1.6, -2.5])), np.float32([0, 2, -2])),
    (popart("AddLhsInplace", X, Y), X + Y),
    (popart("AddBias", X, Y[:4]), X + Y[:4, None, None]),
    (
        popart("BatchNormalization", X[0, :, 0], Y, -Y, 2 * Y, Y * Y, epsilon=0.5, unbiased_variance=1),
        (X[0, :, 0] - 2 * Y) / np.sqrt(Y * Y + np.float32(0.5)) * Y - Y,
    ),
    (popart("PrintTensor", X, title="x", print_gradient=1), X),
    (popart("AutoLossScaleProxy", X), X),
    (popart("Call", X, callee=onnx.parser.parse_graph("g (a) => (b) { b = Neg(a) }")), -X),
    (popart("ZerosLike", A), 0 * A),
    (popart("Init", shape=[2, 3], data_type=6, init_type=1, tensor_type=0), np.zeros((2, 3), np.int32)),
    (popart("Sort", X, axis=1, descending=1), -np.sort(-X, 1)),
    (popart("DynamicSlice", X, AT, **WINDOW), X[:, 1:3, :, 2:5]),
    (popart("DynamicUpdate", X, AT, PATCH, **WINDOW), written(PATCH)),
    (popart("DynamicAdd", X, AT, PATCH, **WINDOW), written(PATCH + X[:, 1:3, :, 2:5])),
    (popart("DynamicZero", X, AT, **WINDOW), written(0)),
    (popart("IdentityLoss", X, reduction="Sum"), X.sum()),
    (popart("L1", X, reduction="Mean", **{"lambda": 0.5}), abs(X).mean() / 2),
    (popart("Nll", SHARES, LABELS, reduction="None"), -np.log(np.float32([0.9, 0.7, 0.5]))),
    (popart("Nll", -SHARES, LABELS, ignoreIndex=0, inputIsLogProbability=1), np.float32(0.7)),
    (popart("Scale", X), X),
    (popart("Scale", X, scale=2.5), 2.5 * X),
    (popart("ScaledAdd", X, Y, scale1=-2.0), X - 2 * Y),
    (popart("Gelu", X), X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)))),
    (popart("GeluErf", X), X / 2 * (1 + np.vectorize(math.erf, "f")(X / math.sqrt(2)))),
    (popart("Swish", X), X / (1 + np.exp(-X))),
    (popart("Expm1", X), np.expm1(X)),
    (popart("Log1p", abs(X)), np.log1p(abs(X))),
    (popart("Square", X), X * X),
    (popart("NearbyInt", np.float32([0.5, 1.5, -2.5])), np.float32([0, 2, -2])),
    (popart("Fmod", A, B), np.fmod(A, B)),
    (popart("Remainder", A, B), A % B),
    (popart("Remainder", X, Y), X % Y),
    (popart("BitwiseAnd", A, B), A & B),
    (popart("BitwiseOr", A, B), A | B),
    (popart("BitwiseXor", A, B), A ^ B),
    (popart("BitwiseXnor", A, B), ~(A ^ B)),
    (popart("BitwiseNot", A), ~A),
    (popart("Nop", X, __ipu_number=0), X),
    (popart("Detach", X), X),
    (popart("Reshape", X, shape=[0, -1]), X.reshape(2, -1)),
    (popart("Slice", X, starts=[1], ends=[-1], axes=[3]), X[..., 1:-1]),
    (popart("Reverse", X, dimensions=[0, 2]), X[::-1, :, ::-1]),
    (popart("Subsample", X, strides=[1, 3, 1, 2]), X[:, ::3, :, ::2]),
    (popart("DepthToSpace", X, blocksize=2), X.reshape(2, 2, 2, 3, 5).transpose(0, 3, 1, 4, 2).reshape(2, 1, 6, 10)),
    (
        popart("GroupNormalization", X, Y[:4], Y[1:], num_groups=2, epsilon=0.1),
        NORMAL * Y[:4, None, None] + Y[1:, None, None],
    ),
]


@pytest.mark.parametrize(("case", "expected"), CASES, ids=[model.graph.node[0].op_type for (model, _), _ in CASES])
def test_values(case, expected):
    np.testing.assert_allclose(run_model(*case)["y"], expected, rtol=1e-5, atol=1e-6, strict=True)


def test_a_group_norm_gives_its_statistics_too():
    outputs = run_model(*popart("GroupNormalization", X, Y[:4], Y[1:], num_groups=2, epsilon=0.1, outputs=3))
    np.testing.assert_allclose(outputs["y1"], GROUPS.mean(2).ravel(), rtol=1e-5, atol=1e-6, strict=True)
    np.testing.assert_allclose(outputs["y2"], 1 / np.sqrt(GROUPS.var(2).ravel() + 0.1), rtol=1e-5, strict=True)


def test_a_sort_gives_the_positions_too():
    positions = run_model(*popart("Sort", X, axis=2, outputs=2))["y1"]
    np.testing.assert_array_equal(positions, np.argsort(X, 2).astype(np.int32), strict=True)


@pytest.mark.parametrize(
    "case",
    [
        popart("Atan2", np.array([1.0, 0, -2, 3, -1]), np.array([0.0, 2, -1, 4, -3])),
        popart("DynamicUpdate", X.astype(float), AT, PATCH.astype(float), **WINDOW),
    ],
)
def test_gradients(case):
    assert_gradients_match_differences(*case)


def test_no_gradient_passes_a_detach():
    model, feeds = popart("Detach", X)
    np.testing.assert_array_equal(run_model(model, feeds | {"y.grad": X}, gradients=["x0"])["x0.grad"], 0 * X)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (popart("Subsample", X, strides=[2]), "strides must be 4 numbers"),
        (popart("DynamicSlice", X, AT + 1, **WINDOW), "an offset"),
        (popart("DynamicSlice", X, AT[:1], **WINDOW), "needs a size and an integer offset"),
        (popart("DynamicAdd", X, AT, X, **WINDOW), r"update must have the shape \[2, 2, 3, 3\]"),
        (popart("L1", X), "the attribute lambda is missing"),
        (popart("BatchNormalization", X[0, :, 0], Y, Y, Y, Y, outputs=5), "output 1 .* is not supported"),
        (popart("Reverse", X), "the attribute dimensions is missing"),
        (popart("BitwiseAnd", X, Y), "float32"),
        (popart("ScaledAdd", X, Y, Y, Y), "wrong number of inputs"),
        (popart("GroupNormalization", X, Y[:4], Y[1:], num_groups=2, outputs=4), "output 3 .* is not supported"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
