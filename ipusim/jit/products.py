"""Matmuls and convolutions: for each group, out[row, column] is the sum of a[row, k] · b[column, k] over some parts of k.

A part is summed in the order of k, with fused multiply-adds, from zero, and is then rounded to the partials' type. So
no bit depends on how rows and columns are blocked, or on which of the two lie along the lanes.

Both factors are first packed into panels of a few lines, in which the elements of one k are neighbours. Tables of offsets
say where the elements lie, so the same code packs a transposed matrix or the patches of a convolution.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import FLOAT16, DType, Ints, compute_type
from ipusim.jit import llvm
from ipusim.jit.code import Code, Pointer, Value
from ipusim.jit.conversions import converted, decoded, encoded, memory_type
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder

# A block of results is so many vectors wide, and fills three quarters of the registers.
_VECTORS = 2
# Panels that an item goes over again and again should stay in the host's second cache, and all items' in its third.
_NEAR_BYTES, _FAR_BYTES = 1 << 18, 1 << 22
_ITEM_PRODUCTS, _ITEM_ELEMENTS = 1 << 21, 1 << 15
# To store one result by itself, as a number of multiply-adds in a vector's lanes.
_SCATTER_COST = 24


class Factor(NamedTuple):
    """The region's axes are one of groups, so many of lines, and then those of k."""

    region: Region
    line_axes: int

    @property
    def lines(self) -> int:
        return math.prod(self.region.shape[1 : 1 + self.line_axes])


