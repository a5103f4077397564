"""Reading by indices that are known only at run time."""

import math

import numpy as np

from ipusim.dtypes import INT64, Shape
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.gather import checked_indices
from ipusim.ops.emitting.lines import as_rows, from_rows
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import gather, lookup
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.operation import operation
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator


@operation
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """NumPy's `take_along_axis`. Along the other axes the indices may be shorter than `x`."""
    axis = element_axis(x, indices, axis)
    x = x[tuple(slice(None if position == axis else size) for position, size in enumerate(indices.shape))]
    found = lookup(as_rows(x, axis)[..., None], as_rows(indices, axis))
    return from_rows(found[..., 0], indices.shape, axis)


def element_axis(x: Tensor, indices: Tensor, axis: int) -> int:
    """Checks that each index stands beside a line of `x` along the axis."""
    axis = normal_axis(axis, x.ndim)
    if x.ndim != indices.ndim or any(indices.shape[other] > x.shape[other] for other in set(range(x.ndim)) - {axis}):
        raise Error(f"indices of shape {indices.shape} must have the rank of {x.shape}, and fit it beside axis {axis}")
    return axis


def flat_indices(tuples: Tensor, shape: Shape, first_axis: int = 0) -> Tensor:
    """Turns the tuples along the last axis, which index axes of `shape` from `first_axis`, into single indices."""
    sizes = shape[first_axis : first_axis + tuples.shape[-1]]
    if len(sizes) < tuples.shape[-1]:
        raise Error(f"tuples of {tuples.shape[-1]} indices are too long for shape {shape} from axis {first_axis}")
    if len(sizes) < 2:
        return tuples[..., 0] if sizes else tuples.graph.full(tuples.shape[:-1], 0, INT64)

    def flat(*indices: Expr) -> Expr:
        terms = (expr.where(i < 0, i + sizes[n], i) * math.prod(sizes[n + 1 :]) for n, i in enumerate(indices))
        return sum(terms, next(terms))

    names = (f"an index into axis {first_axis + n}" for n in range(len(sizes)))
    return map(flat, *(checked(tuples[..., n], name, -sizes[n], sizes[n] - 1) for n, name in enumerate(names)))


@operation
def reverse_prefixes(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverses the first `lengths[b]` steps of each `x[b]`. The lengths are known to be in range."""
    steps = iota(x.graph, x.shape[:2], 1, INT64)
    sources = map(lambda step, length: expr.where(step < length, length - 1 - step, step), steps, lengths[:, None])
    return lookup(x.reshape(*x.shape[:2], math.prod(x.shape[2:])), sources).reshape(x.shape)


@operator("Gather")
def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = normal_axis(node["axis"], x.ndim)
    if indices.size and node.graph.is_known(indices.view.whole):
        # Constant indices in equal steps are a slice, which is a view.
        positions = checked_indices(indices.graph.value(indices), x.shape[axis]).reshape(-1)
        if len(steps := set(np.diff(positions).tolist()) or {1}) == 1 and (step := steps.pop()) > 0:
            rows = x.slice(axis, int(positions[0]), int(positions[-1]) + 1, step)
            return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return gather(x, indices, axis)


@operator("GatherElements")
def _gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return gather_elements(x, indices, node["axis"])


@operator("GatherND")
def _gather_nd(node: Node, x: Tensor, tuples: Tensor) -> Tensor:
    batch = node.get("batch_dims", 0)
    if not 0 <= batch < min(x.ndim, tuples.ndim) or x.shape[:batch] != tuples.shape[:batch]:
        raise Error(f"batch_dims is {batch}, but must count equal axes before the last of {x.shape} and {tuples.shape}")
    outer, rest = math.prod(x.shape[:batch]), x.shape[batch + tuples.shape[-1] :]
    indices = flat_indices(tuples, x.shape, batch).reshape(outer, math.prod(tuples.shape[batch:-1]))
    table = x.reshape(outer, math.prod(x.shape[batch : batch + tuples.shape[-1]]), math.prod(rest))
    return lookup(table, indices).reshape(tuples.shape[:-1] + rest)


@operator("ReverseSequence")
def _reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    batch, time = node["batch_axis"], node["time_axis"]
    if {batch, time} != {0, 1}:
        raise Error(f"batch_axis and time_axis must be 0 and 1 in either order, not {batch} and {time}")
    if x.ndim < 2 or lengths.shape != (x.shape[batch],):
        raise Error(f"sequence_lens of shape {lengths.shape} must have a length for each sequence of {x.shape}")
    lengths = checked(lengths, "a sequence's length", 0, x.shape[time])
    return reverse_prefixes(x.move_axis(batch, 0), lengths).move_axis(0, batch)
