"""The levels of a reduction: each tile combines what it holds, and a tree of tiles combines those partials."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints, Shape, bytes_of, compute_type
from ipusim.eager.graph import Graph
from ipusim.ir.tensor import Tensor
from ipusim.kernels.elementwise import lanes
from ipusim.kernels.reduce import Reduce, fan_in_of, identity, reduce_cycles
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes, strides_of
from ipusim.layout.mappings import blocked, ceil_div, subdivide
from ipusim.layout.memo import memo
from ipusim.layout.regions import meet
from ipusim.layout.steps import Broadcast
from ipusim.planning.grids import combining
from ipusim.scheduler.costs.flows import Flow
from ipusim.scheduler.costs.steps import exchange_cycles

# A mapping that cuts the reduced axes into more kinds of piece than this is first exchanged into a regular one.
_MAX_KINDS = 32


class Run(NamedTuple):
    """Equal blocks along an axis: `number` blocks of `length`, from block `first` and element `start`."""

    first: int
    start: int
    number: int
    length: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.number * self.length)

    @property
    def blocks(self) -> slice:
        return slice(self.first, self.first + self.number)

    @property
    def shape(self) -> tuple[int, int]:
        return self.number, self.length


class _Cells(NamedTuple):
    """How a mapping cuts the reduced axes. `partials` maps one partial for each cell and output."""

    counts: Shape
    runs: tuple[tuple[Run, ...], ...]
    partials: Boxes
    is_regular: bool


def reduce_into(graph: Graph, result: Tensor, x: Tensor, operation: str, axes: Shape) -> None:
    """Reduces a tensor, where it lies if it can. It has elements, and more than one for each output."""
    cuts = _group_cuts(x.shape, axes)
    table = _refined(graph.mappings.of_view(x.view), cuts)
    strides = strides_of(x.shape)
    reduced = [
        position
        for position, stride in enumerate(strides_of(table.dims))
        if any(strides[axis] <= stride < strides[axis] * x.shape[axis] for axis in axes)
    ]
    order = reduced + [axis for axis in range(len(table.dims)) if axis not in reduced]
    along_rows = len(table.dims) - 1 in reduced
    x = x.reshape(table.dims).transpose(order)
    cells = _cells(table.permute(order), len(reduced))
    if not cells.is_regular or any(isinstance(step, Broadcast) for part in x.view.parts for step in part.steps):
        x, reduced = x.reshape(-1, result.size), [0]
        cells = _cells(_by_rows(graph, x), 1)
    slots, terms = math.prod(cells.counts), x.size // result.size
    if slots > 1 and _is_quicker_by_rows(graph, x, result.size, slots):
        boxes, rows = blocked((result.size,), (1,)), x.reshape(terms, *result.shape)
        vertices = Vertices(Reduce(operation, along_rows=True), result.shape, boxes, (rows.view,), (result.view,))
        graph.launch(f"{operation} of whole rows", vertices)
        return
    if slots * result.size < x.size:
        partials = result if slots == 1 else _partials(x, (slots, result.size))
        graph.mappings.suggest(partials.view, cells.partials)
        outputs = partials.reshape(cells.counts + x.shape[len(reduced) :])
        graph.launch(f"{operation} on each tile", *_on_tile(graph, x, outputs, cells, Reduce(operation, along_rows)))
        x = partials
    if slots > 1:
        combine_into(graph, result, x.reshape(slots, result.size), operation)


def _is_quicker_by_rows(graph: Graph, x: Tensor, outputs: int, slots: int) -> bool:
    """Whether to send all the terms of each output to one tile, in place of a tree."""
    target, storage, one, terms = graph.target, x.view.storage, np.ones(1, np.int64), x.size // outputs
    if outputs > target.tiles or terms == slots or graph.options["spread"]:
        return False
    row_bytes = one * float(bytes_of(terms, storage))
    gathered = exchange_cycles(target, row_bytes, 0.0, [Flow(row_bytes, one * outputs, owners=outputs * slots)])
    gathered += reduce_cycles(target, storage, one, terms, along_rows=True)
    tree = reduce_cycles(target, storage, one, terms // slots, along_rows=True)
    return bool(gathered < tree + combining(target, one, one * slots, compute_type(storage))[0])


def combine_into(graph: Graph, result: Tensor, partials: Tensor, operation: str) -> None:
    """Combines partials along their first axis. The tiles that hold an output's partials share the work."""
    partials = partials.reshape(-1, result.size)
    while (slots := partials.shape[0]) > 1:
        holders = graph.mappings.of_view(partials.view)
        if holders.volumes.sum() < partials.size:
            # Padding is on no tile, but the outputs that it goes into must be.
            holders = _by_rows(graph, partials)
        fan_in = fan_in_of(graph.target, slots, int(holders.volumes.max()))
        chunks = ceil_div(slots, fan_in)
        grain = 1 if graph.options["spread"] else lanes(graph.target, partials.view.storage)
        boxes = _tree_mapping(holders, slots, fan_in, grain)
        terms = partials.pad([(0, chunks * fan_in - slots), (0, 0)], identity(operation, partials.dtype))
        terms = terms.reshape(chunks, fan_in, result.size).transpose(1, 0, 2)
        partials = result.reshape(1, -1) if chunks == 1 else _partials(partials, (chunks, result.size))
        # In the result's own shape, a map that is fused into this level keeps its broadcast operands as views.
        shape = result.shape if chunks == 1 else partials.shape
        inputs, outputs = (terms.reshape(fan_in, *shape).view,), (partials.reshape(shape).view,)
        graph.launch(f"{operation} across tiles", Vertices(Reduce(operation), shape, boxes, inputs, outputs))


