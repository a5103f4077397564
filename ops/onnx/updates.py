"""The operators that update part of a tensor by run-time indices."""

import math

import numpy as np

from ipusim.dtypes import INT64, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.emitting.lines import as_rows, from_rows
from ipusim.ops.onnx.indexing import element_axis, flat_indices
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import lookup, scatter_rows
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.operation import operation
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator

_OPERATIONS = {"none": "replace", "add": "sum", "mul": "product", "max": "max", "min": "min"}
_REDUCTIONS = (*_OPERATIONS, "mean")


def _updated(table: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction not in _REDUCTIONS:
        raise Error(f"reduction is {reduction!r}, but must be one of {', '.join(_REDUCTIONS)}")
    if indices.dtype.kind not in "iu" or updates.dtype != table.dtype:
        raise Error(
            f"{table.dtype} data needs such updates and integer indices, not {updates.dtype} and {indices.dtype}"
        )
    if reduction == "mean":
        return _scatter_mean(table, indices, updates)
    return scatter_rows(table, indices, updates, _OPERATIONS[reduction])


@operation
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    """`x` with each update at its own position, but for its index along `axis`: `gather_elements` in reverse.

    Updates of one element are combined with it by `reduction`: add, mul, max, min or mean. With none, the last wins.
    """
    axis = element_axis(x, indices, axis)
    if updates.shape != indices.shape:
        raise Error(f"updates of shape {updates.shape} must have the shape of the indices, {indices.shape}")
    for other, size in enumerate(indices.shape):
        if other != axis and size < x.shape[other]:
            updated = scatter_elements(x.slice(other, stop=size), indices, updates, axis, reduction)
            return concatenate([updated, x.slice(other, size)], other)
    rows = _updated(as_rows(x, axis)[..., None], as_rows(indices, axis), as_rows(updates, axis)[..., None], reduction)
    return from_rows(rows[..., 0], x.shape, axis)


@operator("Scatter", "ScatterElements")
def _scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_elements(x, indices, updates, node["axis"], node.get("reduction", "none"))


@operator("ScatterND")
def _scatter_nd(node: Node, x: Tensor, tuples: Tensor, updates: Tensor) -> Tensor:
    if not tuples.ndim:
        raise Error("the indices must have at least one axis")
    indices, rest = flat_indices(tuples, x.shape), x.shape[tuples.shape[-1] :]
    if updates.shape != indices.shape + rest:
        raise Error(f"updates of shape {updates.shape} must have the shape {indices.shape + rest}")
    table = x.reshape(1, math.prod(x.shape[: tuples.shape[-1]]), math.prod(rest))
    updates = updates.reshape(1, indices.size, math.prod(rest))
    return _updated(table, indices.reshape(1, indices.size), updates, node.get("reduction", "none")).reshape(x.shape)


@operator("TensorScatter")
def _tensor_scatter(node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis, mode = normal_axis(node["axis"], cache.ndim), node.choice("mode", "linear", "circular")
    before, size, after = cache.shape[:axis], cache.shape[axis], cache.shape[axis + 1 :]
    if not axis:
        raise Error("axis cannot be 0, which is the batch")
    if update.ndim != cache.ndim or update.shape != (*before, count := min(update.shape[axis], size), *after):
        raise Error(f"an update of shape {update.shape} does not fit a cache of {cache.shape} along axis {axis}")
    if starts is None or not count:
        return concatenate([update, cache.slice(axis, count)], axis)
    if starts.shape != before[:1]:
        raise Error(f"write_indices of shape {starts.shape} must have the shape {before[:1]}")
    steps = iota(node.graph, (count,), 0, INT64)
    if mode == "linear":
        indices = map(
            lambda start, step: start + step, checked(starts, "a write index", 0, size - count)[:, None], steps
        )
    else:
        indices = map(lambda start, step: (start % size + step) % size, starts[:, None], steps)
    outer, inner = math.prod(before), math.prod(after)
    indices = indices[:, None].broadcast_to((before[0], math.prod(before[1:]), count)).reshape(outer, count)
    table = cache.reshape(outer, size, inner)
    return scatter_rows(table, indices, update.reshape(outer, count, inner), "replace").reshape(cache.shape)


def _scatter_mean(table: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The mean of each element and its updates. Terms are divided before they are added, so no sum overflows."""
    graph, dtype = table.graph, table.dtype
    if dtype == np.bool_:
        raise Error("the mean reduction does not take bool elements")
    ones = (graph.full((indices.shape[0], size, 1), 1, INT64) for size in (table.shape[1], indices.shape[1]))
    counts = scatter_rows(next(ones), indices, next(ones), "sum")
    pairs = (table, counts), (updates, lookup(counts, indices))

    def total(term: ExprFunction) -> Tensor:
        first, rest = (map(term, *pair, wide=True) for pair in pairs)
        return scatter_rows(first, indices, rest, "sum", wide=True)

    if is_float(dtype):
        return cast(total(lambda x, count: x / count), dtype)
    long = dtype if dtype == np.uint64 else INT64

    def floored(quotients: Expr, remainders: Expr, count: Expr) -> Expr:
        count = expr.cast(count, long)
        return expr.cast(quotients + (remainders - remainders % count) / count, dtype)

    quotients = total(lambda x, count: expr.cast(x, long) / expr.cast(count, long))
    return map(
        floored, quotients, total(lambda x, count: expr.fmod(expr.cast(x, long), expr.cast(count, long))), counts
    )
