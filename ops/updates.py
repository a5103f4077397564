"""The operators that update part of a tensor by run-time indices."""

import math

from ipusim.dtypes import INT64
from ipusim.errors import Error
from ipusim.graph.tensor import Tensor, concatenate, normal_axis
from ipusim.ops.constants import iota
from ipusim.ops.elementwise import map
from ipusim.ops.indexing import as_rows, checked, element_axis, flat_indices, from_rows
from ipusim.ops.primitive import composite
from ipusim.ops.registry import Node, operator
from ipusim.ops.scatter import scatter_mean, scatter_rows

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
        return scatter_mean(table, indices, updates)
    return scatter_rows(table, indices, updates, _OPERATIONS[reduction])


@composite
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
