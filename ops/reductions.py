"""Reductions over any set of axes."""

import math
from collections.abc import Callable

from ipusim.dtypes import BOOL, FLOAT64, INT64, Shape, compute_type, is_float
from ipusim.errors import Error
from ipusim.graph.tensor import Axes, Tensor, normal_axes
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.kernels.reduce import COMBINE, identity
from ipusim.ops.elementwise import cast, map
from ipusim.ops.primitive import Gradients, composite, gradient_of, is_wide, primitive
from ipusim.ops.registry import Node, operator
from ipusim.ops.staging import reduce_into


def reduced_axes(x: Tensor, axes: Axes | None) -> Shape:
    return tuple(range(x.ndim)) if axes is None else normal_axes(axes, x.ndim)


@primitive
def reduce(
    x: Tensor, operation: str, axes: Axes | None = None, *, keepdims: bool = False, wide: bool = False
) -> Tensor:
    """The sum, product, max, min, and or or of the elements along `axes` (default: all).

    Each tile first reduces what it holds, and a tree of tiles does the rest. Narrow floats accumulate in float32,
    and a `wide` result stays so.
    """
    if operation not in COMBINE:
        raise Error(f"a reduction is one of {', '.join(COMBINE)}, not {operation!r}")
    if operation not in ("max", "min") and (x.dtype == BOOL) != (operation in ("and", "or")):
        raise Error(f"the {operation} reduction does not take {x.dtype} elements; cast them first")
    # An extreme must equal one of the elements, or neither its gradient nor a softmax's shift would find it.
    wide = wide or (operation in ("max", "min") and is_wide(x))
    axes = reduced_axes(x, axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    if x.size == 0:
        x = x.graph.full(shape, identity(operation, x.dtype), x.dtype)
    if x.size == math.prod(shape):
        return map(lambda x: x, x.reshape(shape), wide=wide)
    result = x.graph.variable(shape, compute_type(x.dtype) if wide else x.dtype, full_precision=wide)
    reduce_into(result, x, operation, axes)
    return result


@gradient_of(reduce)
def _reduce_gradient(
    dy: Tensor, y: Tensor, x: Tensor, operation: str, axes: Axes | None = None, **_: bool
) -> Gradients:
    dy, y = (_kept(each, x, axes) for each in (dy, y))

    def narrowed(function: ExprFunction, *operands: Tensor) -> Tensor:
        return map(lambda *each: expr.cast(function(*each), x.dtype), *operands, wide=is_wide(x))

    def count(test: ExprFunction, *operands: Tensor) -> Tensor:
        flags = map(lambda *each: expr.cast(test(*each), compute_type(x.dtype)), *operands)
        return reduce(flags, "sum", axes, keepdims=True, wide=True)

    def of_extreme() -> Tensor:
        """Elements that tie share the gradient equally."""
        return narrowed(
            lambda x, y, dy, ties: expr.where(x == y, dy / ties, 0), x, y, dy, count(lambda x, y: x == y, x, y)
        )

    def of_product() -> Tensor:
        """The product of the other elements, without dividing by a zero."""
        rest = reduce(map(lambda x: expr.where(x == 0, 1, x), x), "product", axes, keepdims=True, wide=True)
        zeros = count(lambda x: x == 0, x)
        return narrowed(
            lambda x, dy, rest, zeros: (
                dy * expr.where(zeros == 0, rest / x, expr.where((zeros == 1) & (x == 0), rest, 0))
            ),
            *(x, dy, rest, zeros),
        )

    if operation == "sum":
        return [lambda: cast(dy, x.dtype).broadcast_to(x.shape)]
    return [of_product if operation == "product" else of_extreme]


def _kept(reduced: Tensor, x: Tensor, axes: Axes | None) -> Tensor:
    """A reduction's result, with the reduced axes in place."""
    gone = reduced_axes(x, axes)
    return reduced.reshape([1 if axis in gone else size for axis, size in enumerate(x.shape)])


def _real(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else cast(x, FLOAT64)


def _of_sum(finish: ExprFunction, terms: Tensor, like: Tensor, axes: Axes | None, keepdims: bool) -> Tensor:
    """A function of a sum, rounded (or truncated) to a tensor's type only at the end."""
    total = reduce(terms, "sum", axes, keepdims=keepdims, wide=True)
    return map(lambda total: expr.cast(finish(total), like.dtype), total, wide=is_wide(like))


@composite
def reduce_mean(x: Tensor, axes: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    count = math.prod(x.shape[axis] for axis in reduced_axes(x, axes))
    # The mean of integers fits their type even if their sum does not.
    terms = cast(x, INT64) if x.dtype.kind in "iu" and x.dtype.itemsize < INT64.itemsize else x
    return _of_sum(lambda total: total / count, terms, x, axes, keepdims)


@composite
def reduce_log_sum(x: Tensor, axes: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    return _of_sum(expr.log, _real(x), x, axes, keepdims)


@primitive
def log_sum_exp(x: Tensor, axes: Axes | None) -> tuple[Tensor, Tensor, Tensor]:
    """The result with its axes kept and, for the gradient, the shifted exponentials and their sum."""
    # An infinite shift would turn a whole row into NaN.
    top = reduce(x, "max", axes, keepdims=True)
    top = map(lambda top: expr.where(expr.isfinite(top), top, 0), top, wide=is_wide(top))
    powers = map(lambda x, top: expr.exp(x - top), x, top, wide=True)
    total = reduce(powers, "sum", axes, keepdims=True, wide=True)
    return map(lambda total, top: expr.cast(expr.log(total) + top, x.dtype), total, top), powers, total


@gradient_of(log_sum_exp)
def _log_sum_exp_gradient(incoming: tuple[Tensor, ...], results: tuple[Tensor, ...], x: Tensor, _: object) -> Gradients:
    def share(dy: Expr, power: Expr, total: Expr) -> Expr:
        return expr.cast(expr.where(total == 0, 0, dy * power / total), x.dtype)

    return [lambda: map(share, incoming[0], *results[1:])]


@composite
def reduce_log_sum_exp(x: Tensor, axes: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    y = cast(log_sum_exp(_real(x), axes)[0], x.dtype)
    return y if keepdims else y.squeeze(reduced_axes(x, axes))


def _sum_of(term: ExprFunction, finish: ExprFunction, *, real: bool = False) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims: _of_sum(finish, map(term, _real(x) if real else x, wide=True), x, axes, keepdims)


def root(square: Expr) -> Expr:
    """The square root in a norm. Its slope at 0 counts as 0, so that the norm of zeros has a finite gradient."""
    return expr.where(square == 0, 0, expr.sqrt(square))


def _plain(operation: str) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims: reduce(x, operation, axes, keepdims=keepdims)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": _plain("sum"),
    "ReduceProd": _plain("product"),
    "ReduceMax": _plain("max"),
    "ReduceMin": _plain("min"),
    "ReduceMean": reduce_mean,
    "ReduceLogSum": reduce_log_sum,
    "ReduceLogSumExp": reduce_log_sum_exp,
    "ReduceSumSquare": _sum_of(expr.square, lambda total: total),
    "ReduceL1": _sum_of(abs, lambda total: total),
    "ReduceL2": _sum_of(expr.square, root, real=True),
}


@operator(*_REDUCTIONS)
def _reduce(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = node.ints("axes", axes) or ([] if node.get("noop_with_empty_axes") else None)
    return _REDUCTIONS[node.type](x, chosen, keepdims=bool(node["keepdims"]))
