"""A matmul or a convolution as its planner sees it, and the quick formula that ranks all of its grids."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import FLOAT16, Array, DType, Ints, Shape, compute_type, device_bits, device_bytes
from ipusim.eager.graph import Graph
from ipusim.graph.mappings import bytes_by_tile
from ipusim.ir.operators import Lane, Primitive
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import Formula
from ipusim.kernels.vertices import Cycles
from ipusim.kernels.window import Sliding
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import ceil_div
from ipusim.layout.memo import memo
from ipusim.layout.steps import Embed, Step, Transpose
from ipusim.layout.views import Variable
from ipusim.planning.grids import block_lengths, combining, grids
from ipusim.scheduler.costs.flows import Flow
from ipusim.scheduler.costs.steps import exchange_cycles
from ipusim.targets.target import Target

# Slices are for saving memory, which a grid of few tiles does not.
_LEAST_SHARE_FOR_SLICES = 0.8


class Axis(NamedTuple):
    """An axis of the work, and the axes of the two operands and the result that run along it."""

    name: str
    size: int
    first: int | None
    second: int | None
    #: None for an axis that is summed over.
    result: int | None
    #: Whether the vector units work along it, so that it is split only into whole vectors.
    has_vectors: bool = False
    #: How a position along it reads the first operand.
    window: Sliding = Sliding()


@dataclass(frozen=True)
class Multiplying(Primitive):
    """A primitive that sums products of two operands' elements. It is planned as a grid of blocks over its axes.

    Any further operands have the second's shape, and are cut as it is.
    """

    has_plans = True

    def axes(self, a: Tensor, b: Tensor) -> tuple[Axis, ...]:
        raise NotImplementedError

    def lanes(self, a: Tensor, b: Tensor, *others: Tensor) -> list[Lane]:
        axes = (axis for axis in self.axes(a, b) if axis.window == Sliding())
        return [
            (axis.result, (axis.first, *[axis.second] * (1 + len(others)))) for axis in axes if axis.result is not None
        ]

    def reductions(self, a: Tensor, b: Tensor, *others: Tensor) -> list[tuple[str, tuple[int | None, ...]]]:
        axes = (axis for axis in self.axes(a, b) if axis.window == Sliding())
        return [("sum", (axis.first, *[axis.second] * (1 + len(others)))) for axis in axes if axis.result is None]

    def tile_cycles(self, target: Target, types: tuple[DType, DType], lengths: Ints) -> Cycles:
        """For each of many blocks, given their lengths along each axis and the types of operands and partials."""
        raise NotImplementedError

    def scratch_bytes(self, target: Target, dtype: DType, lengths: Ints) -> Cycles:
        """What the kernel holds while it runs, for each of many blocks."""
        return np.zeros(lengths.shape[1])

    def launch(self, graph: Graph, y: Tensor, operands: tuple[Tensor, ...], block: Shape, partials: DType) -> None:
        """Appends the compute sets that fill `y`, with a block of these lengths on each tile."""
        raise NotImplementedError


class Operand(NamedTuple):
    """What the formula knows of an operand."""

    element_bytes: float
    #: Its elements for each position along the axes, which are a window's taps.
    taps: int
    is_weight: bool
    #: The most that a tile holds of it, or None if it is yet to be laid out.
    owned_bytes: int | None
    #: How many tiles hold it, and the lengths of the first one's share if that is one block.
    owners: int = 0
    block: Shape | None = None


@dataclass(frozen=True)
class Product:
    primitive: Multiplying
    axes: tuple[Axis, ...]
    operands: tuple[Operand, Operand]
    result: Operand
    dtype: DType
    partials: DType

    @staticmethod
    def of(graph: Graph, primitive: Multiplying, y: Tensor, a: Tensor, b: Tensor) -> Product:
        axes = primitive.axes(a, b)
        is_half = a.view.storage == FLOAT16 and device_bytes(b.view.storage) <= FLOAT16.itemsize
        partials = np.dtype(graph.options["partials"]) if is_half else compute_type(a.dtype)
        first, second = (
            _operand(graph, a, [axis.first for axis in axes]),
            _operand(graph, b, [axis.second for axis in axes]),
        )
        result = _operand(graph, y, [axis.result for axis in axes])
        return Product(primitive, axes, (first, second), result, a.view.storage, partials)

    @property
    def sizes(self) -> Shape:
        return tuple(axis.size for axis in self.axes)


def stays_on_tiles(graph: Graph, x: Tensor) -> bool:
    return all((v in graph.constants or v in graph.state) and not v.is_offchip for v in x.view.variables)


def _operand(graph: Graph, x: Tensor, axes: Collection[int | None]) -> Operand:
    mappings, variables = graph.mappings, x.view.variables
    taps = math.prod(size for axis, size in enumerate(x.shape) if axis not in axes)
    operand = Operand(device_bits(x.view.storage) / 8, taps, stays_on_tiles(graph, x), None)
    if not mappings.is_mapped(x.view):
        return operand
    tables, tiles = [mappings.of(variable) for variable in variables], graph.target.tiles
    owned_bytes = sum(map(bytes_by_tile, tables, variables, [tiles] * len(tables)), np.zeros(tiles))
    parts = [part for part in x.view.parts if isinstance(part.source, Variable)]
    block = _first_block(tables[0], parts[0].steps, x.shape) if len(parts) == 1 else None
    return operand._replace(owned_bytes=int(owned_bytes.max()), owners=int(np.count_nonzero(owned_bytes)), block=block)


@memo
def _first_block(table: Boxes, steps: tuple[Step, ...], shape: Shape) -> Shape | None:
    if not all(isinstance(step, Transpose | Embed) for step in steps):
        return None
    box = table.take(table.label == table.label.min())
    for step in steps:
        box = step.push(box)
    _, start, stop = box.corners(shape)
    block = tuple((stop.max(axis=1) - start.min(axis=1)).tolist())
    return block if math.prod(block) == box.volumes.sum() else None


class Slicing(NamedTuple):
    """A product that runs as so many slices of one axis, one after another."""

    axis: int = 0
    slices: int = 1


class Estimates(NamedTuple):
    """A figure for each grid of one slice. Cycles are those of all slices, and bytes those of the fullest tile."""

    lengths: Ints
    parts: Ints
    cycles: Cycles
    #: Partials, received blocks and the kernel's scratch.
    temporary_bytes: Cycles
    #: The result, and what a tile gets over an even share of the inputs that are laid out here.
    lasting_bytes: Cycles
    #: The same for the weights.
    weights_bytes: Cycles
    #: Whether the cycles count on tiles owning what they need, which only a trial can show.
    counts_on_layout: Array


def length_for(size: int, parts: int, grain: int) -> int:
    """The shortest block that cuts an axis into so many parts: of whole vectors, if as many parts then remain."""
    length, rounded = ceil_div(size, parts), min(ceil_div(size, grain * parts) * grain, size)
    return rounded if ceil_div(size, rounded) == parts else length


def slice_length(product: Product, slicing: Slicing, grain: int) -> int:
    axis = product.axes[slicing.axis]
    return length_for(axis.size, slicing.slices, grain if axis.has_vectors else 1)


@partial(memo, size=16)
def estimates(
    product: Product, target: Target, grain: int, slicing: Slicing, forced: tuple[int | None, ...]
) -> Estimates:
    """`forced` has the parts along each axis, or None where any will do."""
    sizes = list(product.sizes)
    sizes[slicing.axis] = slice_length(product, slicing, grain)
    grains = [grain if axis.has_vectors else 1 for axis in product.axes]
    choices = (
        block_lengths(size, target.tiles, own) if parts is None else np.array([length_for(size, parts, own)])
        for size, own, parts in zip(sizes, grains, forced, strict=True)
    )
    lengths, parts = grids(sizes, target.tiles, choices, _LEAST_SHARE_FOR_SLICES * (slicing.slices > 1))
    count, sliced = product.sizes[slicing.axis] / sizes[slicing.axis], product.axes[slicing.axis]
    received_bytes, sent_bytes, lasting_bytes, weights_bytes = np.zeros((4, lengths.shape[1]))
    counts_on_layout = np.zeros(lengths.shape[1], bool)
    receipts = []
    for side, operand in enumerate(product.operands):
        own_slices = count if (sliced.first, sliced.second)[side] is not None else 1
        received, sent, owned, is_local = _traffic(product, side, lengths, parts, own_slices)
        counts_on_layout |= is_local
        receipts.append((received, is_local))
        received_bytes += received
        sent_bytes += sent
        if operand.owned_bytes is None:
            uneven_bytes = own_slices * (owned - owned.min(initial=np.inf))
            weights_bytes += uneven_bytes * operand.is_weight
            lasting_bytes += uneven_bytes * (not operand.is_weight)

    is_summed = np.array([axis.result is None for axis in product.axes])
    outputs, summed_parts = lengths[~is_summed].prod(axis=0) * product.result.taps, parts[is_summed].prod(axis=0)
    cycles, combined_bytes = combining(target, outputs, summed_parts, product.partials, grain)
    share, partial_bytes = -(-outputs // summed_parts), device_bytes(product.partials)
    accumulates = slicing.slices > 1 and sliced.result is None
    is_direct = accumulates or partial_bytes == product.result.element_bytes
    if not is_direct:
        cycles = np.where(summed_parts > 1, cycles, _map_cycles(target, outputs, 1, product.partials, product.dtype))
    flows = (_flow(product, side, parts, *receipt) for side, receipt in enumerate(receipts))
    cycles += exchange_cycles(target, received_bytes, sent_bytes, flows) + target.tile.compute_set_cycles
    cycles += product.primitive.tile_cycles(target, (product.dtype, product.partials), lengths)
    cycles *= slicing.slices
    buffer_bytes = received_bytes + product.primitive.scratch_bytes(target, product.dtype, lengths)
    temporary_bytes = np.maximum(buffer_bytes, combined_bytes) + outputs * partial_bytes * (
        (summed_parts > 1) | (not is_direct)
    )
    if accumulates:
        cycles += (slicing.slices - 1) * _map_cycles(target, share, 2, product.partials, product.partials)
        temporary_bytes += 2 * share * partial_bytes
    lasting_bytes += share * product.result.element_bytes * (1 if accumulates else count)
    return Estimates(lengths, parts, cycles, temporary_bytes, lasting_bytes, weights_bytes, counts_on_layout)


def _traffic(product: Product, side: int, lengths: Ints, parts: Ints, slices: float) -> tuple[Array, ...]:
    """For one of so many slices of an operand: the bytes that a tile receives, sends and owns, and whether it may
    find its share of the operand in its own block.
    """
    operand, used = product.operands[side], parts.prod(axis=0)
    block = np.full(len(used), float(operand.element_bytes * operand.taps))
    core, sharers = block.copy(), np.ones_like(used)
    is_local = (used == operand.owners) & (operand.block is not None and slices == 1)
    for axis, length, count in zip(product.axes, lengths, parts, strict=True):
        if (own := (axis.first, axis.second)[side]) is None:
            sharers *= count
            continue
        window = axis.window if side == 0 else Sliding()
        span = length if window == Sliding() else (length - 1) * window.stride + window.extent
        block *= span
        core *= np.minimum(span, length * window.stride)
        if operand.block:
            is_local &= span >= operand.block[own]
    if operand.owned_bytes is None:
        # It is dealt out among the tiles that share each block.
        owned = np.ceil(core / operand.element_bytes / sharers) * operand.element_bytes
        return block - core / sharers, np.where(sharers > 1, owned, np.minimum(block - core, core)), owned, is_local
    received = np.maximum(block - operand.owned_bytes * is_local, 0)
    sent = np.where(is_local & (sharers == 1), np.minimum(received, operand.owned_bytes), operand.owned_bytes / slices)
    return received, sent, core, is_local


def _flow(product: Product, side: int, parts: Ints, received_bytes: Array, is_local: Array) -> Flow:
    """Tiles count along the result's axes, the last fastest, and faster still along those that are summed over."""
    operand, axes = product.operands[side], product.axes
    span, sharers, stride, used = np.ones((4, parts.shape[1]), np.int64)
    for position in sorted(range(len(axes)), key=lambda n: (axes[n].result is not None, -(axes[n].result or 0))):
        count = parts[position]
        if (axes[position].first, axes[position].second)[side] is None:
            stride = np.where(sharers == 1, used, stride)
            span, sharers = np.where(count > 1, used * count, span), sharers * count
        used = used * count
    # What is dealt out among the tiles that share it stays among those. Without sharers, only halos move.
    is_dealt = is_local | (operand.owned_bytes is None)
    # Mappings mostly keep their outer axes in order, so a block comes from as far as the two grids' sizes differ.
    drift = np.where(is_dealt, 0, operand.owners - used)
    span = np.minimum(np.maximum(span, 2) + np.maximum(-drift, 0), used)
    owners = np.where(is_dealt, span, np.minimum(span + np.maximum(drift, 0), operand.owners))
    return Flow(received_bytes, span, sharers, stride, owners)


def _map_cycles(target: Target, elements: Ints, terms: int, partials: DType, dtype: DType) -> Cycles:
    """Of the map that adds so many partial results, and stores their sum as `dtype`."""
    formula = Formula.trace(lambda first, *others: expr.cast(sum(others, first), dtype), *[partials] * terms)
    return target.tile.compute_set_cycles + Map(formula).cycles_for(target, (partials,) * terms, dtype, elements)
