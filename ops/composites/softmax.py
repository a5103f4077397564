"""Softmax and its logarithm."""

from ipusim.ir.tensor import Axes, Tensor, is_wide
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.composite import with_gradient
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.reduce import reduce


def _softmax_gradient(dy: Tensor, y: Tensor, x: Tensor, axes: Axes = -1) -> Gradients:
    def change(dy: Expr, y: Expr, mean: Expr) -> Expr:
        # A row that is all masked is NaN. PyTorch's attention replaces it with zeros, and then it passes nothing back.
        return expr.cast(expr.where(expr.isnan(y) & (dy == 0), 0, y * (dy - mean)), x.dtype)

    def gradient() -> Tensor:
        return map(change, dy, y, reduce(map(lambda dy, y: dy * y, dy, y), "sum", axes, keepdims=True, wide=True))

    return [gradient]


@with_gradient(_softmax_gradient)
def softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    powers = map(lambda x, top: expr.exp(x - top), x, reduce(x, "max", axes, keepdims=True))
    total = reduce(powers, "sum", axes, keepdims=True, wide=True)
    return map(lambda power, share: expr.cast(power * share, x.dtype), powers, map(expr.reciprocal, total, wide=True))


def _log_softmax_gradient(
    incoming: tuple[Tensor, ...], results: tuple[Tensor, ...], x: Tensor, axes: Axes
) -> Gradients:
    def change(dy: Expr, total: Expr, x: Expr, top: Expr, excess: Expr) -> Expr:
        return expr.cast(dy - total * expr.exp(x - top - excess), x.dtype)

    dy = incoming[0]
    return [map(change, dy, reduce(dy, "sum", axes, keepdims=True, wide=True), x, *results[1:], wide=is_wide(x))]


@with_gradient(_log_softmax_gradient)
def _log_softmax(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The result and, for the gradient, the two wide terms that are subtracted from `x`."""
    top = reduce(x, "max", axes, keepdims=True, wide=True)
    # The greatest element's exponential is 1. Summed with it, the small ones would be lost, and a loss near 0 too.
    others = map(lambda x, top: expr.where(x == top, 0, expr.exp(x - top)), x, top, wide=True)
    ties = map(lambda x, top: expr.cast(x == top, top.dtype), x, top, wide=True)
    others, ties = (reduce(each, "sum", axes, keepdims=True, wide=True) for each in (others, ties))
    excess = map(lambda others, ties: expr.log1p(others + (ties - 1)), others, ties, wide=True)
    return map(lambda x, top, excess: expr.cast(x - top - excess, x.dtype), x, top, excess), top, excess


@operation
def log_softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    return _log_softmax(x, axes)[0]
