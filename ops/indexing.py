"""Reading by indices that are known only at run time."""

import math

import numpy as np

from ipusim.errors import Error
from ipusim.graph.tensor import Tensor, normal_axis
from ipusim.kernels.gather import Lookup, checked_indices
from ipusim.layout.mappings import ceil_div
from ipusim.ops.blocks import launch_blocks
from ipusim.ops.linear import zeros
from ipusim.ops.planning import Limits, plan_lookup
from ipusim.ops.primitive import composite, evaluate, primitive
from ipusim.ops.registry import Node, operator


@primitive
def lookup(table: Tensor, indices: Tensor) -> Tensor:
    """table (outer, row, inner) at indices (outer or 1, index) gives (outer, index, inner)."""
    graph, (outer, rows, inner), count = table.graph, table.shape, indices.shape[1]
    if indices.dtype.kind not in "iu":
        raise Error(f"indices must be integers, not {indices.dtype}")
    if not outer * count * inner:
        return zeros(table, (outer, count, inner))
    if not rows:
        raise Error("cannot index an axis of size 0")
    storage, is_mapped, shared = table.view.storage, graph.mappings.is_mapped(table.view), indices.shape[0] == 1
    sizes, limits = (rows, outer, count, inner), Limits.of(graph)
    part_rows, *block = plan_lookup(sizes, storage, limits, is_mapped=is_mapped, shared_indices=shared)
    shape = (ceil_div(rows, part_rows), outer, count, inner)
    return launch_blocks("lookup", Lookup(rows, part_rows, shared), (table, indices), shape, (1, *block), storage)


@composite
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """NumPy's `take`. An index outside the axis is an error when the program runs."""
    axis = normal_axis(axis, x.ndim)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = x.reshape(math.prod(before), x.shape[axis], math.prod(after))
    return lookup(table, indices.reshape(1, indices.size)).reshape(before + indices.shape + after)


@operator("Gather")
def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = normal_axis(node["axis"], x.ndim)
    if indices.size and indices.view.whole in node.graph.recipes.known:
        # Constant indices in equal steps are a slice, which is a view.
        positions = checked_indices(evaluate(indices), x.shape[axis]).reshape(-1)
        if len(steps := set(np.diff(positions).tolist()) or {1}) == 1 and (step := steps.pop()) > 0:
            rows = x.slice(axis, int(positions[0]), int(positions[-1]) + 1, step)
            return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return gather(x, indices, axis)