class Parts(NamedTuple):
    """How k is cut. A part is a box of these lengths along the axes of k, and they are numbered in order."""

    sizes: tuple[int, ...]
    lengths: tuple[int, ...]
    #: The type that each part's sum is rounded to.
    dtype: DType
    #: How many parts in a row are then added up, in order, for each result that is stored.
    together: int = 1

    def numbers(self) -> Ints:
        """The part of each k."""
        found = np.zeros(1, np.int64)
        for size, length in zip(self.sizes, self.lengths, strict=True):
            found = (found[:, None] * -(-size // length) + np.arange(size) // length).reshape(-1)
        return found


def record_product(recorder: Recorder, a: Factor, b: Factor, parts: Parts, out: Region) -> None:
    """The axes of `out` are the group, the lines of `a`, those of `b`, and then any that number the stored results."""
    dtype, first, second = compute_type(parts.dtype), 1 + a.line_axes, 1 + a.line_axes + b.line_axes
    lanes, numbers = max(llvm.host().vector_bytes // dtype.itemsize, 1), parts.numbers()
    order, ends = np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))
    groups, rows, columns, results = (
        out.offsets(slice(*axes)) for axes in ((0, 1), (1, first), (first, second), (second, None))
    )
    shapes = {(len(groups), len(rows), len(columns), len(results), len(order))}
    shapes |= {
        (
            x.region.shape[0],
            a.lines,
            b.lines,
            -(-len(ends) // parts.together),
            x.region.size // x.region.shape[0] // x.lines,
        )
        for x in (a, b)
    }
    if len(shapes) > 1:
        raise AssertionError(f"the operands of a product do not agree: {shapes}")
    width, terms = _VECTORS * lanes, len(order) / len(results)
    if _cost(columns, rows, width, terms) < _cost(rows, columns, width, terms):
        a, b, rows, columns = b, a, columns, rows
    height = _height(len(rows))
    # A decoder's token takes as long as its weights take to arrive, so those stay half as large.
    stored = FLOAT16 if b.region.dtype == FLOAT16 and llvm.host().converts_float16 else dtype
    cut = parts.sizes, parts.lengths
    left = _packed(recorder, a, order, _order_name(order, cut), height, dtype)
    right = _packed(recorder, b, order, _order_name(order, cut), width, stored)

    items = _items(left, right)
    tables = [
        items.reshape(-1),
        [0, *ends],
        results,
        out.offset + groups,
        rows,
        _padded(columns, width),
        _are_dense(columns, width),
    ]
    head = [len(order), len(ends), parts.together, left.shape[1], right.shape[1], len(rows), len(columns)]
    recipe = _multiply, height, lanes, dtype, stored, parts.dtype, out.dtype
    cycles = left.size * right.shape[1] * _VECTORS // 2 + out.size + right.size // 4
    recorder.compiled(object(), recipe, _joined(head, tables), (left, right), out, len(items), cycles)


def _order_name(order: Ints, cut: Hashable) -> Hashable:
    """Programs that only cut one axis differently can share their panels."""
    return None if (np.diff(order) > 0).all() else cut


def _height(rows: int) -> int:
    return 1 if rows == 1 else llvm.host().vector_registers * 3 // 4 // _VECTORS


def _cost(rows: Ints, columns: Ints, width: int, terms: float) -> float:
    """In multiply-adds, with those of the padding. One row alone waits for each, which takes as long as four rows."""
    dense = _are_dense(columns, width)
    height = max(len(_padded(rows, _height(len(rows)))), 4)
    return float(height * len(dense) * width * terms + len(rows) * len(columns) * (1 - dense.mean()) * _SCATTER_COST)


def _padded(offsets: Ints, width: int) -> Ints:
    """A short last panel repeats its last line."""
    return offsets[np.minimum(np.arange(len(offsets) + -len(offsets) % width), len(offsets) - 1)]


def _are_dense(offsets: Ints, width: int) -> Ints:
    """For each panel, whether its lines are neighbours in memory."""
    found: Ints = (np.diff(_padded(offsets, width).reshape(-1, width)) == 1).all(axis=1).astype(np.int64)
    return found


def _joined(head: Sequence[int], tables: Sequence[Ints | Sequence[int]]) -> Ints:
    """Where each of the tables starts, then the head, and then the tables."""
    starts = np.cumsum([len(tables) + len(head), *map(len, tables[:-1])])
    return np.concatenate([starts, head, *tables])


def _parted(code: Code, tables: int, head: int) -> tuple[list[Pointer], list[Value]]:
    """What `_joined` put together."""
    return [code.table + code.table[n] for n in range(tables)], [code.table[tables + n] for n in range(head)]


def _packed(recorder: Recorder, factor: Factor, order: Ints, name: Hashable, width: int, dtype: DType) -> Region:
    """As (group, panel, k, line)."""
    source, axes = factor.region, 1 + factor.line_axes
    groups, lines = source.offset + source.offsets(slice(1)), source.offsets(slice(1, axes))
    dense = _are_dense(lines, width)
    panels = recorder.scratch((len(groups), len(dense), len(order), width), dtype, is_worth_keeping=True)
    count, step = len(groups) * len(dense), max(_ITEM_ELEMENTS // (len(order) * width), 1)
    tables = [groups, _padded(lines, width), dense, source.offsets(slice(axes, None))[order]]
    table, recipe = _joined([len(order), len(dense), count, step], tables), (_pack, source.dtype, dtype, width)
    recorder.compiled(("pack", axes, name), recipe, table, [source], panels, -(-count // step), panels.size)
    return panels


def _pack(code: Code, dtype: DType, stored: DType, width: int) -> None:
    (groups, lines, are_dense, terms), (inner, panels, count, step) = _parted(code, 4, 4)
    source, out = code.buffer(0, memory_type(dtype)), code.buffer(1, memory_type(stored))
    with code.loop(code.first * step, (code.last * step).at_most(count)) as each:
        panel, first = each.index.remainder(panels), out + each.index * inner * width
        group, offsets = source + groups[each.index / panels], lines + panel * width

        def fill(load: Callable[[Pointer], Value]) -> None:
            with code.loop(0, inner) as k:
                value = load(group + terms[k.index])
                (first + k.index * width).store(value if dtype == stored else encoded(decoded(value, dtype), stored))

        def at_once(row: Pointer) -> Value:
            return (row + offsets[0]).load(width)

        def one_by_one(row: Pointer) -> Value:
            return code.vector([row[offsets[line]] for line in range(width)])

        code.branch(are_dense[panel].differs(0), lambda: fill(at_once), lambda: fill(one_by_one))


def _items(left: Region, right: Region) -> Ints:
    """Each is a group, and a range of panels of each factor."""
    (groups, downs, inner, height), (_, acrosses, _, width) = left.shape, right.shape
    across = min(max(_NEAR_BYTES // (inner * width * right.dtype.itemsize), 1), acrosses)
    across = -(-acrosses // -(-acrosses // across))
    down = max(_ITEM_PRODUCTS // (inner * height * width * across), 1)
    group, top, first = np.indices((groups, -(-downs // down), -(-acrosses // across))).reshape(3, -1)
    top, first = top * down, first * across
    order = np.lexsort((top, first, top * inner * height * left.dtype.itemsize // _FAR_BYTES, group))
    return np.stack([group, top, np.minimum(top + down, downs), first, np.minimum(first + across, acrosses)], 1)[order]


def _multiply(
    code: Code, height: int, lanes: int, dtype: DType, stored: DType, partials: DType, out_type: DType
) -> None:
    width, total_type = _VECTORS * lanes, compute_type(partials)
    (items, ends, results, groups, rows, columns, are_dense), head = _parted(code, 7, 7)
    inner, parts, together, downs, acrosses, row_count, column_count = head
    lefts, rights, out = (
        code.buffer(0, dtype),
        code.buffer(1, memory_type(stored)),
        code.buffer(2, memory_type(out_type)),
    )
    totals, line = code.local(total_type, height * width), code.local(out.dtype, width)
    places = range(0, height * width, lanes)

    def add_part(left: Pointer, right: Pointer, part: Value) -> None:
        with code.loop(ends[part], ends[part + 1], carried=[code.constant(0, dtype, lanes)] * len(places)) as k:
            a, b = left + k.index * height, right + k.index * width
            vectors = [decoded((b + first).load(lanes), stored) for first in range(0, width, lanes)]
            sums, k.carried = iter(k.carried), []
            for row in range(height):
                factor = a[row].splat(lanes)
                k.carried += [factor.fma(x, next(sums)) for x in vectors]
        for place, value in zip(places, k.carried, strict=True):
            (totals + place).store((totals + place).load(lanes) + converted(value, partials))

    def store(first: Pointer, down: Value, across: Value) -> None:
        offsets, count = columns + across * width, (column_count - across * width).at_most(width)
        with code.loop(0, (row_count - down * height).at_most(height)) as row:
            start = first + rows[down * height + row.index]
            value = encoded((totals + row.index * width).load(width), out_type)

            def one_by_one() -> None:
                line.store(value)
                with code.loop(0, count) as column:
                    (start + offsets[column.index]).store(line[column.index])

            code.branch(are_dense[across].differs(0), lambda: (start + offsets[0]).store(value), one_by_one)

    with code.loop(code.first, code.last) as item:
        group, top, bottom, first, last = (items[item.index * 5 + field] for field in range(5))
        with code.loop(top, bottom) as down, code.loop(first, last) as across:
            left = lefts + (group * downs + down.index) * inner * height
            right = rights + (group * acrosses + across.index) * inner * width
            with code.loop(0, parts, together, carried=[code.index(0)]) as run:
                for place in places:
                    (totals + place).store(code.constant(-0.0, total_type, lanes))
                with code.loop(run.index, (run.index + together).at_most(parts)) as part:
                    add_part(left, right, part.index)
                store(out + (groups[group] + results[run.carried[0]]), down.index, across.index)
                run.carried = [run.carried[0] + 1]
