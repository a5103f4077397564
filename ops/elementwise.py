"""Maps: a fused expression applied to each element, and the operators that are one map."""

import functools
import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from ipusim.dtypes import FLOAT32, FLOAT64, compute_type, element_type, is_float
from ipusim.errors import Error
from ipusim.graph.programs import Execute
from ipusim.graph.tensor import Tensor, broadcast_shape
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction, Formula
from ipusim.ops.derivatives import change_of
from ipusim.ops.primitive import Gradients, composite, gradient_of, is_wide, primitive
from ipusim.ops.registry import Node, operator


@composite
def map(function: ExprFunction, *inputs: Tensor, out: Tensor | None = None, wide: bool = False) -> Tensor:
    """Applies an expression to the inputs' elements, broadcast as in NumPy, in one compute set.

    The result goes to a new variable, or to `out`, which may be an input. A `wide` result is not rounded to half
    precision.
    """
    if out is None:
        inputs[0].graph.check(*inputs)
        shape = broadcast_shape(*(x.shape for x in inputs))
        return new_map(function, *(x.broadcast_to(shape) for x in inputs), wide=wide)
    _execute(function, inputs, out)
    return out


@primitive
def new_map(function: ExprFunction, *inputs: Tensor, wide: bool = False) -> Tensor:
    """The inputs have one shape."""
    graph = inputs[0].graph
    dtype = Formula.trace(function, *(tensor.dtype for tensor in inputs)).dtype
    dtype = compute_type(dtype) if wide else dtype
    out = graph.variable(inputs[0].shape, dtype, full_precision=wide)
    _execute(lambda *operands: expr.cast(function(*operands), dtype), inputs, out)
    return out


@gradient_of(new_map)
def _map_gradient(dy: Tensor, y: Tensor, function: ExprFunction, *inputs: Tensor, wide: bool = False) -> Gradients:
    graph = y.graph
    scalars = [graph.scalar(x) for x in inputs]

    def with_literals(*operands: Expr) -> Expr:
        pairs = zip(operands, scalars, strict=True)
        return function(*(x if scalar is None else expr.literal(scalar, x.dtype) for x, scalar in pairs))

    types = [x.dtype for x in inputs]
    formula = Formula.trace(with_literals, *types)

    def gradient(position: int) -> Tensor | None:
        x = inputs[position]
        *operands, change = (Expr("input", dtype, payload=n) for n, dtype in enumerate([*types, dy.dtype]))
        if (found := change_of(formula, operands, position, change)) is None:
            return None
        result = Formula.of(expr.cast(found, x.dtype))
        return dy if result.is_copy else map(result, *inputs, dy, wide=is_wide(x))

    return [functools.partial(gradient, position) for position in range(len(inputs))]


def _execute(function: ExprFunction, inputs: tuple[Tensor, ...], out: Tensor) -> None:
    compute_set = out.graph.compute_set("map")
    compute_set.map(function, *inputs, out=out)
    out.graph.add(Execute(compute_set))


@composite
def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    return x if x.dtype == element_type(dtype) else map(lambda x: expr.cast(x, dtype), x)


def _aligned(x: Tensor, y: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """Views that put the lower-rank operand's first dimension at `axis`."""
    if axis is None or axis < 0:
        return x, y
    spare = abs(x.ndim - y.ndim)
    if axis > spare:
        raise Error(f"axis {axis} is out of range for shapes {x.shape} and {y.shape}: it must be in [0, {spare}]")
    ones = (1,) * (spare - axis)
    return (x.reshape(x.shape + ones), y) if x.ndim < y.ndim else (x, y.reshape(y.shape + ones))


@composite
def add(x: Tensor, y: Tensor, axis: int | None = None, *, out: Tensor | None = None) -> Tensor:
    """`axis` is where the lower-rank operand's first dimension sits; absent or negative means NumPy's alignment."""
    return map(lambda x, y: x + y, *_aligned(x, y, axis), out=out)


@composite
def scale(x: Tensor, factor: float, *, out: Tensor | None = None) -> Tensor:
    """Multiplies by a number, which is not rounded to the tensor's type first."""
    return map(lambda x: expr.cast((x if is_float(x.dtype) else expr.cast(x, FLOAT64)) * factor, x.dtype), x, out=out)


@composite
def atan(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return map(expr.atan, x, out=out)


@operator("Scale", domain="ai.graphcore", since=1)
def _scale(node: Node, x: Tensor) -> Tensor:
    if not isinstance(node["scale"], float | int):
        raise Error(f"the attribute scale must be a number, not {node['scale']!r}")
    return scale(x, node["scale"])


_ARITHMETIC: dict[str, ExprFunction] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
}


@operator(*_ARITHMETIC, since=1)
def _arithmetic(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if node.opset < 7:
        if a.shape != b.shape and not node["broadcast"]:
            raise Error(f"shapes {a.shape} and {b.shape} differ, and before opset 7 that needs broadcast=1")
        b = _aligned(a, b, node.get("axis"))[1].broadcast_to(a.shape)
    # A mean of squares must still be wide once its epsilon is added.
    wide = node.type == "Add" and is_wide(a) and node.graph.scalar(b) is not None
    return map(_ARITHMETIC[node.type], a, b, wide=wide)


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
    # Exporters spell a norm out as Pow, ReduceMean, Add and Sqrt, and in half precision 256 squared is infinite.
    is_square = node.type == "Pow" and bool(node.graph.scalar(inputs[1]) == 2)
    return map(_PLAIN[node.type], *inputs, wide=is_square and inputs[0].dtype == FLOAT32)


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


@operator("Clip")
def _clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if node.opset < 11:
        return map(lambda x: expr.minimum(expr.maximum(x, node["min"]), node["max"]), x)
    if low and high:
        return map(lambda x, a, b: expr.minimum(expr.maximum(x, a), b), x, single(low, "min"), single(high, "max"))
    if low:
        return map(expr.maximum, x, single(low, "min"))
    return map(expr.minimum, x, single(high, "max")) if high else x
