"""The planners: they search the ways to split an operation over tiles, for the fewest cycles that fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import DType, Ints, Shape, device_bytes
from ipusim.graph.graph import Graph
from ipusim.kernels.gather import lookup_cycles
from ipusim.kernels.matrix import matmul_cycles, product_cycles
from ipusim.kernels.vertices import Cycles
from ipusim.kernels.window import Sliding, count_taps
from ipusim.layout.boxes import column
from ipusim.layout.memo import memo
from ipusim.targets import Target

#: The share of a tile's free memory that one operation may use. PopLibs has the same default.
MEMORY_PROPORTION = 0.6


@dataclass(frozen=True)
class Limits:
    target: Target
    temporary_bytes: int
    #: Use as many tiles as possible, whatever it costs.
    spread: bool

    @staticmethod
    def of(graph: Graph) -> "Limits":
        capacity = graph.target.tile_memory_bytes
        # When the weights alone do not fit, starving the planner would only distort the cycles.
        free = capacity - graph.reserved_bytes if graph.reserved_bytes < capacity else capacity
        return Limits(graph.target, int(MEMORY_PROPORTION * free), graph.spread)


def _splits(sizes: Sequence[int], tiles: int, grains: Sequence[int]) -> tuple[Ints, Ints]:
    """Every grid of blocks with at most one for each tile: the block's length and the number of parts, by axis."""
    lengths, used = np.empty((0, 1), np.int64), np.ones(1, np.int64)
    for size, grain in zip(sizes, grains, strict=True):
        even = -(-size // np.arange(1, min(size, tiles) + 1))
        options = np.array(
            sorted({*even.tolist(), *np.minimum(-(-even // grain) * grain, size).tolist()}, reverse=True)
        )
        parts = -(-size // options)
        old, new = np.nonzero(used[:, None] * parts <= tiles)
        lengths, used = np.concatenate([lengths.take(old, axis=1), options[None, new]]), used[old] * parts[new]
    return lengths, -(-column(sizes) // lengths)


def _best(limits: Limits, lengths: Ints, parts: Ints, cycles: Cycles, memory_bytes: Cycles) -> Shape:
    """The quickest split that fits; if none does, the quickest of those that come close to the least memory."""
    fits = memory_bytes <= max(limits.temporary_bytes, 1.1 * memory_bytes.min())
    if limits.spread:
        used = parts.prod(axis=0)
        fits &= used == used[fits].max()
    return tuple(lengths[:, np.where(fits, cycles, np.inf).argmin()].tolist())


def _exchange_cycles(target: Target, received_bytes: Cycles) -> Cycles:
    rates = target.exchange
    cycles = rates.sync_cycles + rates.latency_cycles + received_bytes / rates.receive_bytes_per_cycle
    return np.where(received_bytes, cycles, 0.0)


def _combining(target: Target, partials_bytes: Cycles, parts: Ints) -> tuple[Cycles, Cycles]:
    """The cycles and bytes that it takes to add up each output's partials from so many tiles."""
    received_bytes = partials_bytes * (1 - 1 / parts)
    start_cycles = target.tile.compute_set_cycles + target.reduce.vertex_cycles
    cycles = _exchange_cycles(target, received_bytes) + start_cycles + partials_bytes / target.reduce.bytes_per_cycle
    more = (parts > target.reduce.final_partials) * (start_cycles + target.exchange.sync_cycles)
    return np.where(parts > 1, cycles + more, 0.0), partials_bytes + received_bytes


def _received(block_bytes: Ints, sharers: Ints, *, is_mapped: bool) -> Cycles:
    """An operand without a mapping is dealt out among the tiles that share each block."""
    return block_bytes * (1.0 if is_mapped else 1 - 1 / sharers)


@dataclass(frozen=True)
class Product:
    """A convolution, or with no `sliding` a matmul. `field` is the output's batch (or rows), then its other axes."""

    groups: int
    inner: int
    columns: int
    field: Shape
    sliding: tuple[Sliding, ...]
    dtype: DType
    partials: DType
    is_mapped: tuple[bool, bool]


def _product_splits(product: Product, target: Target) -> tuple[Ints, Ints, Ints]:
    """The splits of groups, inner, columns and the field, and the bytes of a block of the input with its halo."""
    mode, sizes = target.matrix.float32, (product.groups, product.inner, product.columns, *product.field)
    grains = (1, mode.inputs, mode.outputs // 2 or 1, *[1] * len(product.field))
    lengths, parts = _splits(sizes, target.tiles, grains)
    input_bytes = lengths[0] * lengths[1] * lengths[3] * device_bytes(product.dtype)
    for length, axis in zip(lengths[4:], product.sliding, strict=True):
        input_bytes *= (length - 1) * axis.stride + axis.extent
    return lengths, parts, input_bytes


@memo
def plan_product(product: Product, limits: Limits) -> Shape:
    """A tile's block: groups, inner, columns, then the field."""
    target, taps = limits.target, count_taps(product.sliding)
    lengths, parts, input_bytes = _product_splits(product, target)
    (groups, inner, columns), rows = lengths[:3], lengths[3:].prod(axis=0)
    weights_bytes = groups * inner * columns * taps * device_bytes(product.dtype)
    received_bytes = _received(input_bytes, parts[2], is_mapped=product.is_mapped[0])
    received_bytes += _received(weights_bytes, parts[3:].prod(axis=0), is_mapped=product.is_mapped[1])
    compute = product_cycles if product.sliding else matmul_cycles
    cycles = compute(target, (product.dtype, product.partials), groups, rows, inner * taps, columns)
    partials_bytes = groups * rows * columns * float(device_bytes(product.partials))
    combine_cycles, combine_bytes = _combining(target, partials_bytes, parts[1])
    cycles += _exchange_cycles(target, received_bytes) + combine_cycles
    return _best(limits, lengths, parts, cycles, np.maximum(received_bytes + partials_bytes, combine_bytes))


@memo
def plan_weights_gradient(product: Product, limits: Limits) -> Shape:
    """As `plan_product`, when the second operand is the output's gradient and the sum runs over the field."""
    target, taps = limits.target, count_taps(product.sliding)
    lengths, parts, input_bytes = _product_splits(product, target)
    (groups, channels, filters), positions = lengths[:3], lengths[3:].prod(axis=0)
    gradient_bytes = groups * filters * positions * device_bytes(product.dtype)
    received_bytes = _received(input_bytes, parts[2], is_mapped=product.is_mapped[0])
    received_bytes += _received(gradient_bytes, parts[1], is_mapped=product.is_mapped[1])
    cycles = matmul_cycles(target, (product.dtype, product.partials), groups, filters, positions, channels * taps)
    partials_bytes = groups * filters * channels * taps * float(device_bytes(product.partials))
    combine_cycles, combine_bytes = _combining(target, partials_bytes, parts[3:].prod(axis=0))
    cycles += _exchange_cycles(target, received_bytes) + combine_cycles
    return _best(limits, lengths, parts, cycles, np.maximum(received_bytes + partials_bytes, combine_bytes))


@memo
def plan_window(shape: Shape, sliding: tuple[Sliding, ...], dtype: DType, limits: Limits, results: int = 1) -> Shape:
    """A tile's block of the windows, each of which gives so many results."""
    target, size = limits.target, device_bytes(dtype)
    lengths, parts = _splits(shape, target.tiles, [1] * len(shape))
    spans = (lengths - 1) * column(axis.stride for axis in sliding) + column(axis.extent for axis in sliding)
    received_bytes = spans.prod(axis=0) * float(size)
    outputs_bytes = np.maximum(lengths.prod(axis=0) * results * size, target.tile.min_mapped_bytes)
    cycles = outputs_bytes * count_taps(sliding) / target.reduce.bytes_per_cycle
    cycles += _exchange_cycles(target, np.maximum(received_bytes, target.tile.min_mapped_bytes))
    return _best(limits, lengths, parts, cycles, received_bytes + outputs_bytes)


@memo
def plan_lookup(sizes: Shape, dtype: DType, limits: Limits, *, is_mapped: bool, shared_indices: bool) -> Shape:
    """A tile's block: the table's rows, the outer axis, the indices and the inner axis."""
    target, size = limits.target, device_bytes(dtype)
    lengths, parts = _splits(sizes, target.tiles, [1] * len(sizes))
    rows, outer, indices, inner = lengths
    table_bytes = rows * outer * inner * size
    index_bytes = indices * (1 if shared_indices else outer) * device_bytes(np.dtype(np.int32))
    received_bytes = _received(table_bytes, parts[2], is_mapped=is_mapped) + index_bytes
    combine_cycles, combine_bytes = _combining(target, outer * indices * inner * float(size), parts[0])
    cycles = _exchange_cycles(target, received_bytes) + lookup_cycles(target, outer * indices, inner * size)
    return _best(limits, lengths, parts, cycles + combine_cycles, table_bytes + index_bytes + combine_bytes)
