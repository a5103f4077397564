"""Expressions over elements, as written inside a map: `lambda x, top: expr.exp(x - top)`.

Arithmetic, comparison and bitwise operators work on them, and with Python numbers. Narrow floats are computed in
float32; only `cast` and the final store round them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import BOOL, FLOAT32, Array, DType, compute_type, element_type, is_float
from ipusim.errors import Error
from ipusim.kernels.functions import FUNCTIONS


def _operator(name: str, *, swap: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    return lambda self, other: apply(name, other, self) if swap else apply(name, self, other)


@dataclass(frozen=True, eq=False)
class Expr:
    """`function` is a name in FUNCTIONS, or "input" (`payload` is its number), "literal" (its bytes) or "cast"."""

    function: str
    dtype: DType
    arguments: tuple[Expr, ...] = ()
    payload: int | bytes = 0

    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to the operators below
    __hash__ = object.__hash__

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swap=True)
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)

    def __eq__(self, other: Any) -> Expr:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Any) -> Expr:  # type: ignore[override]
        return apply("not_equal", self, other)

    def __neg__(self) -> Expr:
        return apply("negative", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __pow__(self, exponent: Expr | float) -> Expr:
        return power(self, exponent)

    def __rpow__(self, base: float) -> Expr:
        return power(base, self)

    def __bool__(self) -> NoReturn:
        raise Error("an expression stands for many elements and is neither true nor false; use expr.where, & and |")

    @property
    def constant(self) -> Array | None:
        """A literal's value."""
        return np.frombuffer(self.payload, compute_type(self.dtype)) if isinstance(self.payload, bytes) else None


def literal(value: object, dtype: DTypeLike) -> Expr:
    """A constant. For a narrow float type it keeps float32's precision and range."""
    dtype = element_type(dtype)
    try:
        with np.errstate(over="ignore"):
            return Expr("literal", dtype, payload=np.array(value, compute_type(dtype)).reshape(()).tobytes())
    except (OverflowError, TypeError, ValueError):
        raise Error(f"{value!r} is not a number of type {dtype}; a tensor must be an operand of the map") from None


def cast(x: Expr | float, dtype: DTypeLike) -> Expr:
    """Converts as C does: floats truncate to integers, and anything but zero is true."""
    dtype = element_type(dtype)
    if not isinstance(x, Expr):
        return literal(x, dtype)
    return x if x.dtype == dtype else Expr("cast", dtype, (x,))


def _common_type(operands: tuple[Expr | float, ...]) -> DType:
    """Python numbers take the type of the expressions beside them, and integers that of the floats."""
    types = {x.dtype for x in operands if isinstance(x, Expr)}
    numbers = [x for x in operands if not isinstance(x, Expr)]
    floats = {dtype for dtype in types if is_float(dtype)}
    if floats:
        return floats.pop() if len(floats) == 1 else np.result_type(*map(compute_type, floats))
    if any(isinstance(x, float | np.floating) for x in numbers):
        return FLOAT32
    return np.result_type(*types, *(x for x in numbers if isinstance(x, int | np.integer)), BOOL)


def apply(function: str, *operands: Expr | float) -> Expr:
    """Applies a function of FUNCTIONS to operands, converted to one type."""
    dtype, rule = _common_type(operands), FUNCTIONS[function]
    allowed = {"any": True, "numbers": dtype != BOOL, "floats": is_float(dtype), "bits": not is_float(dtype)}
    if not allowed[rule.takes]:
        raise Error(f"{function} does not take {dtype} elements; cast them first")
    return Expr(function, BOOL if rule.gives_bool else dtype, tuple(cast(x, dtype) for x in operands))


def where(condition: Expr, if_true: Expr | float, if_false: Expr | float) -> Expr:
    dtype = _common_type((if_true, if_false))
    return Expr("where", dtype, (cast(condition, BOOL), cast(if_true, dtype), cast(if_false, dtype)))


def power(base: Expr | float, exponent: Expr | float) -> Expr:
    """Constant small exponents become multiplications, as a compiler would make them."""
    dtype = _common_type((base, exponent))
    known = exponent.constant if isinstance(exponent, Expr) else exponent
    base = cast(base, dtype)
    if known == 1:
        return base
    if known == 2:
        return square(base)
    if known == 3:
        return square(base) * base
    return apply("power" if is_float(dtype) else "integer_power", base, exponent)


def _function(name: str) -> Callable[..., Expr]:
    return lambda *operands: apply(name, *operands)


maximum, minimum, fmod = _function("maximum"), _function("minimum"), _function("fmod")
square, sqrt, reciprocal, sign = _function("square"), _function("sqrt"), _function("reciprocal"), _function("sign")
floor, ceil, rint = _function("floor"), _function("ceil"), _function("round")
exp, expm1, log, log1p = _function("exp"), _function("expm1"), _function("log"), _function("log1p")
tanh, sigmoid, softplus = _function("tanh"), _function("sigmoid"), _function("softplus")
erf, erfc, normal_cdf = _function("erf"), _function("erfc"), _function("normal_cdf")
sin, cos, tan = _function("sin"), _function("cos"), _function("tan")
asin, acos, atan = _function("asin"), _function("acos"), _function("atan")
sinh, cosh = _function("sinh"), _function("cosh")
asinh, acosh, atanh = _function("asinh"), _function("acosh"), _function("atanh")
isnan, isfinite = _function("isnan"), _function("isfinite")
