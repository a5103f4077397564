"""Standard tile mappings: tables that give each element of a tensor one tile."""

import math

import numpy as np

from ipusim.dtypes import Array, Ints, Shape
from ipusim.layout.boxes import Boxes, column, ranges, strides_of
from ipusim.layout.memo import memo
from ipusim.layout.regions import elements

# How much fuller the fullest tile may get for the sake of whole rows.
_SNAP_SLACK = 1.25
_EVEN_SLACK = 1.1


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@memo
def blocked(shape: Shape, block: Shape, order: Shape | None = None) -> Boxes:
    """A grid of equal blocks, short at the far edges. Tiles count along the axes in `order`, the last fastest."""
    order = order or tuple(range(len(shape)))
    counts = [ceil_div(shape[axis], max(block[axis], 1)) for axis in order]
    cells = np.indices(counts, np.int64).reshape(len(shape), math.prod(counts))
    start = cells[np.argsort(order).astype(np.int64)] * column(block)
    return Boxes.of(shape, np.arange(cells.shape[1]), start, np.minimum(start + column(block), column(shape)))


@memo
def linear(shape: Shape, tiles: int, grain: int, least: int) -> Boxes:
    """One interval for each tile, of at least `least` elements and in multiples of `grain`.

    Short rows stay whole and long ones are cut alike, where that costs little balance: a reduction then finds
    few, regular pieces.
    """
    size = math.prod(shape)
    if size == 0:
        return Boxes.whole(shape)
    share = round_up(max(ceil_div(size, tiles), least), grain)
    rows = (size, *strides_of(shape)[:-1])
    short = next((row for row in rows if round_up(share, row) <= _SNAP_SLACK * share), None)
    long = min((row for row in rows if row > (short or 0)), default=size)
    if pieces := tiles // (size // long):
        piece = round_up(max(share, ceil_div(long, pieces)), short or grain)
        if piece <= (_SNAP_SLACK if short else 2) * share:
            return blocked((size // long, long), (1, piece))
    return blocked((size,), (round_up(share, short or long),))


def from_owners(owners: Array) -> Boxes:
    """The table for an array that holds each element's tile."""
    flat = owners.reshape(-1).astype(np.int64)
    start = np.flatnonzero(np.diff(flat, prepend=-1))
    return Boxes.of((flat.size,), flat[start], start[None], np.append(start, flat.size)[None, 1:])


def to_owners(table: Boxes) -> Ints:
    """Each element's tile, flat; -1 where the table has none."""
    strides = np.broadcast_to(column(strides_of(table.dims)), table.start.shape)
    box, offset = elements(table.stop - table.start, (table.start * strides).sum(axis=0), strides)
    owners = np.full(table.size, -1)
    owners[offset] = table.label[box]
    return owners


@memo
def piece_shape(lengths: Shape, pieces: int) -> Shape:
    """The smallest block that cuts a box into at most so many pieces. Cutting outer axes, which keeps rows long,
    wins where it is nearly as even.
    """
    if not lengths:
        return ()
    options = sorted({ceil_div(lengths[0], parts) for parts in range(1, min(pieces, lengths[0]) + 1)})
    blocks = [(length, *piece_shape(lengths[1:], pieces // ceil_div(lengths[0], length))) for length in options]
    smallest = min(map(math.prod, blocks))
    return next(block for block in blocks if math.prod(block) <= _EVEN_SLACK * smallest)


def subdivide(table: Boxes, pieces: int) -> tuple[Boxes, Ints]:
    """Cuts each box into at most so many pieces. Returns them, and the number of each within its box."""
    number = np.zeros(len(table), np.int64)
    longest = (table.stop - table.start).max(axis=1, initial=1).tolist()
    for axis, length in enumerate(piece_shape(tuple(longest), pieces)):
        if length < longest[axis]:
            counts = -(-(table.stop[axis] - table.start[axis]) // length)
            rows, position = ranges(np.zeros_like(counts), counts)
            table, number = table.take(rows), number[rows] * ceil_div(longest[axis], length) + position
            table.start[axis] += position * length
            table.stop[axis] = np.minimum(table.stop[axis], table.start[axis] + length)
    return table, number


@memo
def one_piece(table: Boxes, number: int, pieces: int) -> Boxes:
    """The pieces with one number, of those that `subdivide` gives."""
    longest = (table.stop - table.start).max(axis=1, initial=1).tolist()
    lengths = piece_shape(tuple(longest), pieces)
    counts = tuple(map(ceil_div, longest, lengths))
    if number >= math.prod(counts):
        return table.take(np.arange(0))
    start = table.start + column(map(int, np.unravel_index(number, counts))) * column(lengths)
    return Boxes.of(table.dims, table.label, start, np.minimum(table.stop, start + column(lengths)))


@memo
def shared_out(need: Boxes) -> Boxes:
    """Deals each box out among the tiles that all need it. Needs that are equal or disjoint give a mapping."""
    if not len(need):
        return need
    corner = (need.start * column(strides_of(need.dims))).sum(axis=0)
    order = np.argsort(corner, kind="stable")
    _, first, sharers = np.unique(corner[order], return_index=True, return_counts=True)
    pieces, number = subdivide(need.take(order[first]).relabel(first), int(sharers.min()))
    return pieces.relabel(need.label[order][pieces.label + number])
