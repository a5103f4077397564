"""Functions that are not exactly rounded. The common ones work on whole vectors of float32, within a few last places.

The others, and all of float64's, call the C library for each lane.
"""

import functools
import math
from collections.abc import Callable, Sequence

from ipusim.dtypes import FLOAT32, FLOAT64, INT64
from ipusim.jit.code import INT32, Value
from ipusim.jit.conversions import converted

_LN2 = math.log(2)
# Its products with an exponent are exact.
_LN2_HIGH = round(_LN2 * 512) / 512
# Adding it rounds a float32 to a whole number, which is then the sum's low bits.
_ROUNDING = 1.5 * 2**23
# Below these, exp(x) rounds to 0 and expm1(x) to -1.
_EXP_IS_ZERO, _EXP_IS_LOST = -104, -20
# Up to here an angle is reduced in float64, with π in two parts whose first has exact multiples.
_MAX_ANGLE = 2.0**20
_PI_HIGH = round(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)

# erf(x) = x P(x²) / Q(x²) on [-4, 4], to float32's precision. The coefficients are from Eigen's erf.
_ERF_P = (
    *(-2.72614225801306e-10, 2.77068142495902e-08, -2.10102402082508e-06, -5.69250639462346e-05),
    *(-7.34990630326855e-04, -2.95459980854025e-03, -1.60960333262415e-02),
)
_ERF_Q = (
    *(-1.45660718464996e-05, -2.13374055278905e-04, -1.68282697438203e-03),
    *(-7.37332916720468e-03, -1.42647390514189e-02),
)
# erfc(x) = t · exp(P(t) - x²) with t = 2 / (2 + x), within 1.2e-7 of itself for x ≥ 0 (Numerical Recipes, erfcc).
_ERFC_P = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def from_library(name: str, *operands: Value) -> Value:
    code, dtype, lanes = operands[0].code, operands[0].dtype, operands[0].lanes
    rooms = [code.local(dtype, lanes) for _ in operands]
    for room, operand in zip(rooms, operands, strict=True):
        room.store(operand)
    with code.loop(0, lanes) as lane:
        result = code.call(name + "f" * (dtype == FLOAT32), dtype, 1, *(room[lane.index] for room in rooms))
        (rooms[0] + lane.index).store(result)
    return rooms[0].load(lanes)


def _for_float32(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """For float64, the library's function of that name takes its place."""

    @functools.wraps(function)
    def either(x: Value) -> Value:
        return function(x) if x.dtype == FLOAT32 else from_library(function.__name__, x)

    return either


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power's is first."""
    return functools.reduce(lambda total, term: total.fma(x, term), coefficients[1:], x.like(coefficients[0]))


def _power_of_two(exponent: Value) -> Value:
    return (exponent + 127 << 23).view(FLOAT32)


def _exp_in_parts(x: Value, most: int) -> tuple[Value, Value]:
    """n and p of exp(x) = 2ⁿ (1 + p), by Taylor's series. Where n would exceed `most`, p grows instead."""
    shifted = x.at_most(most * _LN2).fma(1 / _LN2, _ROUNDING)
    whole = shifted - _ROUNDING
    rest = whole.fma(_LN2_HIGH - _LN2, whole.fma(-_LN2_HIGH, x))
    series = (rest * rest).fma(_polynomial(rest, [1 / math.factorial(n) for n in range(7, 1, -1)]), rest)
    return shifted.view(INT32) - shifted.like(_ROUNDING).view(INT32), series


@_for_float32
def exp(x: Value) -> Value:
    """It scales in two steps, so that the result may be subnormal. Some hosts are slow to underflow to zero."""
    is_zero = x < _EXP_IS_ZERO
    exponent, series = _exp_in_parts(is_zero.select(0, x), 129)
    half = exponent >> 1
    return is_zero.select(0, (series + 1) * _power_of_two(half) * _power_of_two(exponent - half))


@_for_float32
def expm1(x: Value) -> Value:
    """A large result is worked out as its half, since 2¹²⁸ is no float32."""
    exponent, series = _exp_in_parts(x.at_least(_EXP_IS_LOST), 128)
    is_halved = exponent > 100
    scale = _power_of_two(is_halved.select(exponent - 1, exponent))
    return (scale.fma(series, scale - 1) * is_halved.select(x.like(2), 1)).intrinsic("copysign", x)


@_for_float32
def tanh(x: Value) -> Value:
    rise = expm1(abs(x).at_most(-_EXP_IS_LOST) * 2)
    return (rise / (rise + 2)).intrinsic("copysign", x)


@_for_float32
def log(x: Value) -> Value:
    """x = 2ⁿ (1 + f) with 1 + f within √2 of 1, and log(1 + f) = 2 atanh(s) with s = f / (2 + f)."""
    is_subnormal = x < 2.0**-126
    bits = (x * is_subnormal.select(x.like(2**23), 1)).view(INT32)
    exponent = bits - x.like(math.sqrt(0.5)).view(INT32) >> 23
    f = (bits - (exponent << 23)).view(FLOAT32) - 1
    s = f / (f + 2)
    series = s.fma(_polynomial(s * s, [2 / n for n in (9, 7, 5, 3)]).fma(s * s, -f), f)
    whole = converted(is_subnormal.select(exponent - 23, exponent), FLOAT32)
    result = whole.fma(_LN2_HIGH, whole.fma(_LN2 - _LN2_HIGH, series))
    return ((x > 0) & (x < math.inf)).select(result, x.equals(0).select(-math.inf, (x < 0).select(math.nan, x)))


@_for_float32
def log1p(x: Value) -> Value:
    """The second term makes up for the rounding of 1 + x."""
    total = x + 1
    lost = ((total > 0) & (total < math.inf)).select((x - (total - 1)) / total, 0)
    return (log(total) + lost).intrinsic("copysign", x)


def _sine(name: str, x: Value, quarters: int) -> Value:
    """Of x and so many quarter turns, by Taylor's series around the nearest multiple of π."""

    def near() -> Value:
        wide, rounding = converted(x, FLOAT64), 1.5 * 2**52
        shifted = wide.fma(1 / math.pi, quarters / 2) + rounding
        turns = shifted - rounding - quarters / 2
        rest = wide - turns * _PI_HIGH - turns * _PI_LOW
        series = rest * _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6, -1, -1)])
        return converted((series.view(INT64) ^ shifted.view(INT64) << 63).view(FLOAT64), FLOAT32)

    result, is_far = near(), abs(x) > _MAX_ANGLE
    return x.code.branch(~is_far.any(), lambda: result, lambda: is_far.select(from_library(name, x), result))


@_for_float32
def sin(x: Value) -> Value:
    return _sine("sin", x, 0)


@_for_float32
def cos(x: Value) -> Value:
    return _sine("cos", x, 1)


@_for_float32
def erf(x: Value) -> Value:
    x = x.at_least(-4).at_most(4)
    return (_polynomial(x * x, _ERF_P) / _polynomial(x * x, _ERF_Q) * x).at_least(-1).at_most(1)


@_for_float32
def erfc(x: Value) -> Value:
    """1 - erf(x), which keeps its relative precision where erf has rounded to 1."""
    t = 2 / (abs(x) + 2)
    tail = t * exp(x.fma(-x, _polynomial(t, _ERFC_P)))
    return (x < 0).select(2 - tail, tail)
