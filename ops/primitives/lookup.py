"""Reading and writing by indices that are known only at run time. Each is the other's gradient."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ipusim.dtypes import BOOL, INT64, Shape, compute_type
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Lane, PositionalLane, Primitive, Result
from ipusim.ir.precision import is_packed
from ipusim.ir.tensor import Tensor, check_tensors, is_wide, normal_axis
from ipusim.kernels import expr
from ipusim.kernels import gather as kernels
from ipusim.kernels.dealing import UNDEALT, Dealing
from ipusim.kernels.formula import ExprFunction
from ipusim.kernels.reduce import identity
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes, column
from ipusim.layout.mappings import blocked, ceil_div
from ipusim.layout.memo import memo
from ipusim.layout.strides import axis_of
from ipusim.ops.emitting.blocks import launch_blocks
from ipusim.ops.emitting.reduction_tree import combine_into
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.pieces import in_pieces
from ipusim.ops.primitives.reduce import extreme_gradient, product_gradient
from ipusim.ops.primitives.tables import iota
from ipusim.planning.grids import Limits
from ipusim.planning.simple import plan_lookup, plan_offchip_lookup, plan_scatter


@dataclass(frozen=True)
class _ByIndex(Primitive):
    """Its first input is a table (outer, row, inner), of whose rows a chip may have only its share."""

    dealing: Dealing = field(default=UNDEALT, repr=False, kw_only=True)

    def dealt(self, ranks: int, stride: int, table: Shape) -> Self:
        run = stride // table[2]
        return replace(self, dealing=Dealing(ranks, run)) if axis_of(table, stride, ranks) == 1 else self


@dataclass(frozen=True)
class Lookup(_ByIndex):
    """table (outer, row, inner) at indices (outer or 1, index) gives (outer, index, inner)."""

    def results(self, table: Tensor, indices: Tensor) -> Result:
        (outer, rows, inner), count = table.shape, indices.shape[1]
        if indices.dtype.kind not in "iu":
            raise Error(f"indices must be integers, not {indices.dtype}")
        if outer * count * inner and not rows:
            raise Error("cannot index an axis of size 0")
        return Result((outer, count, inner), table.dtype)

    def lanes(self, table: Tensor, indices: Tensor) -> list[Lane]:
        return [(0, (0, None if indices.shape[0] == 1 else 0)), (1, (None, 1)), (2, (2, None))]

    def positional_lanes(self, table: Tensor, indices: Tensor) -> list[PositionalLane]:
        return [("sum", (1, None, None))] if table.dtype != BOOL else []

    def gradient(self, dy: Tensor, y: Tensor, table: Tensor, indices: Tensor) -> Gradients:
        nothing = y.graph.full(table.shape, 0, table.dtype)
        return [lambda: scatter_rows(nothing, indices, dy, "sum", wide=is_wide(table)), None]

    def emit(self, graph: Graph, y: Tensor, table: Tensor, indices: Tensor) -> None:
        if not y.size:
            return
        rows, storage, shared = (
            table.shape[1],
            (y if is_packed(table.view) else table).view.storage,
            indices.shape[0] == 1,
        )
        if any(variable.is_offchip for variable in table.view.variables):
            kernel, lengths = (
                kernels.Lookup(rows, rows, shared, self.dealing),
                plan_offchip_lookup(y.shape, graph.target.tiles),
            )
            launch_blocks(graph, "lookup", kernel, y, (table, indices), (1, *y.shape), (1, *lengths), storage)
            return
        sizes, is_mapped = (rows, *y.shape), graph.mappings.is_mapped(table.view)
        own, homes = (
            _where_it_lies(graph.mappings.of_view(table.view), table.shape, y.shape[1]) if is_mapped else (None, None)
        )
        planned = plan_lookup(sizes, storage, Limits.of(graph), own, is_mapped=is_mapped, shared_indices=shared)
        part_rows, *block = planned
        kernel, shape = kernels.Lookup(rows, part_rows, shared, self.dealing), (ceil_div(rows, part_rows), *y.shape)
        blocks = homes if homes and planned == own else (1, *block)
        launch_blocks(graph, "lookup", kernel, y, (table, indices), shape, blocks, storage)


@memo
def _where_it_lies(mapping: Boxes, shape: Shape, count: int) -> tuple[Shape, Boxes] | tuple[None, None]:
    """If a table lies in a grid of blocks: a lookup's block as `plan_lookup` has it, and its work on those tiles."""
    if mapping.volumes.sum() < math.prod(shape):  # Padding lies nowhere.
        return None, None
    tiles, start, stop = mapping.corners(shape)
    block = (stop - start).max(axis=1, keepdims=True)
    if (start % block).any() or (stop != np.minimum(start + block, column(shape))).any():
        return None, None
    (outer, rows, inner), none = block[:, 0].tolist(), np.zeros_like(tiles)
    part = start[1] // rows
    first, last = np.stack([part, start[0], none, start[2]]), np.stack([part + 1, stop[0], none + count, stop[2]])
    return (rows, outer, count, inner), Boxes.of(
        (ceil_div(shape[1], rows), shape[0], count, shape[2]), tiles, first, last
    )


def lookup(table: Tensor, indices: Tensor) -> Tensor:
    return table.graph.apply(Lookup(), table, indices)[0]


def lookup_in_pieces(table: Tensor, indices: Tensor) -> Tensor:
    return in_pieces(lambda piece: lookup(piece, indices), table, 2, 2)


@operation
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """NumPy's `take`. An index outside the axis is an error when the program runs."""
    check_tensors(x, indices)
    axis = normal_axis(axis, x.ndim)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = x.reshape(math.prod(before), x.shape[axis], math.prod(after))
    return lookup_in_pieces(table, indices.reshape(1, indices.size)).reshape(before + indices.shape + after)


