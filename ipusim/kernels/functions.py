"""The functions that a map can apply to elements: the arithmetic of each, and what the chip does for it."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ipusim.dtypes import BOOL
from ipusim.jit import transcendental
from ipusim.jit.code import Value, bits_type
from ipusim.jit.transcendental import erfc, exp, log1p


@dataclass(frozen=True)
class Function:
    """`write` gives the code for vectors of one type. `priced_as` lists entries of the target's table of functions."""

    write: Callable[..., Value]
    priced_as: tuple[str, ...]
    takes: Literal["any", "numbers", "floats", "bits"] = "numbers"
    gives_bool: bool = False


def _approximate(function: Callable[..., Value] | str, *priced_as: str) -> Function:
    """A name is that of a function of the C library."""
    write = partial(transcendental.from_library, function) if isinstance(function, str) else function
    return Function(write, priced_as, "floats")


def _intrinsic(name: str, priced_as: str) -> Function:
    return Function(lambda x: x.intrinsic(name), (priced_as,), "floats")


def _would_trap(divisor: Value) -> Value:
    """The host stops at an integer's division by 0, and at the lowest one's by -1."""
    return divisor.equals(0) | (divisor.equals(-1) & (divisor < 0))


def _divide(dividend: Value, divisor: Value) -> Value:
    """Integers round towards zero, as in C. Their division by 0 gives 0."""
    if dividend.is_float:
        return dividend / divisor
    traps = _would_trap(divisor)
    return traps.select(dividend * divisor, dividend / traps.select(1, divisor))


def _fmod(dividend: Value, divisor: Value) -> Value:
    if dividend.is_float:
        return transcendental.from_library("fmod", dividend, divisor)
    return dividend.remainder(_would_trap(divisor).select(1, divisor))


def _mod(dividend: Value, divisor: Value) -> Value:
    """It has the sign of the divisor."""
    rest = _fmod(dividend, divisor)
    rest = (rest.differs(0) & ((rest < 0) ^ (divisor < 0))).select(rest + divisor, rest)
    return rest.intrinsic("copysign", divisor) if rest.is_float else rest


def _integer_power(base: Value, exponent: Value) -> Value:
    """A negative exponent gives the truncated fraction."""
    code, start = base.code, (base.like(1), base, abs(exponent).view(bits_type(base.dtype)))
    with code.repeat(lambda trip: trip.carried[2].differs(0).any(), code.index(0), 1, *start) as trip:
        power, square, bits = trip.carried
        trip.carried = [(bits & 1).equals(1).select(power * square, power), square * square, bits >> 1]
    return ((exponent < 0) & abs(base).differs(1)).select(0, trip.carried[0])


def _isnan(x: Value) -> Value:
    return x.differs(x)


def _isfinite(x: Value) -> Value:
    return abs(x) < math.inf if x.is_float else x.equals(x)


def _extreme(beats: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A NaN on either side is the result."""
    return _isnan(a).select(a, beats(a, b).select(a, b))


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, abs(x)))


def _shift(move: Callable[[Value, Value], Value], x: Value, count: Value) -> Value:
    """A count past the width, or below zero, shifts everything out."""
    last = 8 * x.dtype.itemsize - 1
    is_past = count.view(bits_type(count.dtype)) > last
    shifted = move(x, is_past.select(last, count))
    return is_past.select(move(shifted, x.like(1)), shifted)


def _on_bits(move: Callable[[Value, Value], Value]) -> Function:
    """Bools are shifted as bytes."""

    def write(x: Value, count: Value) -> Value:
        if x.dtype == BOOL:
            return _shift(move, x.resized(bits_type(BOOL)), count.resized(bits_type(BOOL))).differs(0)
        return _shift(move, x, count)

    return Function(write, ("add",), "bits")


def _sigmoid(x: Value) -> Value:
    decay = exp(-abs(x))
    return (x < 0).select(decay, 1) / (decay + 1)


def _normal_cdf(x: Value) -> Value:
    """Through erfc, since 1 + erf(x / √2) cancels in the lower tail."""
    return erfc(x * -math.sqrt(0.5)) * 0.5


def _softplus(x: Value) -> Value:
    return x.at_least(0) + log1p(exp(-abs(x)))


def _comparison(function: Callable[..., Value]) -> Function:
    """This is the price of a mask in a register. A formula that stores bools pays for "compare" instead."""
    return Function(function, ("mask",), "any", gives_bool=True)


FUNCTIONS = {
    "add": Function(operator.add, ("add",)),
    "subtract": Function(operator.sub, ("add",)),
    "multiply": Function(operator.mul, ("add",)),
    "divide": Function(_divide, ("div",)),
    "mod": Function(_mod, ("remainder",)),
    "fmod": Function(_fmod, ("remainder",)),
    "negative": Function(operator.neg, ("negate",)),
    "square": Function(lambda x: x * x, ("negate",)),
    "abs": Function(operator.abs, ("abs",)),
    "sign": Function(_sign, ("compare",)),
    "maximum": Function(partial(_extreme, operator.gt), ("max",), "any"),
    "minimum": Function(partial(_extreme, operator.lt), ("max",), "any"),
    "integer_power": Function(_integer_power, ("pow",)),
    "reciprocal": Function(lambda x: 1 / x, ("reciprocal",), "floats"),
    "sqrt": _intrinsic("sqrt", "sqrt"),
    "floor": _intrinsic("floor", "round"),
    "ceil": _intrinsic("ceil", "round"),
    "round": _intrinsic("rint", "round"),
    "power": _approximate("pow", "pow"),
    "exp": _approximate(exp, "exp"),
    "expm1": _approximate(transcendental.expm1, "expm1"),
    "log": _approximate(transcendental.log, "log"),
    "log1p": _approximate(log1p, "log1p"),
    "tanh": _approximate(transcendental.tanh, "tanh"),
    "sigmoid": _approximate(_sigmoid, "sigmoid"),
    "erf": _approximate(transcendental.erf, "erf"),
    "erfc": _approximate(erfc, "erf"),
    "normal_cdf": _approximate(_normal_cdf, "normal_cdf"),
    "softplus": _approximate(_softplus, "exp", "log1p", "max", "add"),
    "sin": _approximate(transcendental.sin, "sin"),
    "cos": _approximate(transcendental.cos, "sin"),
    "tan": _approximate("tan", "tan"),
    "asin": _approximate("asin", "asin"),
    "acos": _approximate("acos", "asin", "add"),
    "atan": _approximate("atan", "atan2"),  # the chip's library has only the two-argument form
    "sinh": _approximate("sinh", "exp", "exp", "add", "add"),
    "cosh": _approximate("cosh", "exp", "exp", "add", "add"),
    "asinh": _approximate("asinh", "log", "sqrt", "add", "add", "add"),
    "acosh": _approximate("acosh", "log", "sqrt", "add", "add", "add"),
    "atanh": _approximate("atanh", "log", "div", "add", "add", "add"),
    "equal": _comparison(Value.equals),
    "not_equal": _comparison(Value.differs),
    "less": _comparison(operator.lt),
    "less_equal": _comparison(operator.le),
    "isnan": _comparison(_isnan),
    "isfinite": _comparison(_isfinite),
    "and": Function(operator.and_, ("add",), "bits"),
    "or": Function(operator.or_, ("add",), "bits"),
    "xor": Function(operator.xor, ("add",), "bits"),
    "not": Function(operator.invert, ("negate",), "bits"),
    "left_shift": _on_bits(operator.lshift),
    "right_shift": _on_bits(operator.rshift),
    "where": Function(Value.select, ("select",), "any"),
}
