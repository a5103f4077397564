"""Reductions that take more than one step."""

import math

from ipusim.dtypes import FLOAT64, INT64, is_float
from ipusim.ir.tensor import Axes, Tensor, is_wide
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.primitives.composite import with_gradient
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.reduce import reduce, reduced_axes


def as_real(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else cast(x, FLOAT64)


def of_sum(finish: ExprFunction, terms: Tensor, like: Tensor, axes: Axes | None, keepdims: bool) -> Tensor:
    """A function of a sum, rounded (or truncated) to a tensor's type only at the end."""
    total = reduce(terms, "sum", axes, keepdims=keepdims, wide=True)
    return map(lambda total: expr.cast(finish(total), like.dtype), total, wide=is_wide(like))


@operation
def reduce_mean(x: Tensor, axes: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    count = math.prod(x.shape[axis] for axis in reduced_axes(x, axes))
    # The mean of integers fits their type even if their sum does not.
    terms = cast(x, INT64) if x.dtype.kind in "iu" and x.dtype.itemsize < INT64.itemsize else x
    return of_sum(lambda total: total / count, terms, x, axes, keepdims)


@operation
def reduce_log_sum(x: Tensor, axes: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    return of_sum(expr.log, as_real(x), x, axes, keepdims)


def _log_sum_exp_gradient(incoming: tuple[Tensor, ...], results: tuple[Tensor, ...], x: Tensor, _: object) -> Gradients:
    def share(dy: Expr, power: Expr, total: Expr) -> Expr:
        return expr.cast(expr.where(total == 0, 0, dy * power / total), x.dtype)

    return [lambda: map(share, incoming[0], *results[1:])]


@with_gradient(_log_sum_exp_gradient)
def log_sum_exp(x: Tensor, axes: Axes | None) -> tuple[Tensor, Tensor, Tensor]:
    """The result with its axes kept and, for the gradient, the shifted exponentials and their sum."""
    # An infinite shift would turn a whole row into NaN.
    top = reduce(x, "max", axes, keepdims=True)
    top = map(lambda top: expr.where(expr.isfinite(top), top, 0), top, wide=is_wide(top))
    powers = map(lambda x, top: expr.exp(x - top), x, top, wide=True)
    total = reduce(powers, "sum", axes, keepdims=True, wide=True)
    return map(lambda total, top: expr.cast(expr.log(total) + top, x.dtype), total, top), powers, total


@operation
def reduce_log_sum_exp(x: Tensor, axes: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    y = cast(log_sum_exp(as_real(x), axes)[0], x.dtype)
    return y if keepdims else y.squeeze(reduced_axes(x, axes))


def root(square: Expr) -> Expr:
    """The square root in a norm. Its slope at 0 counts as 0, so that the norm of zeros has a finite gradient."""
    return expr.where(square == 0, 0, expr.sqrt(square))
