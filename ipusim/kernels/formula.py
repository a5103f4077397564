"""A formula: an expression flattened into instructions, which can be run, priced and compared."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import BOOL, FLOAT16, FLOAT32, INT64, DType, compute_type, is_float
from ipusim.errors import Error
from ipusim.jit.code import Value
from ipusim.jit.conversions import converted
from ipusim.jit.loops import Stage
from ipusim.jit.regions import Region
from ipusim.kernels.expr import Expr
from ipusim.kernels.functions import FUNCTIONS
from ipusim.kernels.rates import function_cycles, instruction_cycles, is_integer
from ipusim.kernels.rounding import IEEE, Rounder, Rounding
from ipusim.targets import Target

ExprFunction = Callable[..., Expr]


class Instruction(NamedTuple):
    """An `Expr` whose arguments are the numbers of earlier instructions."""

    function: str
    dtype: DType
    arguments: tuple[int, ...]
    payload: int | bytes

    @property
    def number(self) -> float:
        """The value of a literal."""
        assert isinstance(self.payload, bytes)
        return float(np.frombuffer(self.payload, compute_type(self.dtype))[0])


@dataclass(frozen=True)
class Formula:
    """The last instruction is the result."""

    instructions: tuple[Instruction, ...]

    @staticmethod
    def of(result: Expr) -> Formula:
        """Flattens an expression. What it computes twice is computed once."""
        if not isinstance(result, Expr):
            raise Error(f"a map's function must return an expression of its arguments, not {result!r}")
        numbers: dict[Instruction, int] = {}
        done: dict[int, int] = {}
        pending = [result]
        while pending:
            node = pending[-1]
            if missing := [argument for argument in node.arguments if id(argument) not in done]:
                pending += reversed(missing)
                continue
            arguments = tuple(done[id(argument)] for argument in node.arguments)
            instruction = Instruction(node.function, node.dtype, arguments, node.payload)
            done[id(pending.pop())] = numbers.setdefault(instruction, len(numbers))
        return Formula(tuple(numbers))

    @staticmethod
    def trace(function: ExprFunction, *dtypes: DType) -> Formula:
        return Formula.of(function(*(Expr("input", dtype, payload=number) for number, dtype in enumerate(dtypes))))

    def expressions(self, inputs: Sequence[Expr]) -> list[Expr]:
        """Each instruction as an expression of these inputs."""
        values: list[Expr] = []
        for function, dtype, arguments, payload in self.instructions:
            operands = tuple(values[number] for number in arguments)
            values.append(inputs[int(payload)] if function == "input" else Expr(function, dtype, operands, payload))
        return values

    def __call__(self, *inputs: Expr) -> Expr:
        return self.expressions(inputs)[-1]

    def __str__(self) -> str:
        """Inputs are x0, x1 and so on. A value that is used twice gets a name."""
        uses = Counter(argument for step in self.instructions for argument in step.arguments)
        texts: list[str] = []
        named = []
        for number, (function, dtype, arguments, payload) in enumerate(self.instructions):
            if not arguments:
                texts.append(
                    str(np.frombuffer(payload, compute_type(dtype))[0]) if isinstance(payload, bytes) else f"x{payload}"
                )
                continue
            texts.append(f"{dtype if function == 'cast' else function}({', '.join(texts[each] for each in arguments)})")
            if uses[number] > 1:
                named.append(f"t{number} := {texts[-1]}; ")
                texts[-1] = f"t{number}"
        return "".join(named) + texts[-1]

    def compacted(self, *, in_order: bool = False) -> tuple[Formula, list[int]]:
        """Numbers the used inputs from 0, by first use or `in_order`. Returns the formula, and their old numbers."""
        used = [int(step.payload) for step in self.instructions if step.function == "input"]
        used = sorted(used) if in_order else used
        steps = (
            s._replace(payload=used.index(int(s.payload))) if s.function == "input" else s for s in self.instructions
        )
        return Formula(tuple(steps)), used

    @property
    def dtype(self) -> DType:
        return self.instructions[-1].dtype

    @property
    def input_types(self) -> list[DType]:
        return [step.dtype for step in self.instructions if step.function == "input"]

    @property
    def is_copy(self) -> bool:
        return self.instructions[-1].function == "input"

    @cached_property
    def narrows(self) -> bool:
        """Whether it casts to float16."""
        return any(step.function == "cast" and step.dtype == FLOAT16 for step in self.instructions)

    @property
    def operations(self) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.arguments]

    @property
    def flops(self) -> int:
        """Floating-point operations for each element, counting any function as one."""
        return sum(is_float(step.dtype) and step.function not in ("cast", "where") for step in self.operations)

    @cached_property
    def is_scalar(self) -> bool:
        """Whether it computes with integers, which a worker takes one at a time."""
        return any(map(self._takes_integers, self.operations))

    def cycles(self, target: Target, *, half: bool, in_registers: bool = False) -> float:
        """Cycles for each element. The target's figure for a function includes a load and a store, which a value that
        stays in registers is spared.
        """
        steps, total = self.operations, 0.0
        stored = None if in_registers or not steps else steps[-1]
        # Bools are packed for the store once, however many comparisons lead to them.
        comparisons = [step for step in steps if self._entries(step) == ("mask",)]
        packing = comparisons[-1] if stored and comparisons and self.dtype == BOOL else None
        for step in steps:
            dtype = INT64 if self._takes_integers(step) else FLOAT16 if half else FLOAT32
            entries = ("compare",) if step is packing else self._entries(step)
            cost = sum(function_cycles(target, name, dtype) for name in entries)
            slot = instruction_cycles(target, dtype)
            total += cost if step is stored else max(cost - 2 * slot, min(cost, slot))
        return total

    def _takes_integers(self, step: Instruction) -> bool:
        return step.function != "cast" and is_integer(self.instructions[step.arguments[-1]].dtype)

    def _entries(self, step: Instruction) -> tuple[str, ...]:
        """What prices an instruction, in the target's table of functions."""
        if step.function != "cast":
            return FUNCTIONS[step.function].priced_as
        if (source := self.instructions[step.arguments[0]].dtype) == BOOL:
            return ("select",)
        return ("cast_float" if is_float(source) and is_float(step.dtype) else "cast_integer",)

    def stage(self, operands: Sequence[Region], rounder: Rounder | None = None, out: Region | None = None) -> Stage:
        """For a loop to apply to these operands, and store in `out` or reduce. `rounder` makes every float16 value."""
        stores_half = out is not None and out.dtype == FLOAT16
        literals = [(compute_type(s.dtype), s.payload) for s in self.instructions if isinstance(s.payload, bytes)]
        steps = tuple(s._replace(payload=b"") if isinstance(s.payload, bytes) else s for s in self.instructions)
        if not rounder or not (self.narrows or stores_half):
            return Stage(_Arithmetic(steps), operands, literals)
        keys = rounder.keys(out.shape) if out else rounder.keys_of_terms(operands[0].shape)
        return Stage(_Arithmetic(steps, replace(rounder.rounding, seed=0), stores_half), [*operands, *keys], literals)


@dataclass(frozen=True)
class _Arithmetic:
    """Writes a formula's code. Formulas that differ only in their literals share it."""

    instructions: tuple[Instruction, ...]
    rounding: Rounding = IEEE
    stores_half: bool = False

    def __call__(self, operands: list[Value], literals: list[Value], term: Value) -> Value:
        values, constants = list[Value](), iter(literals)

        def to_half(value: Value) -> Value:
            return value if self.rounding.is_ieee else self.rounding.to_half(value, operands[-1:], term, len(values))

        for function, dtype, arguments, payload in self.instructions:
            taken = [values[argument] for argument in arguments]
            if isinstance(payload, bytes):
                values.append(next(constants))
            elif function == "input":
                values.append(converted(operands[payload], compute_type(dtype)))
            elif function == "cast":
                values.append(converted(to_half(taken[0]) if dtype == FLOAT16 else taken[0], dtype))
            else:
                values.append(self.rounding.bounded(function, taken, FUNCTIONS[function].write(*taken)))
        return to_half(values[-1]) if self.stores_half else values[-1]


@functools.cache
def unchanged(dtype: DType) -> Formula:
    return Formula.trace(lambda x: x, dtype)
