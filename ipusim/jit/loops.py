"""Records maps, reductions and copies: cuts their operands into items of rows and columns, and makes their table.

Sizes, strides and literals are in the table, so equal layers, and most unequal ones, share their code.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import INT64, DType, Ints, Shape
from ipusim.jit.code import Value, bits_type
from ipusim.jit.loop_code import LANES, REDUCED_COLUMNS, Body, Form, Kind, Reduction, write_loops
from ipusim.jit.memory import spacing_of
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder, Table

#: How many terms in a row a reduction combines before it pairs their results. NumPy's pairwise sums have as many.
RUN_TERMS = 16

_ITEM_ELEMENTS = 1 << 15
# An axis that is shorter fills too few lanes, and a row with fewer terms is combined as a column is.
_FEW = 4
# With so few, a strided operand's lines of the cache are still there for the next row.
_STRIDED_COLUMNS = 128


class Stage(NamedTuple):
    body: Body
    operands: Sequence[Region]
    #: Each is a type, and a value of it.
    literals: Sequence[tuple[DType, bytes]] = ()

    def form(self, kinds: Sequence[Kind]) -> Form:
        return Form(self.body, tuple(kinds), tuple(dtype for dtype, _ in self.literals))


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
    """Combines over the leading axes of the terms' operands. The body of `results` gets that before its operands."""
    shape = terms.operands[0].shape
    if shape[len(shape) - out.ndim :] != out.shape or any(region.shape != shape for region in terms.operands):
        raise AssertionError(f"the terms of a reduction do not have the shape {out.shape} behind equal axes")
    count = math.prod(shape[: len(shape) - out.ndim])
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


def _record(recorder: Recorder, combining: Combining | None, terms: Stage, results: Stage, out: Region) -> None:
    if not out.size:
        return
    if any(region.shape != out.shape for region in results.operands):
        raise AssertionError(f"the operands of a map do not have the shape {out.shape}")
    regions, split = [*terms.operands, *results.operands, out], len(terms.operands)
    term_strides = [region.strides[0] if region.ndim > out.ndim else 0 for region in regions]
    *outer, rows, columns = _axes(regions, out.shape, 0 if combining else -1)
    count, run_terms, reduction, lane_strides, width = 1, 0, None, list(columns.strides), _ITEM_ELEMENTS
    if combining:
        function, identity, dtype, along_rows, run_terms = combining
        count, width = regions[0].shape[0], REDUCED_COLUMNS
        reduction = Reduction(function, identity, dtype, along_rows, count > run_terms * (LANES if along_rows else 1))
        if along_rows:
            lane_strides[:split], width = term_strides[:split], min(max(_ITEM_ELEMENTS // count, 1), width)
    kinds = [(region.dtype, spacing_of(stride)) for region, stride in zip(regions, lane_strides, strict=True)]
    recipe = write_loops, reduction, terms.form(kinds[:split]), results.form(kinds[split:-1]), kinds[-1]

    is_strided = rows.size > 1 and any(spacing == "strided" for _, spacing in kinds)
    width = min(columns.size, width, _STRIDED_COLUMNS if is_strided else width)
    items = _items(regions, outer, rows, columns, max(_ITEM_ELEMENTS // (count * width), 1), width)
    literals = np.frombuffer(b"".join(bits.ljust(8, b"\0") for _, bits in (*terms.literals, *results.literals)), INT64)
    head = [count, run_terms, *literals.tolist()]
    head += [stride for strides in zip(term_strides, rows.strides, columns.strides, strict=True) for stride in strides]
    table, cycles = Table([items], head), out.size * count * len(regions) // 4
    recorder.compiled((recipe, tuple(head)), recipe, table, regions[:-1], out, len(items), cycles)


class _Axis(NamedTuple):
    size: int
    #: One for each operand.
    strides: Sequence[int]


def _axes(regions: Sequence[Region], shape: Shape, leader: int) -> list[_Axis]:
    """The fewest axes that describe all operands, in the order of one's memory. The last two are rows and columns."""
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
