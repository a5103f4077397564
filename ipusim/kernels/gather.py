"""The lookup kernel: rows of a table, chosen by indices that are known only at run time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, Ints, Shape, device_bytes
from ipusim.errors import Error
from ipusim.kernels.vertices import Cycles, Kernel, Reach, Reaches, Work, by_tile
from ipusim.targets import Target


def checked_indices(indices: Array, size: int) -> Ints:
    """Counts negative indices from the end, and refuses those outside the axis."""
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise Error(f"index {indices[outside][0]} is outside [{-size}, {size - 1}], the range of an axis of {size:,}")
    signed = indices.astype(np.int64)
    return np.where(signed < 0, signed + size, signed)


def lookup_cycles(target: Target, lookups: Ints, row_bytes: Ints) -> Cycles:
    """Each lookup compares its index with the tile's rows, then copies a row."""
    each = target.functions["compare"].float32 + np.ceil(row_bytes / target.tile.copy_bytes_per_cycle)
    cycles: Cycles = target.tile.map_vertex_cycles + lookups * each
    return cycles


@dataclass(frozen=True)
class Lookup(Kernel):
    """table (outer, row, inner) at indices (outer or 1, index) gives candidates (rows' part, outer, index, inner).

    The part that holds an index's row offers that row. The others offer -0.0, which changes no sum.
    """

    rows: int
    part_rows: int
    shared_indices: bool = True

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        table = (Reach(1), Reach(0, self.part_rows, self.part_rows), Reach(3))
        return table, (None if self.shared_indices else Reach(1), Reach(2))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (table, indices), (out,) = inputs, outputs
        rows = checked_indices(indices, self.rows) - origin[0] * self.part_rows
        rows = np.broadcast_to(rows, out.shape[1:3])
        outer, index = np.nonzero((rows >= 0) & (rows < table.shape[1]))
        if self.part_rows < self.rows:
            out[...] = -0.0
        held = rows[outer, index]
        out[held // self.part_rows, outer, index] = table[outer, held]

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        _, outer, indices, inner = stop - start
        cycles = lookup_cycles(target, outer * indices, inner * device_bytes(work.input_types[0]))
        return by_tile(target, tiles, cycles)
