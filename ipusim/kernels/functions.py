"""The functions that a map can apply to elements: the arithmetic of each, and what the chip does for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ipusim.dtypes import FLOAT64, Array


@dataclass(frozen=True)
class Function:
    """`priced_as` lists entries of the target's table of functions. A bare ufunc must be exactly rounded."""

    run: Callable[..., Array]
    priced_as: tuple[str, ...]
    takes: Literal["any", "numbers", "floats", "bits"] = "numbers"
    gives_bool: bool = False


def _approximate(function: Callable[..., Array], *priced_as: str) -> Function:
    """NumPy picks among loops that round differently by its operands' strides, so they are made the same everywhere."""

    def run(*arguments: Array) -> Array:
        arrays = np.broadcast_arrays(*arguments) if len(arguments) > 1 else arguments
        if arrays[0].size == 1:
            return function(*(np.repeat(array, 2) for array in arrays))[:1].reshape(arrays[0].shape)
        return function(*map(np.ascontiguousarray, arrays))

    return Function(run, priced_as, "floats")


def _divide(dividend: Array, divisor: Array) -> Array:
    """Integers round towards zero, as in C."""
    is_real = dividend.dtype.kind == "f"
    quotient: Array = dividend / divisor if is_real else (dividend - np.fmod(dividend, divisor)) // divisor
    return quotient


