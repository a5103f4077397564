"""Set operations on tables of boxes. None compares every tile with every other, and none visits elements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints
from ipusim.layout.boxes import Boxes, column, ranges, strides_of

# Up to this many pairs of boxes, comparing them all is quicker than sorting.
_FEW_PAIRS = 20_000


def align(tables: Sequence[Boxes]) -> list[Boxes]:
    """Gives tables of one tensor the same factorisation."""
    if all(table.dims == tables[0].dims for table in tables):
        return list(tables)
    tables = [table.simplify() for table in tables]
    cuts: list[int] = []
    # Losing a cut multiplies a table's boxes, so the largest tables keep theirs.
    for table in sorted(tables, key=len, reverse=True):
        cuts += [new for new in table.cuts if all(new % cut == 0 or cut % new == 0 for cut in cuts)]
    return [table.refine(cuts) for table in tables]


def stack(tables: Sequence[Boxes]) -> Boxes:
    """The boxes of all the tables, without addresses."""
    tables = align(tables)
    return Boxes(
        tables[0].dims,
        np.concatenate([table.label for table in tables]),
        np.concatenate([table.start for table in tables], axis=1),
        np.concatenate([table.stop for table in tables], axis=1),
    )


def overlay(table: Boxes) -> tuple[Boxes, Ints, Ints]:
    """Cuts the boxes under each label into disjoint cells.

    Returns the cells, and pairs of a box and a cell inside it. Each axis in turn is cut at the edges of the boxes
    that share a cell so far. Axes on which the boxes are thin go first, since they separate boxes without cutting them.
    """
    box, cell = np.arange(len(table)), table.label
    levels = []
    for axis in np.argsort((table.stop - table.start).sum(axis=1) / table.dims, kind="stable"):
        span = table.dims[axis] + 1
        ends = np.concatenate([cell * span + table.start[axis][box], cell * span + table.stop[axis][box]])
        edges, position = _ranked(ends)
        pair, cell = ranges(position[: len(box)], position[len(box) :])
        box = box[pair]
        levels.append((axis, span, edges))
    used = np.bincount(cell) > 0
    parent = np.flatnonzero(used)
    start, stop = np.empty((2, len(table.dims), len(parent)), np.int64)
    for axis, span, edges in reversed(levels):
        low, high = edges[parent], edges[parent + 1]
        parent = low // span
        start[axis], stop[axis] = low - parent * span, high - parent * span
    return Boxes(table.dims, parent, start, stop), box, (np.cumsum(used) - 1)[cell]


def _ranked(values: Ints) -> tuple[Ints, Ints]:
    """The distinct values in order, and the position of each value among them.

    Many boxes of single elements share few edges, and marking those is quicker than sorting.
    """
    if len(values) < _FEW_PAIRS or (last := int(values.max(initial=0))) > 2 * len(values):
        return np.unique(values, return_inverse=True)
    is_there = np.zeros(last + 1, bool)
    is_there[values] = True
    return np.flatnonzero(is_there), (np.cumsum(is_there) - 1)[values]


def disjoint(table: Boxes) -> Boxes:
    """The same elements under each label, each once."""
    return table if np.bincount(table.label).max(initial=0) <= 1 else overlay(table)[0]


def coalesce(table: Boxes) -> Boxes:
    """Joins disjoint boxes of one label that share a whole face."""
    strides = column(strides_of(table.dims))
    for axis in reversed(range(len(table.dims))):
        if len(table) < 2:
            break
        start, stop = table.start[axis], table.stop[axis]
        low = (table.start * strides).sum(axis=0) - start * strides[axis]
        high = (table.stop * strides).sum(axis=0) - stop * strides[axis]
        order = np.lexsort((start, high, low, table.label))
        before, after = order[:-1], order[1:]
        joined = (stop[before] == start[after]) & (table.label[before] == table.label[after])
        joined &= (low[before] == low[after]) & (high[before] == high[after])
        table = table.take(order[np.append(True, ~joined)])
        table.stop[axis] = stop[order[np.append(~joined, True)]]
    return table


def union(table: Boxes) -> Boxes:
    """The elements under each label as few disjoint boxes."""
    return coalesce(disjoint(table))


def meet(table: Boxes, parts: Boxes, *, same_label: bool = False) -> tuple[Boxes, Boxes]:
    """Cuts a table by the disjoint boxes of another.

    Returns each intersection twice, row for row: with the label and address of `table`, and with those of `parts`.
    """
    table, parts = align([table, parts])
    ours, theirs = _overlapping(table, parts, same_label)
    table, parts = table.take(ours), parts.take(theirs)
    start, stop = np.maximum(table.start, parts.start), np.minimum(table.stop, parts.stop)
    return (
        Boxes(table.dims, table.label, start, stop, table.address),
        Boxes(table.dims, parts.label, start, stop, parts.address),
    )


def _overlapping(table: Boxes, parts: Boxes, same_label: bool) -> tuple[Ints, Ints]:
    if len(table) * len(parts) <= _FEW_PAIRS or min(len(table), len(parts)) <= 4:
        touch = ((table.start[:, :, None] < parts.stop[:, None]) & (table.stop[:, :, None] > parts.start[:, None])).all(
            0
        )
        ours, theirs = np.nonzero(touch & (table.label[:, None] == parts.label) if same_label else touch)
        return ours, theirs
    if same_label:
        order = np.argsort(parts.label, kind="stable")
        first, last = (np.searchsorted(parts.label[order], table.label + side) for side in (0, 1))
        if (last - first).sum() <= 8 * (len(table) + len(parts)):
            ours, theirs = ranges(first, last)
            theirs = order[theirs]
            one, other = table.take(ours), parts.take(theirs)
            touch = ((one.start < other.stop) & (one.stop > other.start)).all(axis=0)
            return ours[touch], theirs[touch]
    both = stack([table, parts])
    cells, box, cell = overlay(both if same_label else both.relabel(0))
    is_part = box >= len(table)
    part_at = np.full(len(cells), -1)
    part_at[cell[is_part]] = box[is_part] - len(table)
    ours, theirs = box[~is_part], part_at[cell[~is_part]]
    pairs = np.unique((ours * len(parts) + theirs)[theirs >= 0], return_counts=True)[0]
    return pairs // len(parts), pairs % len(parts)


class Shared(NamedTuple):
    """`groups` has the group of each box. The other arrays have a figure for each pair of a group and a part."""

    groups: Ints
    group: Ints
    label: Ints
    part: Ints
    elements: Ints


def shared_elements(table: Boxes, parts: Boxes) -> Shared:
    """How many elements a table's boxes share with each of the disjoint boxes of another, which has the same `dims`.

    Boxes of one label that the parts cannot tell apart are counted as one group. So rows that meet columns give a
    pair for each label and column, and not for each row and column.
    """
    start, stop = table.start.copy(), table.stop.copy()
    for axis, size in enumerate(table.dims):
        edges = np.unique(np.concatenate([(0, size), parts.start[axis], parts.stop[axis]]))
        after = np.searchsorted(edges, start[axis], side="right")
        is_between = stop[axis] <= edges[after]
        start[axis, is_between], stop[axis, is_between] = edges[after[is_between] - 1], edges[after[is_between]]
    keys = np.concatenate([start, stop, table.label[None]])
    order = np.lexsort(keys)
    is_first = np.append(True, np.diff(keys[:, order]).any(axis=0))
    groups = np.empty_like(order)
    groups[order] = np.cumsum(is_first) - 1
    widened = Boxes(table.dims, table.label, start, stop).take(order[is_first])
    density = np.bincount(groups, table.volumes) / widened.volumes
    ours, theirs = meet(widened.relabel(np.arange(len(widened))), parts.relabel(np.arange(len(parts))))
    count = np.rint(ours.volumes * density[ours.label]).astype(np.int64)
    return Shared(groups, ours.label, widened.label[ours.label], theirs.label, count)


def covered(table: Boxes) -> int:
    """How many distinct elements the table holds, whatever their labels."""
    return int(disjoint(table.relabel(0)).volumes.sum())


def elements(lengths: Ints, base: Ints, strides: Ints) -> tuple[Ints, Ints]:
    """Lists strided blocks element by element. Returns the block that each belongs to, and its offset."""
    block, offset = np.arange(len(base)), base
    for length, stride in zip(lengths, strides, strict=True):
        if (length > 1).any():
            rows, position = ranges(np.zeros_like(block), length[block])
            block = block[rows]
            offset = offset[rows] + position * stride[block]
    return block, offset
