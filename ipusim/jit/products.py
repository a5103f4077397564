"""Matmuls and convolutions: in each group, out[row, column] sums a[row, k] · b[column, k] over some parts of k.

A part is summed in the order of k, with fused multiply-adds, from zero, and is then rounded to the partials' type. So
no bit depends on how rows and columns are blocked, or on which of the two lie along the lanes.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import FLOAT16, DType, Ints, Shape, compute_type
from ipusim.jit import llvm
from ipusim.jit.code import Code, Pointer, Value
from ipusim.jit.conversions import converted, decoded, encoded, memory_type
from ipusim.jit.panels import Packing, are_dense, padded
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder, Table
from ipusim.layout.mappings import ceil_div

# The panels that an item goes over again and again should stay in the host's second cache, and a call's in its third.
_NEAR_BYTES, _FAR_BYTES = 1 << 18, 1 << 22
_ITEM_PRODUCTS = 1 << 21
# A host starts about two multiply-adds of vectors in a cycle, and each takes four. The last is to store a lone result.
_VECTORS_PER_CYCLE, _LATENCY_CYCLES, _SCATTER_CYCLES = 2, 4, 1.5


class Factor(NamedTuple):
    """The region's axes are one of groups, so many of lines, and then those of k."""

    region: Region
    line_axes: int

    @property
    def inner(self) -> Shape:
        return self.region.shape[1 + self.line_axes :]

    @property
    def lines(self) -> Shape:
        return self.region.shape[1 : 1 + self.line_axes]


