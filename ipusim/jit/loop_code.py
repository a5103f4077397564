"""The code of maps and reductions: one nest of loops, over the items of a table, their rows, and a row's vectors.

The table has the number of terms and of those in a run, the literals, and each operand's strides between terms, rows
and columns. Its list has each item's numbers of rows and columns, and where that starts in each operand.

A reduction's order depends only on its number of terms. Those of a run are combined one after another, and the runs'
results in pairs. Along a row, each lane does that for its own terms, and then the halves of the vector are combined.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ipusim.dtypes import INT64, DType
from ipusim.jit import memory
from ipusim.jit.code import Code, Pointer, Value
from ipusim.jit.conversions import converted, decoded, encoded, memory_type
from ipusim.jit.routines import Table

#: The same on every host, which splits them into its own vectors. As float32 they are a line of the cache.
LANES = 16
#: The most columns in an item of a reduction, whose results wait on the stack.
REDUCED_COLUMNS = 256
# The depth of the tree in which runs are paired. It is enough for the largest tensor.
_LEVELS = 42

#: Takes a vector of each operand, the literals, and the number of a reduction's term. It must be hashable.
Body = Callable[[list[Value], list[Value], Value], Value]
Kind = tuple[DType, memory.Spacing]


class Form(NamedTuple):
    """What the code of a loop's body depends on."""

    body: Body
    operands: tuple[Kind, ...]
    literals: tuple[DType, ...]


class Reduction(NamedTuple):
    function: Callable[[Value, Value], Value]
    identity: float
    dtype: DType
    #: Whether an output's terms share the lanes of a vector.
    along_rows: bool
    #: Whether there is more than one run.
    is_long: bool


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
        return self.first + (position if self.spacing == "dense" else position * stride)

    def load(self, position: Value, stride: Value, count: Value) -> Value:
        return decoded(memory.load(self.at(position, stride), self.spacing, stride, count, LANES), self.dtype)


def write_loops(code: Code, reduction: Reduction | None, terms: Form, results: Form, out: Kind) -> None:
    kinds, split = [*terms.operands, *results.operands, out], len(terms.operands)
    (items,), numbers = Table.read(code, 1)
    literals = [
        decoded((numbers + number).view(memory_type(dtype)).load(), dtype).splat(LANES)
        for number, dtype in enumerate((*terms.literals, *results.literals), 2)
    ]
    strides = numbers + (2 + len(literals))
    operands = [
        _Operand(code.buffer(n, memory_type(dtype)), dtype, spacing, *(strides[3 * n + each] for each in range(3)))
        for n, (dtype, spacing) in enumerate(kinds)
    ]
    reducer = reduction and _Reducer(code, numbers, reduction, terms.body, literals[: len(terms.literals)])
    with code.loop(code.first, code.last) as item:
        block = items + item.index * (2 + len(kinds))
        rows, columns = block[0], block[1]
        operands = [operand.moved(block[number]) for number, operand in enumerate(operands, 2)]
        with code.loop(0, rows) as row:
            *operands, result = (operand.moved(row.index * operand.row_stride) for operand in operands)
            if reducer:
                operands = [reducer.totals(operands[:split], columns), *operands[split:]]
            with code.loop(0, columns, LANES) as column:
                count = (columns - column.index).at_most(LANES)
                values = [operand.load(column.index, operand.column_stride, count) for operand in operands]
                value = encoded(results.body(values, literals[len(terms.literals) :], code.index(0)), result.dtype)
                first = result.at(column.index, result.column_stride)
                memory.store(value, first, result.spacing, result.column_stride, count)


@dataclass(frozen=True)
class _Reducer:
    code: Code
    #: The table's.
    numbers: Pointer
    reduction: Reduction
    body: Body
    literals: list[Value]

    @property
    def _identity(self) -> Value:
        return self.code.constant(self.reduction.identity, self.reduction.dtype, LANES)

    def totals(self, operands: list[_Operand], columns: Value) -> _Operand:
        """Reduces one row of an item, onto the stack."""
        room = (self._along if self.reduction.along_rows else self._across)(operands, columns, self.numbers[0])
        return _Operand(room, self.reduction.dtype, "dense", *[self.code.index(1)] * 3)

    def _across(self, operands: list[_Operand], columns: Value, terms: Value) -> Pointer:
        def vector(term: Value, column: Value) -> Value:
            count = (columns - column).at_most(LANES)
            values = [x.moved(term * x.term_stride).load(column, x.column_stride, count) for x in operands]
            return converted(self.body(values, self.literals, term), self.reduction.dtype)

        return self._in_order(vector, terms, columns)

    def _along(self, operands: list[_Operand], columns: Value, terms: Value) -> Pointer:
        code, dtype = self.code, self.reduction.dtype
        totals = code.local(memory_type(dtype), REDUCED_COLUMNS)
        with code.loop(0, columns) as column:
            row = [operand.moved(column.index * operand.column_stride) for operand in operands]

            def vector(number: Value, _: Value) -> Value:
                first = number * LANES
                count = (terms - first).at_most(LANES)
                values = [operand.load(first, operand.term_stride, count) for operand in row]
                value = converted(self.body(values, self.literals, first + code.iota(LANES, INT64)), dtype)
                return memory.lanes_below(count, LANES).select(value, self._identity)

            total = decoded(self._in_order(vector, (terms + (LANES - 1)) / LANES, None).load(LANES), dtype)
            while half := total.lanes // 2:
                total = self.reduction.function(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
            (totals + column.index).store(encoded(total, dtype))
        return totals

    def _in_order(self, term: Callable[[Value, Value], Value], count: Value, columns: Value | None) -> Pointer:
        """Combines so many terms for each column, or for one vector. Runs' results are stacked, and joined in pairs."""
        code, dtype, combine = self.code, self.reduction.dtype, self.reduction.function
        room, run_terms = LANES if columns is None else REDUCED_COLUMNS, self.numbers[1]
        stack = code.local(memory_type(dtype), room * (_LEVELS if self.reduction.is_long else 1))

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

        if not self.reduction.is_long:
            fill(stack, functools.partial(run, 0, count))
            return stack
        with code.loop(0, count, run_terms, carried=[code.index(0), code.index(1)]) as runs:
            (depth, number), last = runs.carried, (runs.index + run_terms).at_most(count)
            fill(stack + depth * room, functools.partial(run, runs.index, last))
            # After run number n, as many pairs are complete as n has trailing zeros.
            bottom = last.equals(count).select(0, depth - ((number & -number) - 1).intrinsic("ctpop"))
            with code.loop(bottom, depth) as pair:
                level = stack + (depth + bottom - pair.index - 1) * room
                fill(level, functools.partial(joined, level))
            runs.carried = [bottom + 1, number + 1]
        return stack
