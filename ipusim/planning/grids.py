"""What planners share: the grids that an op can be cut into, and quick formulas that rank them all at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes
from ipusim.eager.graph import Graph
from ipusim.kernels.elementwise import lanes
from ipusim.kernels.reduce import reduce_cycles
from ipusim.kernels.vertices import Cycles
from ipusim.layout.boxes import column
from ipusim.scheduler.costs.flows import Flow
from ipusim.scheduler.costs.steps import exchange_cycles
from ipusim.targets.target import Target

# Of grids that are as quick as each other, this picks the smaller.
CYCLES_PER_BYTE = 1e-4
# Where nothing fits, a grid that needs this many times the least memory is as near as that one.
_NEAR = 1.1


@dataclass(frozen=True)
class Limits:
    target: Target
    #: What an op may hold on a tile besides its operands and its result.
    temporary_bytes: int
    #: Use as many tiles as possible, whatever it costs.
    spread: bool

    def grain(self, dtype: DType) -> int:
        """The vector units work along channels, so those are split only into whole vectors."""
        return 1 if self.spread else lanes(self.target, dtype)

    @staticmethod
    def of(graph: Graph) -> "Limits":
        """The memory proportion's share of a tile, or what is free if that is less."""
        share_bytes, room = int(graph.options["memory_proportion"] * graph.target.tile_memory_bytes), graph.room

        def allowed(free_bytes: int) -> int:
            # When the weights alone do not fit, starving the planner would only distort the cycles.
            return min(share_bytes, free_bytes) if free_bytes > 0 else share_bytes

        room.suits = lambda other: is_close(allowed(other.free_bytes), allowed(room.free_bytes))
        return Limits(graph.target, allowed(room.free_bytes), graph.options["spread"])


def is_close(size_bytes: float, planned_bytes: float) -> bool:
    """Whether a plan for one amount of memory will do for another."""
    return abs(size_bytes - planned_bytes) <= 0.05 * abs(planned_bytes)


def block_lengths(size: int, tiles: int, grain: int) -> Ints:
    """Each length that cuts an axis into even parts, longest first. It is a multiple of the grain, or the whole."""
    grains = -(-size // (grain * np.arange(1, min(size, tiles) + 1)))
    return np.unique(np.minimum(grains * grain, size))[::-1]


def grids(sizes: Sequence[int], tiles: int, options: Iterable[Ints], least_share: float = 0) -> tuple[Ints, Ints]:
    """Every grid of blocks of these lengths with at most one for each tile: its lengths and its parts, by axis.

    Those that use under `least_share` of the most tiles that any uses are left out.
    """
    rows, used = list[tuple[Ints, Ints]](), np.ones(1, np.int64)
    for axis, (size, choices) in enumerate(zip(sizes, options, strict=True), 1):
        counts = used[:, None] * -(-size // choices)
        allowed = counts <= tiles
        if least_share and axis == len(sizes):
            allowed &= counts >= least_share * counts.max(where=allowed, initial=0)
        old, new = np.nonzero(allowed)
        rows, used = [*rows, (old, choices[new])], counts[allowed]
    lengths, kept = np.empty((len(sizes), len(used)), np.int64), np.arange(len(used))
    for axis, (old, own) in reversed(list(enumerate(rows))):
        lengths[axis], kept = own[kept], old[kept]
    return lengths, -(-column(sizes) // lengths)


def even_grids(sizes: Sequence[int], tiles: int, grains: Sequence[int] | None = None) -> tuple[Ints, Ints]:
    return grids(sizes, tiles, map(block_lengths, sizes, [tiles] * len(sizes), grains or [1] * len(sizes)))


def nearest(memory_bytes: Cycles, among: Array) -> Array:
    """Those of some grids that come close to the least memory."""
    found: Array = among & (memory_bytes <= _NEAR * memory_bytes[among].min())
    return found


def best_block(limits: Limits, lengths: Ints, parts: Ints, cycles: Cycles, memory_bytes: Cycles) -> Shape:
    """The quickest grid's that fits; if none does, the quickest of those that come nearest."""
    fits, used = memory_bytes <= limits.temporary_bytes, parts.prod(axis=0)
    if not fits.any():
        # A grid of few tiles receives little, but only by piling its operands up on them.
        fits = nearest(memory_bytes, used >= 0.75 * used.max())
    if limits.spread:
        fits &= used == used[fits].max()
    return tuple(lengths[:, np.where(fits, cycles + CYCLES_PER_BYTE * memory_bytes, np.inf).argmin()].tolist())


def combining(target: Target, outputs: Ints, parts: Ints, dtype: DType, grain: int = 1) -> tuple[Cycles, Cycles]:
    """The cycles that it takes to add up a block's partials from so many tiles, and the bytes that a tile receives."""
    size_bytes = float(device_bytes(dtype))

    def level(outputs: Ints, fan_in: Ints) -> tuple[Cycles, Cycles, Ints]:
        share = np.maximum(-(-outputs // fan_in), np.minimum(outputs, grain))
        received_bytes, sent_bytes = share * (fan_in - 1) * size_bytes, (outputs - outputs // fan_in) * size_bytes
        cycles = exchange_cycles(target, received_bytes, sent_bytes, [Flow(sent_bytes, fan_in)])
        cycles += reduce_cycles(target, dtype, share, fan_in)
        return cycles + target.tile.compute_set_cycles, received_bytes, share

    deep = np.flatnonzero((parts > target.reduce.final_partials) & (outputs < parts * target.tile.workers))
    fan_in = parts.copy()
    fan_in[deep] = np.ceil(np.sqrt(parts[deep]))
    cycles, received_bytes, share = level(outputs, fan_in)
    if len(deep):
        cycles[deep] += level(share[deep], -(-parts[deep] // fan_in[deep]))[0]
    return np.where(parts > 1, cycles, 0.0), received_bytes