class Parts(NamedTuple):
    """How k is cut. A part is a box of these lengths along the axes of k, and they are numbered in order."""

    lengths: Shape
    #: The type that each part's sum is rounded to.
    dtype: DType
    #: How many parts in a row are then added up, in order, for each result that is stored.
    together: int = 1

    def ends(self, sizes: Shape) -> Ints:
        """With a 0 in front, how many k lie in each part and those before it."""
        sides = (np.diff([*range(0, size, length), size]) for size, length in zip(sizes, self.lengths, strict=True))
        return np.append(0, functools.reduce(np.outer, sides).cumsum())

    def order(self, sizes: Shape) -> Ints | None:
        """The k of one part after another. None if that is their own order."""
        if all(map(operator.ge, self.lengths[1:], sizes[1:])):
            return None
        parts = np.zeros(1, np.int64)
        for size, length in zip(sizes, self.lengths, strict=True):
            parts = (parts[:, None] * ceil_div(size, length) + np.arange(size) // length).reshape(-1)
        return np.argsort(parts, kind="stable")


class _Block(NamedTuple):
    """The results that are summed in registers at once."""

    height: int
    vectors: int
    lanes: int

    @staticmethod
    def of(rows: int, columns: int, dtype: DType) -> "_Block":
        """At most two vectors wide, and three quarters of the registers."""
        lanes = min(llvm.host().vector_bytes // dtype.itemsize, 1 << (columns - 1).bit_length())
        return _Block(min(rows, llvm.host().vector_registers * 3 // 8), 1 + (columns > lanes), lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class _Places(NamedTuple):
    """Offsets in the output, which add up to that of a result."""

    groups: Ints
    rows: Ints
    columns: Ints
    results: Ints

    def cycles(self, dtype: DType, inner: int) -> float:
        """Of the host. Padding takes as long as results do."""
        block = _Block.of(len(self.rows), len(self.columns), dtype)
        dense = are_dense(self.columns, block.width)
        each = max(block.height * block.vectors / _VECTORS_PER_CYCLE, _LATENCY_CYCLES)
        summing = len(self.groups) * ceil_div(len(self.rows), block.height) * len(dense) * inner * each
        return float(summing + math.prod(map(len, self)) * (1 - dense.mean()) * _SCATTER_CYCLES)


def record_product(recorder: Recorder, a: Factor, b: Factor, parts: Parts, out: Region) -> None:
    """The axes of `out` are the group, the lines of `a`, those of `b`, and then any that number the stored results."""
    dtype, first, second = compute_type(parts.dtype), 1 + a.line_axes, 1 + a.line_axes + b.line_axes
    places = _Places(*map(out.offsets, map(slice, (0, 1, first, second), (1, first, second, None))))
    order, ends, inner = parts.order(a.inner), parts.ends(a.inner), math.prod(a.inner)
    shapes = {(x.region.shape[0], *a.lines, *b.lines) for x in (a, b)}
    results = ceil_div(len(ends) - 1, parts.together)
    if shapes != {out.shape[:second]} or a.inner != b.inner or results != len(places.results):
        raise AssertionError(f"the operands of a product do not agree: {a}, {b} and {out}")
    swapped = places._replace(rows=places.columns, columns=places.rows)
    if swapped.cycles(dtype, inner) < places.cycles(dtype, inner):
        a, b, places = b, a, swapped
    block = _Block.of(len(places.rows), len(places.columns), dtype)
    # A decoder's token takes as long as its weights take to arrive, so those stay half as large.
    stored = FLOAT16 if b.region.dtype == FLOAT16 and llvm.host().converts_float16 else dtype
    # Programs that only cut one axis differently can share their panels.
    cut = None if order is None else parts.lengths
    packings = _packing(a, order, cut, block.height, dtype), _packing(b, order, cut, block.width, stored)
    recipe = _write_product, block, dtype, stored, parts.dtype, out.dtype
    for left, right, own in _pieces(recorder, *packings, places):
        items, width = _items(len(own.groups), left, right), block.width
        lists = items, ends, own.results, out.offset + own.groups, own.rows, padded(own.columns, width)
        # How many panels each group has of its own.
        downs, acrosses = (panels.shape[1] * (panels.shape[0] > 1) for panels in (left, right))
        numbers = inner, len(ends) - 1, parts.together, downs, acrosses, len(own.rows), len(own.columns)
        table, cycles = Table((*lists, are_dense(own.columns, width)), numbers), int(own.cycles(dtype, inner))
        recorder.compiled(None, recipe, table, (left, right), out, len(items), cycles)


def _pieces(recorder: Recorder, a: Packing, b: Packing, places: _Places) -> Iterator[tuple[Region, Region, _Places]]:
    """Packs some groups at a time. If even one is too large, it packs some panels of the factor that has more."""
    is_tall = a.group_bytes > b.group_bytes
    larger, smaller = (a, b) if is_tall else (b, a)
    step, span = max(_FAR_BYTES // larger.group_bytes, 1), max(_FAR_BYTES // larger.panel_bytes, 1) * larger.width
    for groups in (slice(first, first + step) for first in range(0, len(places.groups), step)):
        whole, own = smaller.record(recorder, groups, slice(0, None)), places._replace(groups=places.groups[groups])
        for lines in (slice(first, first + span) for first in range(0, len(larger.lines), span)):
            panels = larger.record(recorder, groups, lines)
            if is_tall:
                yield panels, whole, own._replace(rows=own.rows[lines])
            else:
                yield whole, panels, own._replace(columns=own.columns[lines])


def _packing(factor: Factor, order: Ints | None, cut: Shape | None, width: int, dtype: DType) -> Packing:
    region, axes, inner = factor.region, 1 + factor.line_axes, math.prod(factor.inner)
    groups, lines = region.offsets(slice(1 if region.strides[0] else 0)), region.offsets(slice(1, axes))
    if order is None and (even := region.only(*range(axes, region.ndim)).reshaped((inner,))):
        return Packing(region, groups, lines, inner, even.strides[0], (axes, cut), width, dtype)
    terms = region.offsets(slice(axes, None))
    return Packing(region, groups, lines, inner, terms if order is None else terms[order], (axes, cut), width, dtype)


def _items(groups: int, left: Region, right: Region) -> Ints:
    """Each is a group, and a range of panels of each factor."""
    (_, downs, inner, height), (_, acrosses, _, width) = left.shape, right.shape
    across = min(max(_NEAR_BYTES // (inner * width * right.dtype.itemsize), 1), acrosses)
    across = ceil_div(acrosses, ceil_div(acrosses, across))
    down = max(_ITEM_PRODUCTS // (inner * height * width * across), 1)
    group, top, first = np.indices((groups, ceil_div(downs, down), ceil_div(acrosses, across))).reshape(3, -1)
    top, first = top * down, first * across
    order = np.lexsort((top, first, top * inner * height * left.dtype.itemsize // _FAR_BYTES, group))
    return np.stack([group, top, np.minimum(top + down, downs), first, np.minimum(first + across, acrosses)], 1)[order]


def _write_product(code: Code, block: _Block, dtype: DType, stored: DType, partials: DType, out_type: DType) -> None:
    height, lanes, width = block.height, block.lanes, block.width
    (items, ends, results, groups, rows, columns, dense), numbers = Table.read(code, 7)
    inner, parts, together, downs, acrosses, row_count, column_count = (numbers[each] for each in range(7))
    lefts, rights, out = (code.buffer(n, memory_type(each)) for n, each in enumerate((dtype, stored, out_type)))
    totals, line = code.local(dtype, height * width), code.local(out.dtype, width)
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

            code.branch(dense[across].differs(0), lambda: (start + offsets[0]).store(value), one_by_one)

    with code.loop(code.first, code.last) as item:
        group, top, bottom, first, last = (items[item.index * 5 + field] for field in range(5))
        with code.loop(top, bottom) as down, code.loop(first, last) as across:
            left = lefts + (group * downs + down.index) * inner * height
            right = rights + (group * acrosses + across.index) * inner * width
            with code.loop(0, parts, together, carried=[code.index(0)]) as run:
                for place in places:
                    (totals + place).store(code.constant(-0.0, dtype, lanes))
                with code.loop(run.index, (run.index + together).at_most(parts)) as part:
                    add_part(left, right, part.index)
                store(out + (groups[group] + results[run.carried[0]]), down.index, across.index)
                run.carried = [run.carried[0] + 1]
