"""The operators that are one map."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ipusim.dtypes import FLOAT64, DType, compute_type, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import Node, operator


def _power(base: Expr, exponent: Expr) -> Expr:
    """The result has the base's type."""
    if is_float(base.dtype) or not is_float(exponent.dtype):
        if (known := exponent.constant) is not None:
            return expr.power(base, known.item())
        # A narrow float could not tell a large odd exponent from an even one.
        dtype = base.dtype if exponent.dtype == base.dtype else compute_type(base.dtype)
        return expr.cast(base ** expr.cast(exponent, dtype), base.dtype)
    return expr.cast(expr.cast(base, FLOAT64) ** exponent, base.dtype)


def _chain(function: Callable[[Expr, Expr], Expr]) -> ExprFunction:
    return lambda *operands: functools.reduce(function, operands)


_PLAIN: dict[str, ExprFunction] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "Abs": abs,
    "Neg": lambda x: -x,
    "Sign": expr.sign,
    "Floor": expr.floor,
    "Ceil": expr.ceil,
    "Round": expr.rint,
    "Reciprocal": expr.reciprocal,
    "Sqrt": expr.sqrt,
    "Exp": expr.exp,
    "Expm1": expr.expm1,
    "Log": expr.log,
    "Log1p": expr.log1p,
    "Erf": lambda x: expr.erf(x) if is_float(x.dtype) else expr.cast(expr.erf(expr.cast(x, FLOAT64)), x.dtype),
    "Sin": expr.sin,
    "Cos": expr.cos,
    "Tan": expr.tan,
    "Asin": expr.asin,
    "Acos": expr.acos,
    "Atan": expr.atan,
    "Sinh": expr.sinh,
    "Cosh": expr.cosh,
    "Tanh": expr.tanh,
    "Asinh": expr.asinh,
    "Acosh": expr.acosh,
    "Atanh": expr.atanh,
    "Sigmoid": expr.sigmoid,
    "Relu": lambda x: expr.maximum(x, 0),
    "IsNaN": expr.isnan,
    "Pow": _power,
    "Sum": _chain(lambda a, b: a + b),
    "Max": _chain(expr.maximum),
    "Min": _chain(expr.minimum),
    "Mean": lambda *operands: sum(operands[1:], operands[0]) / len(operands),
    "Equal": lambda a, b: a == b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Where": expr.where,
    **dict.fromkeys(("And", "BitwiseAnd"), lambda a, b: a & b),
    **dict.fromkeys(("Or", "BitwiseOr"), lambda a, b: a | b),
    **dict.fromkeys(("Xor", "BitwiseXor"), lambda a, b: a ^ b),
    **dict.fromkeys(("Not", "BitwiseNot"), lambda x: ~x),
}


@operator(*_PLAIN)
def _plain(node: Node, *inputs: Tensor) -> Tensor:
    return map(_PLAIN[node.type], *inputs)


@operator("Mod")
def _mod(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return map(expr.fmod if node["fmod"] else lambda a, b: a % b, a, b)


@operator("BitShift")
def _bit_shift(node: Node, x: Tensor, bits: Tensor) -> Tensor:
    is_left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return map(lambda x, bits: x << bits if is_left else x >> bits, x, bits)


@operator("IsInf")
def _is_inf(node: Node, x: Tensor) -> Tensor:
    above, below = node["detect_positive"], node["detect_negative"]
    if above and below:
        return map(lambda x: abs(x) == math.inf, x)
    return map(lambda x: x == (math.inf if above else -math.inf if below else math.nan), x)


def single(x: Tensor, name: str) -> Tensor:
    """An input that must be one number, as a scalar."""
    if x.size != 1:
        raise Error(f"{name} must be a single number, but has the shape {x.shape}")
    return x.reshape(())


def _bound(node: Node, name: str, dtype: DType) -> float:
    """The attribute is a float, also for integers."""
    bound: float = node[name]
    if is_float(dtype):
        return bound
    bound = min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max)
    if bound % 1 != 0:
        raise Error(f"{name} is {bound}, which is no {dtype}")
    return int(bound)


@operator("Clip")
def _clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if node.opset < 11:
        least, most = (_bound(node, name, x.dtype) for name in ("min", "max"))
        return map(lambda x: expr.minimum(expr.maximum(x, least), most), x)
    if low and high:
        return map(lambda x, a, b: expr.minimum(expr.maximum(x, a), b), x, single(low, "min"), single(high, "max"))
    if low:
        return map(expr.maximum, x, single(low, "min"))
    return map(expr.minimum, x, single(high, "max")) if high else x
