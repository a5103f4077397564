"""The planner of matmuls and convolutions: a split over tiles and, where that needs too much memory, over time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import DType, Ints, Shape, device_bytes
from ipusim.eager.graph import Graph
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels.convolution import convolution_cycles, gradient_cycles
from ipusim.kernels.vertices import Cycles
from ipusim.kernels.window import Sliding, count_taps
from ipusim.layout.mappings import ceil_div
from ipusim.layout.memo import memo
from ipusim.planning.grids import Limits, Plan, best_plan, combining, exchange_cycles, received, splits
from ipusim.targets import Target

#: Positions in `Product.sizes`. The field is the output's batch (a matmul's rows), and then its other axes.
GROUPS, INNER, COLUMNS, FIELD = range(4)

_SLICES = (2, 3, 4, 6, 8, 12, 16)
# Slices too small to keep the tiles busy would all pile up on the same few.
_LEAST_SHARE_OF_TILES = 0.8


@dataclass(frozen=True)
class Product:
    """A convolution or, with no `sliding`, a matmul."""

    sizes: Shape
    sliding: tuple[Sliding, ...]
    dtype: DType
    partials: DType
    is_mapped: tuple[bool, bool]

    @staticmethod
    def of(
        graph: Graph, a: Tensor, b: Tensor, sizes: Shape, partials: DType, sliding: tuple[Sliding, ...] = ()
    ) -> "Product":
        is_mapped = graph.mappings.is_mapped(a.view), graph.mappings.is_mapped(b.view)
        return Product(sizes, sliding, a.view.storage, partials, is_mapped)

    def sliced(self, axis: int, length: int) -> "Product":
        return replace(self, sizes=(*self.sizes[:axis], length, *self.sizes[axis + 1 :]))


Planner = Callable[[Product, Limits], Plan]


def _splits(product: Product, limits: Limits) -> tuple[Ints, Ints, Ints]:
    """The splits, and the bytes of a block of the first operand with its halo."""
    grain, is_depthwise = limits.grain(product.dtype), product.sizes[INNER] == 1 and bool(product.sliding)
    grains = (grain if is_depthwise else 1, grain, grain, *[1] * (len(product.sizes) - FIELD))
    lengths, parts = splits(product.sizes, limits.target.tiles, grains)
    input_bytes = lengths[GROUPS] * lengths[INNER] * lengths[FIELD] * device_bytes(product.dtype)
    for length, axis in zip(lengths[FIELD + 1 :], product.sliding, strict=True):
        input_bytes *= (length - 1) * axis.stride + axis.extent
    return lengths, parts, input_bytes


def _totals(
    product: Product, target: Target, received_bytes: Cycles, outputs: Ints, summed_parts: Ints
) -> tuple[Cycles, Cycles]:
    """The cycles around the products themselves, and the temporary bytes."""
    partials_bytes = outputs * float(device_bytes(product.partials))
    cycles, combine_bytes = combining(target, partials_bytes, summed_parts, product.partials)
    if product.partials != product.dtype:
        rounding = target.tile.compute_set_cycles + target.tile.map_vertex_cycles
        cycles = np.where(summed_parts > 1, cycles, rounding + outputs * target.functions["cast_float"].float16)
    return cycles + exchange_cycles(target, received_bytes), np.maximum(received_bytes + partials_bytes, combine_bytes)


@memo
def plan_product(product: Product, limits: Limits) -> Plan:
    target, types = limits.target, (product.dtype, product.partials)
    lengths, parts, input_bytes = _splits(product, limits)
    (groups, inner, columns), field = lengths[:FIELD], lengths[FIELD:]
    weights_bytes = groups * inner * columns * count_taps(product.sliding) * device_bytes(product.dtype)
    received_bytes = received(input_bytes, parts[COLUMNS], is_mapped=product.is_mapped[0])
    received_bytes += received(weights_bytes, parts[FIELD:].prod(axis=0), is_mapped=product.is_mapped[1])
    cycles, memory_bytes = _totals(product, target, received_bytes, groups * field.prod(axis=0) * columns, parts[INNER])
    cycles += convolution_cycles(target, types, groups, inner, columns, field, product.sliding)
    return best_plan(limits, lengths, parts, cycles, memory_bytes)


@memo
def plan_weights_gradient(product: Product, limits: Limits) -> Plan:
    """As `plan_product`, when the second operand is the output's gradient and the sum runs over the field."""
    target, taps = limits.target, count_taps(product.sliding)
    lengths, parts, input_bytes = _splits(product, limits)
    (groups, channels, filters), positions = lengths[:FIELD], lengths[FIELD:].prod(axis=0)
    gradient_bytes = groups * filters * positions * device_bytes(product.dtype)
    received_bytes = received(input_bytes, parts[COLUMNS], is_mapped=product.is_mapped[0])
    received_bytes += received(gradient_bytes, parts[INNER], is_mapped=product.is_mapped[1])
    outputs = groups * filters * channels * taps
    cycles, memory_bytes = _totals(product, target, received_bytes, outputs, parts[FIELD:].prod(axis=0))
    cycles += gradient_cycles(target, (product.dtype, product.partials), groups, filters, channels, positions, taps)
    return best_plan(limits, lengths, parts, cycles, memory_bytes)