def _integer_power(base: Array, exponent: Array) -> Array:
    """A negative exponent gives the truncated fraction."""
    power: Array = np.power(base, np.abs(exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power).astype(base.dtype)


def _sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    result: Array = np.where(x < 0, decay, 1) / (1 + decay)
    return result


def _polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    total: Array = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


# erf(x) = x P(x²) / Q(x²) on [-4, 4], to float32's precision. The coefficients are from Eigen's erf.
_ERF_P = (
    -2.72614225801306e-10,
    2.77068142495902e-08,
    -2.10102402082508e-06,
    -5.69250639462346e-05,
    -7.34990630326855e-04,
    -2.95459980854025e-03,
    -1.60960333262415e-02,
)
_ERF_Q = (
    -1.45660718464996e-05,
    -2.13374055278905e-04,
    -1.68282697438203e-03,
    -7.37332916720468e-03,
    -1.42647390514189e-02,
)
# erf(x) = 2/√π · exp(-x²) · Σ 2ⁿ x²ⁿ⁺¹ / (2n+1)!! (Abramowitz and Stegun 7.1.6), which has converged by 6.
_ERF_SERIES = tuple(2**n / math.prod(range(1, 2 * n + 2, 2)) for n in reversed(range(120)))


def _erf(x: Array) -> Array:
    result: Array
    if x.dtype == FLOAT64:
        near = np.clip(x, -6, 6)
        result = near * np.exp(-near * near) * _polynomial(near * near, _ERF_SERIES) * (2 / math.sqrt(math.pi))
        return np.where(np.abs(x) >= 6, np.sign(x), np.clip(result, -1, 1))
    x = np.clip(x, -4, 4)
    square = x * x
    result = _polynomial(square, _ERF_P)
    result /= _polynomial(square, _ERF_Q)
    result *= x
    return np.clip(result, -1, 1, out=result)


# erfc(x) = t · exp(P(t) - x²) with t = 2 / (2 + x), within 1.2e-7 of itself for x ≥ 0 (Numerical Recipes, erfcc).
_ERFC_P = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def _erfc(x: Array) -> Array:
    """1 - erf(x), which keeps its relative precision where erf has rounded to 1."""
    size = np.abs(x)
    if x.dtype == FLOAT64:
        # Laplace's continued fraction (Abramowitz and Stegun 7.1.14), which has converged from 2.
        fraction = size
        for n in range(60, 0, -1):
            fraction = size + n / 2 / fraction
        tail = np.where(size < 2, 1 - _erf(size), np.exp(-size * size) / fraction / math.sqrt(math.pi))
    else:
        t = 2 / (2 + size)
        tail = t * np.exp(_polynomial(t, _ERFC_P) - size * size)
    return np.where(x < 0, 2 - tail, tail)


def _normal_cdf(x: Array) -> Array:
    """Through erfc, since 1 + erf(x / √2) cancels in the lower tail."""
    result: Array = 0.5 * _erfc(x * -math.sqrt(0.5))
    return result


def _softplus(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    return result


def _comparison(function: Callable[..., Array]) -> Function:
    """This is the price of a mask in a register. A formula that stores bools pays for "compare" instead."""
    return Function(function, ("mask",), "any", gives_bool=True)


FUNCTIONS = {
    "add": Function(np.add, ("add",)),
    "subtract": Function(np.subtract, ("add",)),
    "multiply": Function(np.multiply, ("add",)),
    "divide": Function(_divide, ("div",)),
    "mod": Function(np.mod, ("remainder",)),
    "fmod": Function(np.fmod, ("remainder",)),
    "negative": Function(np.negative, ("negate",)),
    "square": Function(np.square, ("negate",)),
    "abs": Function(np.abs, ("abs",)),
    "sign": Function(np.sign, ("compare",)),
    "maximum": Function(np.maximum, ("max",), "any"),
    "minimum": Function(np.minimum, ("max",), "any"),
    "integer_power": Function(_integer_power, ("pow",)),
    "reciprocal": Function(np.reciprocal, ("reciprocal",), "floats"),
    "sqrt": Function(np.sqrt, ("sqrt",), "floats"),
    "floor": Function(np.floor, ("round",), "floats"),
    "ceil": Function(np.ceil, ("round",), "floats"),
    "round": Function(np.rint, ("round",), "floats"),
    "power": _approximate(np.power, "pow"),
    "exp": _approximate(np.exp, "exp"),
    "expm1": _approximate(np.expm1, "expm1"),
    "log": _approximate(np.log, "log"),
    "log1p": _approximate(np.log1p, "log1p"),
    "tanh": _approximate(np.tanh, "tanh"),
    "sigmoid": _approximate(_sigmoid, "sigmoid"),
    "erf": _approximate(_erf, "erf"),
    "erfc": _approximate(_erfc, "erf"),
    "normal_cdf": _approximate(_normal_cdf, "normal_cdf"),
    "softplus": _approximate(_softplus, "exp", "log1p", "max", "add"),
    "sin": _approximate(np.sin, "sin"),
    "cos": _approximate(np.cos, "sin"),
    "tan": _approximate(np.tan, "tan"),
    "asin": _approximate(np.arcsin, "asin"),
    "acos": _approximate(np.arccos, "asin", "add"),
    "atan": _approximate(np.arctan, "atan2"),  # the chip's library has only the two-argument form
    "sinh": _approximate(np.sinh, "exp", "exp", "add", "add"),
    "cosh": _approximate(np.cosh, "exp", "exp", "add", "add"),
    "asinh": _approximate(np.arcsinh, "log", "sqrt", "add", "add", "add"),
    "acosh": _approximate(np.arccosh, "log", "sqrt", "add", "add", "add"),
    "atanh": _approximate(np.arctanh, "log", "div", "add", "add", "add"),
    "equal": _comparison(np.equal),
    "not_equal": _comparison(np.not_equal),
    "less": _comparison(np.less),
    "less_equal": _comparison(np.less_equal),
    "isnan": _comparison(np.isnan),
    "isfinite": _comparison(np.isfinite),
    "and": Function(np.bitwise_and, ("add",), "bits"),
    "or": Function(np.bitwise_or, ("add",), "bits"),
    "xor": Function(np.bitwise_xor, ("add",), "bits"),
    "not": Function(np.invert, ("negate",), "bits"),
    "left_shift": Function(np.left_shift, ("add",), "bits"),
    "right_shift": Function(np.right_shift, ("add",), "bits"),
    "where": Function(np.where, ("select",), "any"),
}
