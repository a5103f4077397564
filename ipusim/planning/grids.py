"""What planners share. They search the splits of an operation over tiles for the fewest cycles that fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import FLOAT32, INT64, DType, Ints, Shape, device_bytes
from ipusim.eager.graph import Graph
from ipusim.kernels.elementwise import lanes
from ipusim.kernels.gather import lookup_cycles, scatter_cycles
from ipusim.kernels.reduce import reduce_cycles
from ipusim.kernels.vertices import Cycles
from ipusim.kernels.window import Sliding, count_taps, window_cycles
from ipusim.layout.boxes import column
from ipusim.layout.memo import memo
from ipusim.targets import Target

# Of splits that are as quick as each other, this picks the smaller.
_CYCLES_PER_BYTE = 1e-4


@dataclass(frozen=True)
class Limits:
    target: Target
    temporary_bytes: int
    #: Use as many tiles as possible, whatever it costs.
    spread: bool

    def grain(self, dtype: DType) -> int:
        """The vector units work along channels, so those are split only into whole vectors."""
        return 1 if self.spread else lanes(self.target, dtype)

    @staticmethod
    def of(graph: Graph) -> "Limits":
        capacity = graph.target.tile_memory_bytes
        # When the weights alone do not fit, starving the planner would only distort the cycles.
        free = capacity - graph.reserved_bytes if graph.reserved_bytes < capacity else capacity
        return Limits(graph.target, int(graph.options["memory_proportion"] * free), graph.options["spread"])


def splits(sizes: Sequence[int], tiles: int, grains: Sequence[int]) -> tuple[Ints, Ints]:
    """Every grid of blocks with at most one for each tile: the block's length and the number of parts, by axis.

    A length is a multiple of its axis's grain, or the whole axis.
    """
    lengths, used = np.empty((0, 1), np.int64), np.ones(1, np.int64)
    for size, grain in zip(sizes, grains, strict=True):
        grains_of_parts = -(-size // (grain * np.arange(1, min(size, tiles) + 1)))
        options = np.array(sorted(set(np.minimum(grains_of_parts * grain, size).tolist()), reverse=True))
        parts = -(-size // options)
        old, new = np.nonzero(used[:, None] * parts <= tiles)
        lengths, used = np.concatenate([lengths.take(old, axis=1), options[None, new]]), used[old] * parts[new]
    return lengths, -(-column(sizes) // lengths)


class Plan(NamedTuple):
    """`is_cramped` says that memory ruled out the quickest split."""

    block: Shape
    tiles: int
    cycles: float
    memory_bytes: float
    is_cramped: bool


def best_plan(limits: Limits, lengths: Ints, parts: Ints, cycles: Cycles, memory_bytes: Cycles) -> Plan:
    """The quickest split that fits; if none does, the quickest of those that come close to the least memory."""
    fits, used = memory_bytes <= limits.temporary_bytes, parts.prod(axis=0)
    if not fits.any():
        # A split over few tiles receives little, but only by piling its operands up on them.
        fits = used >= 0.75 * used.max()
        fits &= memory_bytes <= 1.1 * memory_bytes[fits].min()
    is_cramped = bool(memory_bytes[cycles.argmin()] > limits.temporary_bytes)
    if limits.spread:
        fits &= used == used[fits].max()
    best = np.where(fits, cycles + _CYCLES_PER_BYTE * memory_bytes, np.inf).argmin()
    tiles = int(parts[:, best].prod())
    return Plan(tuple(lengths[:, best].tolist()), tiles, float(cycles[best]), float(memory_bytes[best]), is_cramped)


def best_split(limits: Limits, lengths: Ints, parts: Ints, cycles: Cycles, memory_bytes: Cycles) -> Shape:
    return best_plan(limits, lengths, parts, cycles, memory_bytes).block


def exchange_cycles(target: Target, received_bytes: Cycles) -> Cycles:
    rates = target.exchange
    fixed_cycles = rates.sync_cycles + rates.latency_cycles + rates.setup_cycles
    return np.where(received_bytes, fixed_cycles + received_bytes / rates.receive_bytes_per_cycle, 0.0)


def combining(target: Target, partials_bytes: Cycles, parts: Ints, dtype: DType = FLOAT32) -> tuple[Cycles, Cycles]:
    """The cycles and bytes that it takes to add up each output's partials from so many tiles."""
    received_bytes = partials_bytes * (1 - 1 / parts)
    is_deep = (parts > target.reduce.final_partials) & (
        partials_bytes < device_bytes(dtype) * parts * target.tile.workers
    )
    fan_in = np.where(is_deep, np.ceil(np.sqrt(parts)), parts).astype(np.int64)
    outputs = np.ceil(partials_bytes / device_bytes(dtype) / fan_in).astype(np.int64)
    cycles = exchange_cycles(target, received_bytes) + reduce_cycles(target, dtype, outputs, fan_in)
    cycles += is_deep * (
        exchange_cycles(target, received_bytes / fan_in) + reduce_cycles(target, dtype, outputs // fan_in + 1, fan_in)
    )
    cycles += (1 + is_deep) * target.tile.compute_set_cycles
    return np.where(parts > 1, cycles, 0.0), partials_bytes + received_bytes


def received(block_bytes: Ints, sharers: Ints, *, is_mapped: bool) -> Cycles:
    """An operand without a mapping is dealt out among the tiles that share each block."""
    return block_bytes * (1.0 if is_mapped else 1 - 1 / sharers)


@memo
def plan_window(shape: Shape, sliding: tuple[Sliding, ...], dtype: DType, limits: Limits, results: int = 1) -> Shape:
    """A tile's block of the windows, each of which gives so many results."""
    target, size = limits.target, device_bytes(dtype)
    grains = [limits.grain(dtype) if axis == 1 else 1 for axis in range(len(shape))]
    lengths, parts = splits(shape, target.tiles, grains)
    spans = (lengths - 1) * column(axis.stride for axis in sliding) + column(axis.extent for axis in sliding)
    received_bytes = spans.prod(axis=0) * float(size)
    outputs_bytes = np.maximum(lengths.prod(axis=0) * results * size, target.tile.min_mapped_bytes)
    cycles = window_cycles(target, dtype, outputs_bytes // size, count_taps(sliding), count_taps(sliding))
    cycles += exchange_cycles(target, np.maximum(received_bytes, target.tile.min_mapped_bytes))
    return best_split(limits, lengths, parts, cycles, received_bytes + outputs_bytes)


@memo
def plan_lookup(sizes: Shape, dtype: DType, limits: Limits, *, is_mapped: bool, shared_indices: bool) -> Shape:
    """A tile's block: the table's rows, the outer axis, the indices and the inner axis."""
    target, size = limits.target, device_bytes(dtype)
    lengths, parts = splits(sizes, target.tiles, [1] * len(sizes))
    rows, outer, indices, inner = lengths
    table_bytes = rows * outer * inner * size
    index_bytes = indices * (1 if shared_indices else outer) * device_bytes(np.dtype(np.int32))
    received_bytes = received(table_bytes, parts[2], is_mapped=is_mapped) + index_bytes
    combine_cycles, combine_bytes = combining(target, outer * indices * inner * float(size), parts[0])
    cycles = exchange_cycles(target, received_bytes) + lookup_cycles(target, outer * indices, inner * size)
    # A table that is laid out here stays for the whole program, so it may take less of a tile than a buffer may.
    memory_bytes = table_bytes * (1 if is_mapped else 3) + index_bytes + combine_bytes
    return best_split(limits, lengths, parts, cycles + combine_cycles, memory_bytes)


@memo
def plan_scatter(sizes: Shape, dtype: DType, limits: Limits, *, shared_indices: bool, replaces: bool) -> Shape:
    """A tile's block: the indices, the outer axis, the table's rows and the inner axis."""
    target, size = limits.target, device_bytes(dtype)
    lengths, parts = splits(sizes, target.tiles, [1] * len(sizes))
    indices, outer, rows, inner = lengths
    table_bytes = outer * rows * inner * size
    index_bytes = indices * (1 if shared_indices else outer) * device_bytes(INT64)
    received_bytes = table_bytes + index_bytes + outer * indices * inner * float(size)
    combine_cycles, combine_bytes = combining(target, table_bytes.astype(float), parts[0])
    cycles = exchange_cycles(target, received_bytes) + scatter_cycles(
        target, table_bytes, outer * indices, inner * size
    )
    # Replacements have no partials to combine. In parts they take a scatter, a lookup and a map.
    cycles = (cycles + combine_cycles) * np.where(replaces & (parts[0] > 1), 3, 1)
    return best_split(limits, lengths, parts, cycles, received_bytes + combine_bytes)
