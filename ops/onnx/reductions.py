"""Reductions over any set of axes."""

from collections.abc import Callable

from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.composites.reductions import as_real, of_sum, reduce_log_sum, reduce_log_sum_exp, reduce_mean, root
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.registry import Node, operator


def _sum_of(term: ExprFunction, finish: ExprFunction, *, real: bool = False) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims: of_sum(finish, map(term, as_real(x) if real else x, wide=True), x, axes, keepdims)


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