@dataclass(frozen=True)
class Scatter(_ByIndex):
    """table (outer, row, inner), with updates (outer, index, inner) applied at indices (outer or 1, index).

    `operation` is sum, product, max, min, or replace, for which the last of equal indices wins.
    """

    operation: str
    wide: bool = field(repr=False)

    def results(self, table: Tensor, indices: Tensor, updates: Tensor) -> Result:
        if updates.size and not table.shape[1]:
            raise Error("cannot index an axis of size 0")
        return Result(table.shape, compute_type(table.dtype) if self.wide else table.dtype, self.wide)

    def lanes(self, table: Tensor, indices: Tensor, updates: Tensor) -> list[Lane]:
        return [(0, (0, None if indices.shape[0] == 1 else 0, 0)), (2, (2, None, 2))]

    def positional_lanes(self, table: Tensor, indices: Tensor, updates: Tensor) -> list[PositionalLane]:
        return [("", (1, None, None, 1))] if self.operation != "replace" else []

    def gradient(self, dy: Tensor, y: Tensor, table: Tensor, indices: Tensor, updates: Tensor) -> Gradients:
        graph, operation = y.graph, self.operation

        def beside_updates(x: Tensor) -> Tensor:
            return lookup(x, indices)

        def narrowed(function: ExprFunction, *operands: Tensor) -> Tensor:
            return map(lambda *each: expr.cast(function(*each), table.dtype), *operands)

        def of_replacements() -> Tensor:
            last = beside_updates(_last_updates(indices, table.shape[1])[..., None])
            positions = iota(graph, last.shape, 1, INT64)
            return narrowed(lambda dy, last, own: expr.where(last == own, dy, 0), beside_updates(dy), last, positions)

        def count(in_table: Tensor, in_updates: Tensor) -> Tensor:
            first, rest = (map(lambda flag: expr.cast(flag, INT64), each) for each in (in_table, in_updates))
            return scatter_rows(first, indices, rest, "sum")

        def of_extreme(x: Tensor, *, is_update: bool) -> Tensor:
            ties = count(map(lambda x, y: x == y, table, y), map(lambda x, y: x == y, updates, beside_updates(y)))
            operands = [beside_updates(each) if is_update else each for each in (y, dy, ties)]
            return narrowed(extreme_gradient, x, *operands)

        def of_product(x: Tensor, *, is_update: bool) -> Tensor:
            first, others = (map(lambda x: expr.where(x == 0, 1, x), each) for each in (table, updates))
            rest = scatter_rows(first, indices, others, "product")
            zeros = count(*(map(lambda x: x == 0, each) for each in (table, updates)))
            operands = [beside_updates(each) if is_update else each for each in (dy, rest, zeros)]
            return narrowed(product_gradient, x, *operands)

        if operation == "sum":
            return [lambda: cast(dy, table.dtype), None, lambda: cast(beside_updates(dy), table.dtype)]
        if operation == "replace":
            nothing = graph.full(updates.shape, 0, dy.dtype)
            return [lambda: cast(scatter_rows(dy, indices, nothing, "replace"), table.dtype), None, of_replacements]
        rule = of_product if operation == "product" else of_extreme
        return [lambda: rule(table, is_update=False), None, lambda: rule(updates, is_update=True)]

    def emit(self, graph: Graph, y: Tensor, table: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
        if not updates.size:
            return map(lambda x: x, table, wide=self.wide)
        (outer, rows, inner), count, operation = table.shape, indices.shape[1], self.operation
        shared, replaces = indices.shape[0] == 1, operation == "replace"
        sizes, storage = (count, outer, rows, inner), updates.view.storage
        part_indices, *block = plan_scatter(sizes, storage, Limits.of(graph), shared_indices=shared, replaces=replaces)
        shape = (ceil_div(count, part_indices), *table.shape)
        if replaces and shape[0] > 1:
            last = _last_updates(indices, rows)
            operands = table, lookup(updates, last), last[..., None]
            return map(lambda old, new, last: expr.where(last < 0, old, new), *operands, wide=self.wide)
        boxes = blocked(shape, (1, *block), (1, 2, 3, 0))
        if shape[0] == 1:
            start, out = table[None], y[None]
            graph.mappings.suggest(start.view, boxes)
        else:
            start = table[None].pad([(0, shape[0] - 1), *[(0, 0)] * 3], identity(operation, table.dtype))
            out = graph.new(shape, compute_type(table.dtype), f"{graph.scope_name} partials", wide=True)
        kernel = kernels.Scatter(operation, rows, part_indices, shared, dealing=self.dealing)
        graph.launch("scatter", Vertices(kernel, shape, boxes, (start.view, indices.view, updates.view), (out.view,)))
        if shape[0] > 1:
            combine_into(graph, y, out, operation)
        return None


def scatter_rows(table: Tensor, indices: Tensor, updates: Tensor, operation: str, *, wide: bool = False) -> Tensor:
    # The gradient finds an extreme by its value, so that must not be rounded.
    wide = wide or (operation in ("max", "min") and (is_wide(table) or is_wide(updates)))
    return table.graph.apply(Scatter(operation, wide), table, indices, updates)[0]


def _last_updates(indices: Tensor, rows: int) -> Tensor:
    """For each row, the position of the last index that names it, or -1."""
    graph = indices.graph
    nothing, positions = graph.full((indices.shape[0], rows, 1), -1, INT64), iota(graph, indices.shape, 1, INT64)
    return scatter_rows(nothing, indices, positions[..., None], "max")[..., 0]
