"""Activations, casts and other operators that are one map."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import ipusim
from ipusim import ops
from ipusim.kernels import expr
from support.nodes import Constant, assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model
from support.running import run_function

X = np.linspace(-4.1, 4.2, 30).reshape(2, 3, 5)
X32 = X.astype(np.float32)
ACTIVATIONS = [
    ("LeakyRelu", {"alpha": 0.3}),
    ("ThresholdedRelu", {"alpha": 0.7}),
    ("Elu", {"alpha": 2.0}),
    ("Selu", {}),
    ("Celu", {"alpha": 2.0}),
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
    ("Mish", {}),
    ("Softplus", {}),
    ("Softsign", {}),
    ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
    ("HardSwish", {}),
    ("Shrink", {"bias": 0.2, "lambd": 1.0}),
]


def result(op_type, *inputs, **attributes):
    return run_model(*one_node(op_type, *inputs, **attributes))["y"]


@pytest.mark.parametrize(("op_type", "attributes"), ACTIVATIONS)
def test_activation_and_its_gradient(op_type, attributes):
    assert_matches_onnxruntime(*one_node(op_type, X32, **attributes))
    assert_gradients_match_differences(*one_node(op_type, X, opset=29, **attributes))


@pytest.mark.parametrize(("op_type", "attributes"), [*ACTIVATIONS, ("Swish", {})])
def test_activation_is_right_in_float16_and_for_large_inputs(op_type, attributes):
    x = np.array([-6e4, -200, -12, -4, -1e-3, 0, 1e-3, 12, 200, 6e4], np.float16)
    model, feeds = one_node(op_type, x, opset=29, **attributes)
    y, dx = ipusim.Session(model, gradients=["x0"], tiles=3).run(feeds).values()
    exact = result(op_type, x.astype(np.float64), opset=29, **attributes)
    np.testing.assert_allclose(y, exact, rtol=1e-3, atol=6e-8, equal_nan=False)
    assert np.isfinite(dx).all()


def test_the_slope_of_softplus_at_zero_is_a_half():
    model, feeds = one_node("Softplus", np.zeros(1, np.float32))
    assert ipusim.Session(model, gradients=["x0"], tiles=1).run(feeds)["x0.grad"] == 0.5


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_erfc_keeps_its_relative_precision_and_erf_reaches_one(dtype, rtol):
    x = np.array([*np.linspace(-9, 9, 1001), 1e30, -1e30, np.inf, -np.inf], dtype)
    y = run_function(lambda x: ops.map(expr.erfc, x), x, tiles=3)
    np.testing.assert_allclose(y, [math.erfc(each) for each in x], rtol=rtol)
    y = result("Erf", x)
    np.testing.assert_allclose(y, [math.erf(each) for each in x], atol=rtol / 20)
    assert (abs(y[abs(x) > 6]) == 1).all()


@pytest.mark.parametrize(
    "case",
    [
        one_node("PRelu", X, X[0, :, :1]),
        one_node("Swish", X, alpha=1.5, opset=29),
        one_node("GeGLU", X, X[::-1], opset=29),
        one_node("SwiGLU", X, X[::-1], opset=29),
        one_node("Log1p", abs(X), opset=29),
        one_node("Expm1", X, opset=29),
        one_node("Clip", X, np.float64(-1), np.float64(2)),
        one_node("Mod", X, np.array([1.37]), fmod=1),
        one_node("Mod", X, np.array([-1.37]), opset=28),
        one_node("Trilu", X, Constant(1)),
        one_node("OneHot", np.array([0, 2, -1]), Constant(3), np.array([0.1, 0.9])),
        one_node("CastLike", X, Constant(0.0)),
    ],
)
def test_gradient(case):
    assert_gradients_match_differences(*case)


@pytest.mark.parametrize(
    "case",
    [
        one_node("Clip", X32, min=-1.0, opset=7),
        one_node("Clip", X32, np.float32(2), np.float32(1)),
        one_node("Clip", X.astype(np.int8), None, Constant(2, np.int8)),
        one_node("PRelu", X32, X32[0, 0], opset=7),
        one_node("Selu", X32[:0], opset=7),
        one_node("Shrink", (X * 3).astype(np.int32), bias=2.0, lambd=1.5),
        one_node("Trilu", X > 0, np.int64(-1), upper=0),
        one_node("EyeLike", X32[0], k=-1, dtype=TensorProto.INT32),
        one_node("OneHot", np.array([[0, 7], [-1, 2]]), Constant(3), np.array([2, 5]), axis=1),
        one_node("Range", Constant(10), Constant(-3001), Constant(-2)),
        one_node("Range", Constant(3), Constant(3), Constant(1)),
        one_node("Range", *(Constant(each, np.float32) for each in (0.5, 2, 0.25))),
    ],
)
def test_matches_onnxruntime(case):
    assert_matches_onnxruntime(*case)


@pytest.mark.parametrize(
    ("to", "attributes", "expected"),
    [
        (TensorProto.FLOAT8E4M3FN, {}, [448, -448, 448, np.nan]),
        (TensorProto.FLOAT8E4M3FN, {"saturate": 0}, [np.nan] * 4),
        (TensorProto.FLOAT8E5M2, {"saturate": 0}, [np.inf, -np.inf, np.inf, np.nan]),
        (TensorProto.FLOAT8E4M3FNUZ, {"opset": 19}, [240, -240, np.nan, np.nan]),
        (TensorProto.FLOAT8E4M3FNUZ, {"opset": 24}, [240, -240, 240, np.nan]),
        (TensorProto.FLOAT16, {}, [np.inf, -np.inf, np.inf, np.nan]),
    ],
)
def test_only_fp8_saturates(to, attributes, expected):
    y = result("Cast", np.array([1e6, -1e6, np.inf, np.nan], np.float32), to=to, **attributes)
    np.testing.assert_array_equal(y.astype(np.float32), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_bit_cast_keeps_every_pattern(dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    np.testing.assert_array_equal(result("BitCast", bits.view(dtype), to=TensorProto.UINT16, opset=26), bits)


def test_wide_integers_become_floats_that_half_precision_does_not_narrow():
    model, feeds = one_node("Cast", np.array([2049, 10**6], np.int32), to=TensorProto.FLOAT)
    assert run_model(model, feeds, precision="float16")["y"].tolist() == [2049, 10**6]


def test_bit_cast_reads_float32_bits_at_half_precision():
    model, feeds = one_node("BitCast", np.float32(1), to=TensorProto.INT32, opset=26)
    assert run_model(model, feeds, precision="float16")["y"] == 0x3F800000


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("Gelu", X, approximate="fast"), "'fast'"),
        (one_node("Celu", X32, alpha=0.0), "alpha"),
        (one_node("PRelu", X[0], X), "cannot broadcast"),
        (one_node("SwiGLU", X, X[0], opset=29), "one shape"),
        (one_node("Clip", X, X), "min must be a single number"),
        (one_node("BitCast", X, to=TensorProto.INT8, opset=26), "widths differ"),
        (one_node("Range", Constant(0), Constant(1), Constant(0)), "no end"),
        (one_node("Range", Constant(0), Constant(2**62), Constant(1)), "past the limit"),
        (one_node("OneHot", np.array([0]), Constant(-2), np.array([0, 1])), "depth is -2"),
        (one_node("Trilu", X[0, 0]), "matrices"),
    ],
)
def test_bad_nodes_are_named(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