def _partials(x: Tensor, shape: Shape) -> Tensor:
    name = f"{x.graph.scope_name} partials"
    return x.graph.new(shape, compute_type(x.dtype), name, wide=True)


def _group_cuts(shape: Shape, axes: Shape) -> Shape:
    """The strides at which a reduced axis meets a kept one."""
    real = [axis for axis, size in enumerate(shape) if size > 1]
    return tuple(strides_of(shape)[a] for a, b in itertools.pairwise(real) if (a in axes) != (b in axes))


@memo
def _refined(table: Boxes, cuts: Shape) -> Boxes:
    return table.simplify().refine(cuts)


def _by_rows(graph: Graph, x: Tensor) -> Boxes:
    """A regular mapping of (terms, outputs), in which an output's terms are neighbours."""
    label, start, stop = graph.mappings.linear(x.shape[::-1], x.view.storage).corners(x.shape[::-1])
    return Boxes.of(x.shape, label, start[::-1], stop[::-1])


@memo
def _cells(table: Boxes, reduced: int) -> _Cells:
    """The table's first axes are the reduced ones."""
    start, stop = table.start.copy(), table.stop.copy()
    counts, runs = [], []
    for axis in range(reduced):
        edges = np.unique(np.concatenate([start[axis], stop[axis]]), return_counts=True)[0]
        start[axis], stop[axis] = np.searchsorted(edges, start[axis]), np.searchsorted(edges, stop[axis])
        counts.append(len(edges) - 1)
        runs.append(tuple(_equal_runs(edges)))
    partials = Boxes.of((*counts, *table.dims[reduced:]), table.label, start, stop)
    # A box that other boxes' edges cut up would give several partials for each output.
    fewest = (stop - start)[reduced:].prod(axis=0).sum()
    is_regular = (
        table.volumes.sum() == table.size
        and math.prod(map(len, runs)) <= _MAX_KINDS
        and partials.size <= 2 * fewest + _MAX_KINDS
    )
    return _Cells(tuple(counts), tuple(runs), partials, bool(is_regular))


def _equal_runs(edges: Ints) -> Iterator[Run]:
    lengths = np.diff(edges)
    firsts = [*np.flatnonzero(np.diff(lengths, prepend=0)).tolist(), len(lengths)]
    for first, after in itertools.pairwise(firsts[: _MAX_KINDS + 2]):
        yield Run(first, int(edges[first]), after - first, int(lengths[first]))


def _on_tile(graph: Graph, x: Tensor, partials: Tensor, cells: _Cells, kernel: Reduce) -> Iterator[Vertices]:
    reduced = len(cells.counts)
    order = [*range(1, 2 * reduced, 2), *range(0, 2 * reduced, 2), *range(2 * reduced, x.ndim + reduced)]
    for runs in itertools.product(*cells.runs):
        terms = x[tuple(run.span for run in runs)]
        terms = terms.reshape([size for run in runs for size in run.shape] + list(x.shape[reduced:]))
        out = partials[tuple(run.blocks for run in runs)]
        yield Vertices(kernel, out.shape, graph.mappings.of_view(out.view), (terms.transpose(order).view,), (out.view,))


@memo
def _tree_mapping(holders: Boxes, slots: int, fan_in: int, grain: int) -> Boxes:
    """Where each chunk of `fan_in` partials is combined: the holder of its `j`th partial takes the `j`th piece."""
    holders = holders.flatten(holders.size, holders.size // slots).unroll(0)
    leaders = holders.take(holders.start[0] % fan_in == 0)
    pieces, number = subdivide(leaders, min(fan_in, ceil_div(int(leaders.volumes.max()), grain)))
    corner = pieces.start.copy()
    corner[0] += number % np.minimum(slots - corner[0], fan_in)
    probes, owners = meet(Boxes(pieces.dims, np.arange(len(pieces)), corner, corner + 1), holders)
    tiles = np.empty(len(pieces), np.int64)
    tiles[probes.label] = owners.label
    chunk = pieces.start[0] // fan_in
    return pieces.relabel(tiles).splice(slice(0, 1), (ceil_div(slots, fan_in),), (chunk,), (chunk + 1,))
