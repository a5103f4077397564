"""The lookup and scatter kernels: rows of a table, chosen by indices that are known only at run time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import FLOAT32, Array, Ints, Shape, compute_type, device_bytes, is_float
from ipusim.errors import Error
from ipusim.kernels.dealing import UNDEALT, Dealing
from ipusim.kernels.rates import function_cycles
from ipusim.kernels.reduce import COMBINE
from ipusim.kernels.vertices import Cycles, NumpyKernel, Reach, Reaches, Work, by_tile
from ipusim.targets import Target


def checked_indices(indices: Array, size: int) -> Ints:
    """Counts negative indices from the end, and refuses those outside the axis."""
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise Error(f"index {indices[outside][0]} is outside [{-size}, {size - 1}], the range of an axis of {size:,}")
    signed = indices.astype(np.int64)
    return np.where(signed < 0, signed + size, signed)


def _own_rows(indices: Array, rows: int, dealing: Dealing) -> Ints:
    return dealing.in_share(checked_indices(indices, rows * dealing.ranks))


def lookup_cycles(target: Target, lookups: Ints, row_bytes: Ints) -> Cycles:
    """Each lookup compares its index with the tile's rows, then copies a row."""
    each = target.lookup.index_cycles / target.tile.scalar_speedup + np.ceil(row_bytes / target.tile.copy_rate)
    cycles: Cycles = target.tile.map_vertex_cycles + lookups * each
    return cycles


@dataclass(frozen=True)
class Lookup(NumpyKernel):
    """table (outer, row, inner) at indices (outer or 1, index) gives candidates (rows' part, outer, index, inner).

    The part that holds an index's row offers that row. The others offer -0.0, which changes no sum.
    """

    rows: int
    part_rows: int
    shared_indices: bool = True
    dealing: Dealing = UNDEALT

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        table = (Reach(1), Reach(0, self.part_rows, self.part_rows), Reach(3))
        return table, (None if self.shared_indices else Reach(1), Reach(2))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (table, indices), (out,) = inputs, outputs
        rows = _own_rows(indices, self.rows, self.dealing) - origin[0] * self.part_rows
        rows = np.broadcast_to(rows, out.shape[1:3])
        outer, index = np.nonzero((rows >= 0) & (rows < table.shape[1]))
        if self.part_rows < self.rows * self.dealing.ranks:
            out[...] = -0.0
        held = rows[outer, index]
        out[held // self.part_rows, outer, index] = table[outer, held]

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        _, outer, indices, inner = stop - start
        cycles = lookup_cycles(target, outer * indices, inner * device_bytes(work.input_types[0]))
        return by_tile(target, tiles, cycles)


@dataclass(frozen=True)
class Check(NumpyKernel):
    """Copies whole numbers, and stops the program at one that is outside [low, high]."""

    what: str
    low: int
    high: int
    error: type[Error] = Error

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (values,), (out,) = inputs, outputs
        if (outside := (values < self.low) | (values > self.high)).any():
            raise self.error(f"{self.what} is {values[outside][0]}, which is outside [{self.low}, {self.high}]")
        out[...] = values

    def cycles(self, target: Target, work: Work) -> Cycles:
        elements = work.elements(target)
        each = 2 * function_cycles(target, "compare", FLOAT32)
        return np.where(elements, target.tile.map_vertex_cycles + each * elements, 0)


def scatter_cycles(target: Target, table_bytes: Ints, updates: Ints, row_bytes: Ints, *, replaces: bool) -> Cycles:
    """The tile copies its block. Cycles are fixed, so each update is priced as if it hit: a read and a write."""
    rates, copy_rate = target.lookup, target.tile.copy_rate
    index_cycles = rates.index_cycles / target.tile.scalar_speedup if replaces else rates.serial_index_cycles
    each = index_cycles + np.ceil(2 * row_bytes / copy_rate)
    cycles: Cycles = target.tile.map_vertex_cycles + table_bytes / copy_rate + updates * each
    return cycles


@dataclass(frozen=True)
class Scatter(NumpyKernel):
    """table (indices' part, outer, row, inner) takes updates (outer, index, inner) at indices (outer or 1, index).

    Each part applies its own `part_indices` updates, in order. `operation` is a reduction's, or "replace".
    """

    operation: str
    rows: int
    part_indices: int
    shared_indices: bool
    #: Whether the result is the table itself, so that no tile copies its block.
    in_place: bool = False
    dealing: Dealing = UNDEALT

    pointwise = False

    @property
    def may_overwrite(self) -> bool:
        return True

    def reaches(self) -> tuple[Reaches, ...]:
        part, table = Reach(0, self.part_indices, self.part_indices), tuple(map(Reach, range(4)))
        return table, (None if self.shared_indices else Reach(1), part), (Reach(1), part, Reach(3))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (table, indices, updates), (out,) = inputs, outputs
        rows = np.broadcast_to(_own_rows(indices, self.rows, self.dealing) - origin[2], updates.shape[:2])
        outer, index = np.nonzero((rows >= 0) & (rows < out.shape[2]))
        place = index // self.part_indices, outer, rows[outer, index]
        out[...] = table
        if self.operation == "replace":
            out[place] = updates[outer, index]
            return
        # Only the rows that are hit are widened, and each is rounded once.
        hit, slot = np.unique(np.ravel_multi_index(place, out.shape[:3]), return_inverse=True)
        hit_place, inner = np.unravel_index(hit, out.shape[:3]), out.shape[3]
        totals = table[hit_place].astype(compute_type(out.dtype), order="C")
        terms = updates[outer, index].astype(totals.dtype).reshape(-1)
        COMBINE[self.operation].at(totals.reshape(-1), (slot[:, None] * inner + np.arange(inner)).reshape(-1), terms)
        out[hit_place] = totals

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        parts, outer, rows, inner = stop - start
        indices = np.minimum(stop[0] * self.part_indices, work.input_shapes[1][1]) - start[0] * self.part_indices
        row_bytes = inner * device_bytes(work.output_types[0])
        copied_bytes = parts * outer * rows * row_bytes * (not self.in_place)
        cycles = scatter_cycles(target, copied_bytes, outer * indices, row_bytes, replaces=self.operation == "replace")
        return by_tile(target, tiles, cycles)

    def flops(self, work: Work) -> int:
        return math.prod(work.input_shapes[2]) if self.operation != "replace" and is_float(work.input_types[2]) else 0