def block_for(sizes: Shape, planned: Product, planner: Planner, limits: Limits) -> Shape:
    """A tile's block. A short last slice is cut into as many parts as the full ones that were planned."""
    block = planner(planned, limits).block
    return tuple(
        length if size == full else ceil_div(size, ceil_div(full, length))
        for size, full, length in zip(sizes, planned.sizes, block, strict=True)
    )


class Cut(NamedTuple):
    """The axes of the two operands and of the result along which a size of a product runs."""

    first: int | None
    second: int | None
    result: int


@memo
def _serial_split(product: Product, limits: Limits, planner: Planner, axes: Shape) -> tuple[int, int]:
    """The size to slice, and the length of a slice. If no split fits, it is the one that comes nearest."""
    whole = planner(product, limits)

    def rank(plan: Plan, count: int) -> tuple[float, float]:
        return max(plan.memory_bytes, limits.temporary_bytes), count * plan.cycles

    options = [(rank(whole, 1), axes[0], product.sizes[axes[0]])]
    for axis in axes:
        size, plan = product.sizes[axis], whole
        for length in dict.fromkeys(ceil_div(size, count) for count in _SLICES if count <= size):
            if not plan.is_cramped:
                break
            plan = planner(product.sliced(axis, length), limits)
            if plan.tiles < _LEAST_SHARE_OF_TILES * whole.tiles:
                break
            options.append((rank(plan, ceil_div(size, length)), axis, length))
    return min(options)[1:]


def in_slices(
    graph: Graph,
    run: Callable[[Tensor, Tensor, Product], Tensor],
    a: Tensor,
    b: Tensor,
    product: Product,
    planner: Planner,
    ways: Mapping[int, Cut],
) -> Tensor:
    """Runs a product whole or, if that is quicker within the memory allowed, one slice of its result after another.

    The first slice lays out an operand that all share. That layout suits the others if they are split alike, so
    `run` is told what was planned.
    """
    if 0 in product.sizes:
        return run(a, b, product)
    axis, length = _serial_split(product, Limits.of(graph), planner, tuple(ways))
    cut = ways[axis]

    def sliced(x: Tensor, along: int | None, start: int) -> Tensor:
        return x if along is None else x.slice(along, start, start + length)

    starts = range(0, product.sizes[axis], length)
    operands = ((sliced(a, cut.first, start), sliced(b, cut.second, start)) for start in starts)
    return concatenate([run(*pair, product.sliced(axis, length)) for pair in operands], cut.result)
