"""Activation functions. Each is one map, in a form that neither overflows nor cancels."""

from collections.abc import Callable

from ipusim.dtypes import FLOAT64, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.composites.arithmetic import aligned, gelu
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import Node, operator


def _gelu(node: Node, x: Expr) -> Expr:
    return gelu(x, is_approximate=node.choice("approximate", "none", "tanh") == "tanh")


def _swish(node: Node, x: Expr) -> Expr:
    return x * expr.sigmoid(x if node["alpha"] == 1 else node["alpha"] * x)


def _celu(node: Node, x: Expr) -> Expr:
    if (alpha := node["alpha"]) == 0:
        raise Error("alpha must not be 0")
    return expr.where(x > 0, x, alpha * expr.expm1(x / alpha))


def _shrink(node: Node, x: Expr) -> Expr:
    real, bias, limit = x if is_float(x.dtype) else expr.cast(x, FLOAT64), node["bias"], node["lambd"]
    return expr.cast(expr.where(real < -limit, real + bias, expr.where(real > limit, real - bias, 0)), x.dtype)


def _clamped(x: Expr) -> Expr:
    return expr.maximum(expr.minimum(x, 1), 0)


_ACTIVATIONS: dict[str, Callable[[Node, Expr], Expr]] = {
    "LeakyRelu": lambda node, x: expr.where(x < 0, node["alpha"] * x, x),
    "ThresholdedRelu": lambda node, x: expr.where(x > node["alpha"], x, 0),
    "Elu": lambda node, x: expr.where(x < 0, node["alpha"] * expr.expm1(x), x),
    "Selu": lambda node, x: node["gamma"] * expr.where(x > 0, x, node["alpha"] * expr.expm1(x)),
    "Celu": _celu,
    "Gelu": _gelu,
    "Swish": _swish,
    "Mish": lambda node, x: x * expr.tanh(expr.softplus(x)),
    "Softplus": lambda node, x: expr.softplus(x),
    "Softsign": lambda node, x: x / (1 + abs(x)),
    "HardSigmoid": lambda node, x: _clamped(node["alpha"] * x + node["beta"]),
    "HardSwish": lambda node, x: x * _clamped(x * (1 / 6) + 0.5),
    "Shrink": _shrink,
}


@operator(*_ACTIVATIONS)
def _activation(node: Node, x: Tensor) -> Tensor:
    return map(lambda x: _ACTIVATIONS[node.type](node, x), x)


@operator("PRelu")
def _prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    if x.ndim > 2 and slope.shape == x.shape[1:2] and slope.size not in (1, x.shape[-1]):
        node.note("a list of slopes, one for each channel")
        slope = aligned(x, slope, 1)[1]
    return map(lambda x, slope: expr.where(x < 0, slope * x, x), x, slope.broadcast_to(x.shape))


@operator("GeGLU", "SwiGLU")
def _gated(node: Node, gate: Tensor, x: Tensor) -> Tensor:
    if gate.shape != x.shape:
        raise Error(f"the gate and the values must have one shape, not {gate.shape} and {x.shape}")
    activate = _gelu if node.type == "GeGLU" else _swish
    return map(lambda gate, x: activate(node, gate) * x, gate, x)
