"""Maps, reductions and copies: one nest of loops, over rows of vectors.

The code depends on the arithmetic, the types and how each operand's lanes are spaced. Sizes, strides and literals come
from a table, so that equal layers, and most unequal ones, share it. Each item of the table is a block of rows and columns.

The order of a reduction depends only on its number of terms. Runs of `RUN_TERMS` are combined one after another, and
the runs' results in pairs. Along a row, each of `LANES` lanes does that for its own terms, and the lanes are then halved.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import INT64, DType, Ints, Shape
from ipusim.jit import memory
from ipusim.jit.code import Code, Pointer, Value, bits_type
from ipusim.jit.conversions import converted, decoded, encoded, memory_type
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder

#: On every host, which splits them into its own vectors. As float32 they are a line of the cache.
LANES = 16
RUN_TERMS = 16

_ITEM_ELEMENTS = 1 << 15
# An axis that is shorter fills too few lanes, and a row with fewer terms is combined as a column is.
_FEW = 4
# A reduction's results wait on the stack for so many columns. Strided operands use each line of the cache for several rows.
_REDUCED_COLUMNS, _STRIDED_COLUMNS = 256, 128
# Enough for the most elements that a tensor may have.
_LEVELS = 42

#: Takes an element of each operand, then the literals, then the number of a reduction's term. It must be hashable.
Body = Callable[[list[Value], list[Value], Value], Value]


class Stage(NamedTuple):
    body: Body
    operands: Sequence[Region]
    #: Each is a type, and a value of it.
    literals: Sequence[tuple[DType, bytes]] = ()


class Combining(NamedTuple):
    function: Callable[[Value, Value], Value]
    identity: float
    dtype: DType
    #: Whether an output's terms share the lanes of a vector.
    along_rows: bool = False
    run_terms: int = RUN_TERMS


def first_operand(operands: list[Value], literals: list[Value], term: Value) -> Value:
    return operands[0]


def record_map(recorder: Recorder, stage: Stage, out: Region) -> None:
    _record(recorder, None, Stage(first_operand, ()), stage, out)


def record_copy(recorder: Recorder, source: Region, out: Region) -> None:
    """It keeps every bit, unless the types differ."""
    if source.dtype == out.dtype:
        source, out = (region._replace(dtype=bits_type(out.dtype)) for region in (source, out))
    record_map(recorder, Stage(first_operand, [source]), out)


def record_reduction(recorder: Recorder, combining: Combining, terms: Stage, results: Stage, out: Region) -> None:
    """The operands of `terms` have leading axes, over which they are combined. That is the first operand of `results`."""
    count = terms.operands[0].size // out.size
    combining = combining._replace(along_rows=combining.along_rows and count >= _FEW)
    flat = [_with_one_leading_axis(recorder, region, out.shape) for region in terms.operands]
    _record(recorder, combining, terms._replace(operands=flat), results, out)


def _with_one_leading_axis(recorder: Recorder, region: Region, shape: Shape) -> Region:
    flat = (region.size // math.prod(shape), *shape)
    if found := region.reshaped(flat):
        return found
    # The copy keeps the terms together if they were.
    lead, innermost = region.ndim - len(shape), _by_stride(region)[0]
    order = [*range(lead, region.ndim), *range(lead)] if innermost < lead else list(range(region.ndim))
    copy = recorder.scratch(region.only(*order).shape, region.dtype).only(*map(order.index, range(region.ndim)))
    record_copy(recorder, region, copy)
    return _with_one_leading_axis(recorder, copy, shape)


def _by_stride(region: Region) -> list[int]:
    """The axes from the innermost in memory. Those along which it does not move come last."""
    return sorted(range(region.ndim), key=lambda a: abs(region.strides[a]) * (region.shape[a] > 1) or math.inf)


class _Form(NamedTuple):
    """What a stage's code depends on."""

    body: Body
    operands: tuple[tuple[DType, memory.Spacing], ...]
    literals: tuple[DType, ...]


