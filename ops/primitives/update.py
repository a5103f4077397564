"""Overwrites rows of a tensor where they lie, at indices that are known only at run time."""

import math
from dataclasses import dataclass, field

from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Lane, Primitive
from ipusim.ir.tensor import Tensor, check_tensors, normal_axis
from ipusim.kernels import gather as kernels
from ipusim.kernels.vertices import Vertices
from ipusim.layout.mappings import blocked
from ipusim.ops.primitives.lookup import Scatter
from ipusim.ops.primitives.operation import operation
from ipusim.planning.grids import Limits
from ipusim.planning.simple import plan_cache, plan_update


@dataclass(frozen=True)
class Update(Primitive):
    """A `Scatter` whose output is its table. Each tile gets the updates for the columns that it holds."""

    operation: str
    #: Whether products read the whole table after each update, so that its layout must suit those.
    is_cache: bool = field(default=False, repr=False)

    is_pure = False

    def lanes(self, table: Tensor, indices: Tensor, updates: Tensor) -> list[Lane]:
        return Scatter(self.operation, wide=False).lanes(table, indices, updates)

    def emit(self, graph: Graph, y: Tensor, table: Tensor, indices: Tensor, updates: Tensor) -> None:
        whole = table[None]
        if not graph.mappings.is_mapped(table.view):
            block = (plan_cache if self.is_cache else plan_update)(table.shape, table.view.storage, Limits.of(graph))
            graph.mappings.suggest(table.view, blocked(table.shape, block))
        kernel = kernels.Scatter(self.operation, table.shape[1], indices.shape[1], indices.shape[0] == 1, in_place=True)
        inputs = whole.view, indices.view, updates.view
        graph.launch("update", Vertices(kernel, whole.shape, graph.mappings.of_view(whole.view), inputs, (whole.view,)))


@operation
def scatter_into(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0) -> Tensor:
    """Overwrites in `x` what `gather(x, indices, axis)` would read, and returns `x`. Of equal indices the last wins."""
    check_tensors(x, indices, updates)
    graph, axis = x.graph, normal_axis(axis, x.ndim)
    graph.require_tiles()
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if indices.dtype.kind not in "iu" or (updates.shape, updates.dtype) != (before + indices.shape + after, x.dtype):
        raise Error(
            f"{x} at the indices {indices} takes integer indices and updates like what they read, not {updates}"
        )
    if updates.size and (not x.view.whole or graph.is_constant(x)):
        raise Error(f"only a whole variable can be updated in place, and {x} is a view, a constant or empty")
    if updates.size:
        table = x.reshape(math.prod(before), x.shape[axis], math.prod(after))
        operands = (
            table,
            indices.reshape(1, indices.size),
            updates.reshape(table.shape[0], indices.size, table.shape[2]),
        )
        graph.append(graph.op(Update("replace"), operands, [table], overwrites=True))
    return x
