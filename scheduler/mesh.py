"""What an exchange puts on the wires of a two-dimensional mesh.

A route goes along its sender's row and then along the receiver's column. The routes of a multicast form a tree, whose
wires carry each element once. So a row's wires need to know only the outermost columns that an element goes to, and a
column's wires only the row that it comes from. Neither lists pairs of tiles.
"""

from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.layout.boxes import Boxes, ranges
from ipusim.layout.mappings import ceil_div
from ipusim.layout.memo import memo
from ipusim.layout.regions import align, overlay, shared_elements

# So many pairs of a sending row and a receiving column are held at once.
_CHUNK = 1 << 20


class MeshTraffic(NamedTuple):
    #: By direction (east, west, south, north), row and column. A wire is listed at its western or northern end.
    loads: Ints
    #: For each tile, the length of the longest route that ends there.
    hops: Ints


class _Places(NamedTuple):
    """Pairs of a cell of elements and a line of the mesh, in order of cell, with the outermost tiles on that line."""

    cell: Ints
    line: Ints
    low: Ints
    high: Ints


@memo
def mesh_traffic(mapping: Boxes, need: Boxes, tiles: int, width: int) -> MeshTraffic:
    """The loads are in elements."""
    need, mapping = align([need, mapping])
    shape = ceil_div(tiles, width), width
    # All elements of a cell go to the same tiles.
    cells, box, cell = overlay(need.relabel(0))
    receiver = need.label[box]
    row, column = np.divmod(receiver, width)
    receivers, _ = _places(cell, column, row, row, width)
    senders, counts = _senders(mapping, cells, shape)
    loads = [*_row_loads(mapping, cells, receivers, shape), *_column_loads(senders, counts, receivers, shape)]
    hops = np.zeros(tiles, np.int64)
    np.maximum.at(hops, receiver, _farthest(senders, cell, row, column))
    return MeshTraffic(np.array(loads).astype(np.int64), hops)


def _places(cell: Ints, line: Ints, low: Ints, high: Ints, lines: int) -> tuple[_Places, Ints]:
    """Joins equal pairs. Also returns where each has gone."""
    keys, position = np.unique(cell * lines + line, return_inverse=True)
    return _Places(*np.divmod(keys, lines), *_extremes(position, low, high)), position


def _extremes(group: Ints, low: Ints, high: Ints) -> tuple[Ints, Ints]:
    """The least of `low` and the greatest of `high` in each group."""
    least, greatest = np.full(group.max() + 1, low.max()), np.full(group.max() + 1, high.min())
    np.minimum.at(least, group, low)
    np.maximum.at(greatest, group, high)
    return least, greatest


def _senders(mapping: Boxes, cells: Boxes, shape: tuple[int, int]) -> tuple[_Places, Array]:
    """The rows that hold each cell, and how many of its elements each holds."""
    row, column = np.divmod(mapping.label, shape[1])
    shared = shared_elements(mapping.relabel(row), cells)
    low, high = _extremes(shared.groups, column, column)
    senders, position = _places(shared.part, shared.label, low[shared.group], high[shared.group], shape[0])
    return senders, np.bincount(position, shared.elements)


def _row_loads(mapping: Boxes, cells: Boxes, receivers: _Places, shape: tuple[int, int]) -> Array:
    low, high = _extremes(receivers.cell, receivers.line, receivers.line)
    shared = shared_elements(cells.relabel(low * shape[1] + high), mapping)
    row, column = np.divmod(mapping.label[shared.part], shape[1])
    return _line_loads(shape, row, column, *np.divmod(shared.label, shape[1]), shared.elements)


def _column_loads(senders: _Places, counts: Array, receivers: _Places, shape: tuple[int, int]) -> Array:
    first, last = (np.searchsorted(receivers.cell, senders.cell + side) for side in (0, 1))
    ends = np.flatnonzero(np.diff(np.cumsum(last - first) // _CHUNK)) + 1
    loads = np.zeros((2, *shape[::-1]))
    for chunk in np.split(np.arange(len(first)), ends):
        sender, receiver = ranges(first[chunk], last[chunk])
        column, low, high = (each[receiver] for each in receivers[1:])
        loads += _line_loads(shape[::-1], column, senders.line[chunk][sender], low, high, counts[chunk][sender])
    return loads.transpose(0, 2, 1)


def _line_loads(shape: tuple[int, ...], line: Ints, source: Ints, low: Ints, high: Ints, counts: Array) -> Array:
    """Forward and backward, for elements that spread from `source` to `low` and to `high` along their lines."""
    behind, start, ahead = (
        np.bincount(line * shape[1] + position, counts, shape[0] * shape[1]).reshape(shape)
        for position in (np.minimum(low, source), source, np.maximum(high, source))
    )
    return np.cumsum([start - ahead, behind - start], axis=2)


def _farthest(senders: _Places, cell: Ints, row: Ints, column: Ints) -> Ints:
    """How far each of these tiles is from the farthest sender of its cell, which is outermost along a diagonal."""
    hops = np.zeros_like(cell)
    for slope in (1, -1):
        least, greatest = _extremes(
            senders.cell, slope * senders.line + senders.low, slope * senders.line + senders.high
        )
        own = slope * row + column
        hops = np.maximum(hops, np.maximum(own - least[cell], greatest[cell] - own))
    return hops
