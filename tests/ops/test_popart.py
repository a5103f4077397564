"""PopART's own operators, against NumPy."""

import math

import numpy as np
import pytest

import ipusim
from support.contrib import normal
from support.nodes import one_node, run_model

X, Y = normal(2, 4, 3, 5), normal(5)
A, B = np.array([7, -7, 12, -1], np.int32), np.array([3, 3, -5, -6], np.int32)
GROUPS = X.reshape(2, 2, -1)
NORMAL = ((GROUPS - GROUPS.mean(2, keepdims=True)) / np.sqrt(GROUPS.var(2, keepdims=True) + 0.1)).reshape(X.shape)


def popart(op_type, *inputs, **attributes):
    return one_node(op_type, *inputs, domain="ai.graphcore", **attributes)


CASES = [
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


def test_no_gradient_passes_a_detach():
    model, feeds = popart("Detach", X)
    np.testing.assert_array_equal(run_model(model, feeds | {"y.grad": X}, gradients=["x0"])["x0.grad"], 0 * X)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (popart("Subsample", X, strides=[2]), "strides must be 4 numbers"),
        (popart("Reverse", X), "the attribute dimensions is missing"),
        (popart("BitwiseAnd", X, Y), "float32"),
        (popart("ScaledAdd", X, Y, Y, Y), "wrong number of inputs"),
        (popart("GroupNormalization", X, Y[:4], Y[1:], num_groups=2, outputs=3), "output 1 .* is not supported"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