def _record(recorder: Recorder, combining: Combining | None, terms: Stage, results: Stage, out: Region) -> None:
    if not out.size:
        return
    if any(region.shape != out.shape for region in results.operands):
        raise AssertionError(f"the operands of a map do not have the shape {out.shape}")
    regions = [*terms.operands, *results.operands, out]
    count = terms.operands[0].shape[0] if combining else 1
    term_strides = [region.strides[0] if region.ndim > out.ndim else 0 for region in regions]
    *outer, rows, columns = _axes(regions, out.shape, 0 if combining else -1)
    along_rows = bool(combining and combining.along_rows)
    lane_strides = [*(term_strides if along_rows else columns.strides)[: len(terms.operands)]]
    lane_strides += columns.strides[len(terms.operands) :]
    kinds = [(region.dtype, memory.spacing_of(stride)) for region, stride in zip(regions, lane_strides, strict=True)]
    first, last = (
        _Form(stage.body, tuple(operands), tuple(dtype for dtype, _ in stage.literals))
        for stage, operands in ((terms, kinds[: len(terms.operands)]), (results, kinds[len(terms.operands) : -1]))
    )
    is_long = combining is not None and count > combining.run_terms * (LANES if along_rows else 1)
    recipe = _write, combining and combining._replace(run_terms=0), is_long, first, last, kinds[-1]

    is_strided = rows.size > 1 and any(spacing == "strided" for _, spacing in kinds)
    widest = _STRIDED_COLUMNS if is_strided else _REDUCED_COLUMNS if combining else _ITEM_ELEMENTS
    width = min(columns.size, widest, max(_ITEM_ELEMENTS // count, 1) if along_rows else widest)
    items = _items(regions, outer, rows, columns, max(_ITEM_ELEMENTS // (count * width), 1), width)
    literals = [int.from_bytes(bits, "little") for _, bits in (*terms.literals, *results.literals)]
    head = [count, combining.run_terms if combining else 0, *np.array(literals, np.uint64).view(INT64).tolist()]
    head += [stride for strides in zip(term_strides, rows.strides, columns.strides, strict=True) for stride in strides]
    table, cycles = np.concatenate([head, items.reshape(-1)]), out.size * count * len(regions) // 4
    recorder.compiled((recipe, tuple(head)), recipe, table, regions[:-1], out, len(items), cycles)


class _Axis(NamedTuple):
    size: int
    #: One for each operand.
    strides: Sequence[int]


def _axes(regions: Sequence[Region], shape: Shape, leader: int) -> list[_Axis]:
    """The fewest axes that describe all the operands, in the order of one's memory. The last two are rows and columns."""
    axes: list[_Axis] = []
    every = (_Axis(size, [r.strides[a - len(shape)] for r in regions]) for a, size in enumerate(shape) if size > 1)
    for axis in sorted(every, key=lambda axis: abs(axis.strides[leader]) or math.inf):
        if axes and all(new == old * axes[-1].size for new, old in zip(axis.strides, axes[-1].strides, strict=True)):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        else:
            axes.append(axis)
    axes += [_Axis(1, [1] * len(regions))] * (2 - len(axes))

    def take(preferred: _Axis) -> _Axis:
        return axes.pop(axes.index(preferred if preferred.size >= _FEW else max(axes, key=lambda axis: axis.size)))

    columns = take(axes[0])
    apart = [number for number, stride in enumerate(columns.strides) if abs(stride) > 1]
    rows = take(min(axes, key=lambda axis: abs(axis.strides[apart[0]]) or math.inf) if apart else axes[0])
    return [*reversed(axes), rows, columns]


def _items(regions: Sequence[Region], outer: list[_Axis], rows: _Axis, columns: _Axis, height: int, width: int) -> Ints:
    """For each block: its rows, its columns, and where it starts in each operand's buffer."""
    items = np.array([[rows.size, columns.size, *(region.offset for region in regions)]], np.int64)
    for axis, step, cut in (*((axis, 1, (0, 0)) for axis in outer), (rows, height, (-1, 0)), (columns, width, (0, -1))):
        if axis.size > step:
            moves = np.arange(0, axis.size, step)[:, None] * np.array([*cut, *axis.strides])
            items = (items[:, None] + moves).reshape(-1, items.shape[1])
    np.minimum(items[:, :2], (height, width), out=items[:, :2])
    return items


class _Operand(NamedTuple):
    first: Pointer
    dtype: DType
    spacing: memory.Spacing
    term_stride: Value
    row_stride: Value
    column_stride: Value

    def moved(self, elements: Value) -> "_Operand":
        return self._replace(first=self.first + elements)

    def at(self, position: Value, stride: Value) -> Pointer:
        """The first of a vector's elements."""
        return self.first + (
            position if self.spacing == "dense" else 0 if self.spacing == "same" else position * stride
        )

    def load(self, position: Value, stride: Value, count: Value) -> Value:
        return decoded(memory.load(self.at(position, stride), self.spacing, stride, count, LANES), self.dtype)


def _write(
    code: Code,
    combining: Combining | None,
    is_long: bool,
    terms: _Form,
    results: _Form,
    out: tuple[DType, memory.Spacing],
) -> None:
    kinds, split = [*terms.operands, *results.operands, out], len(terms.operands)
    literals = [
        decoded((code.table + number).view(memory_type(dtype)).load(), dtype).splat(LANES)
        for number, dtype in enumerate((*terms.literals, *results.literals), 2)
    ]
    strides = code.table + (2 + len(literals))
    operands = [
        _Operand(code.buffer(n, memory_type(dtype)), dtype, spacing, *(strides[3 * n + each] for each in range(3)))
        for n, (dtype, spacing) in enumerate(kinds)
    ]
    reducer = combining and _Reducer(code, combining, is_long, terms.body, literals[: len(terms.literals)])
    with code.loop(code.first, code.last) as item:
        block = strides + (item.index * (2 + len(kinds)) + 3 * len(kinds))
        rows, columns = block[0], block[1]
        operands = [operand.moved(block[number]) for number, operand in enumerate(operands, 2)]
        with code.loop(0, rows) as row:
            *operands, result = (operand.moved(row.index * operand.row_stride) for operand in operands)
            totals = reducer and reducer.totals(operands[:split], columns)
            with code.loop(0, columns, LANES) as column:
                count = (columns - column.index).at_most(LANES)
                values = [decoded((totals + column.index).load(LANES), combining.dtype)] if totals and combining else []
                values += [operand.load(column.index, operand.column_stride, count) for operand in operands[split:]]
                value = encoded(results.body(values, literals[len(terms.literals) :], code.index(0)), result.dtype)
                first = result.at(column.index, result.column_stride)
                memory.store(value, first, result.spacing, result.column_stride, count)


class _Reducer:
    def __init__(self, code: Code, combining: Combining, is_long: bool, body: Body, literals: list[Value]) -> None:
        self._code, self._combining, self._is_long, self._body, self._literals = (
            code,
            combining,
            is_long,
            body,
            literals,
        )
        self._count, self._run = code.table[0], code.table[1]
        self._identity = code.constant(combining.identity, combining.dtype, LANES)

    def totals(self, operands: list[_Operand], columns: Value) -> Pointer:
        """Those of one row of a block, on the stack."""
        code, dtype = self._code, self._combining.dtype
        if not self._combining.along_rows:

            def across(term: Value, column: Value) -> Value:
                count = (columns - column).at_most(LANES)
                values = [x.moved(term * x.term_stride).load(column, x.column_stride, count) for x in operands]
                return converted(self._body(values, self._literals, term), dtype)

            return self._in_order(across, self._count, columns, _REDUCED_COLUMNS)

        totals = code.local(memory_type(dtype), _REDUCED_COLUMNS)
        (totals + (columns - 1 & -LANES)).store(encoded(self._identity, dtype))
        with code.loop(0, columns) as column:
            row = [operand.moved(column.index * operand.column_stride) for operand in operands]

            def along(vector: Value, _: Value) -> Value:
                first = vector * LANES
                count = (self._count - first).at_most(LANES)
                values = [operand.load(first, operand.term_stride, count) for operand in row]
                value = converted(self._body(values, self._literals, first + code.iota(LANES, INT64)), dtype)
                return memory.lanes_below(count, LANES).select(value, self._identity)

            total = decoded(self._in_order(along, (self._count + (LANES - 1)) / LANES, None, LANES).load(LANES), dtype)
            while half := total.lanes // 2:
                total = self._combining.function(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
            (totals + column.index).store(encoded(total, dtype))
        return totals

    def _in_order(
        self, term: Callable[[Value, Value], Value], count: Value, columns: Value | None, room: int
    ) -> Pointer:
        """Combines so many terms for each column. The results of runs are stacked, and equally large ones are joined."""
        code, dtype, combine = self._code, self._combining.dtype, self._combining.function
        stack = code.local(memory_type(dtype), room * (_LEVELS if self._is_long else 1))

        def fill(level: Pointer, vector: Callable[[Value], Value]) -> None:
            if columns is None:
                level.store(encoded(vector(code.index(0)), dtype))
                return
            with code.loop(0, columns, LANES) as column:
                (level + column.index).store(encoded(vector(column.index), dtype))

        def run(first: Value | int, last: Value, column: Value) -> Value:
            with code.loop(first, last, carried=[self._identity]) as each:
                each.carried = [combine(each.carried[0], term(each.index, column))]
            return each.carried[0]

        def joined(level: Pointer, column: Value) -> Value:
            return combine(*(decoded((level + (column + side)).load(LANES), dtype) for side in (0, room)))

        if not self._is_long:
            fill(stack, functools.partial(run, 0, count))
            return stack
        with code.loop(0, count, self._run, carried=[code.index(0), code.index(1)]) as runs:
            (depth, number), last = runs.carried, (runs.index + self._run).at_most(count)
            fill(stack + depth * room, functools.partial(run, runs.index, last))
            # After run number n, as many pairs are complete as n has trailing zeros.
            bottom = last.equals(count).select(0, depth - ((number & -number) - 1).intrinsic("ctpop"))
            with code.loop(bottom, depth) as pair:
                level = stack + (depth + bottom - pair.index - 1) * room
                fill(level, functools.partial(joined, level))
            runs.carried = [bottom + 1, number + 1]
        return stack
