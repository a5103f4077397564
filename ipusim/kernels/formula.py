"""A formula: an expression flattened into instructions, which can be run, priced and compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import BOOL, FLOAT16, FLOAT32, INT64, Array, DType, compute_type, is_float
from ipusim.errors import Error
from ipusim.kernels.expr import Expr
from ipusim.kernels.functions import FUNCTIONS
from ipusim.kernels.moving import assign, converted
from ipusim.kernels.rates import function_cycles, instruction_cycles, is_integer
from ipusim.kernels.rounding import Rounder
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


class _Step(NamedTuple):
    """An instruction with what running it needs."""

    instruction: Instruction
    compute_type: DType
    #: The function, if it can write straight to the output.
    ufunc: np.ufunc | None
    #: The values that no later instruction reads.
    spent: list[int]


def _ufunc(step: Instruction) -> np.ufunc | None:
    if step.function == "divide" and is_float(step.dtype):
        return np.divide
    run = FUNCTIONS[step.function].run if step.function in FUNCTIONS else None
    return run if isinstance(run, np.ufunc) else None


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

    @cached_property
    def _steps(self) -> list[_Step]:
        last_use = {argument: n for n, step in enumerate(self.instructions) for argument in step.arguments}
        return [
            _Step(
                step,
                compute_type(step.dtype),
                _ufunc(step),
                [argument for argument in step.arguments if last_use[argument] == number],
            )
            for number, step in enumerate(self.instructions)
        ]

    def evaluate(self, inputs: Sequence[Array], out: Array | None = None, rounder: Rounder | None = None) -> Array:
        """Returns the result in its compute type, or stores it in `out`. `rounder` makes every float16 value."""
        values: dict[int, Array] = {}
        last = len(self.instructions) - 1
        is_half = rounder is not None and (self.narrows or (out is not None and out.dtype == FLOAT16))
        for number, ((function, dtype, arguments, payload), wide, ufunc, spent) in enumerate(self._steps):
            operands = [values[argument] for argument in arguments]
            stores = number == last and out is not None and out.dtype == dtype
            if isinstance(payload, bytes):
                result = np.frombuffer(payload, wide)
            elif function == "input":
                result = inputs[payload] if stores else converted(inputs[payload], wide)
            elif function == "cast" and stores:
                result = operands[0]
            elif function == "cast":
                narrow = rounder.stream(number)(operands[0]) if rounder and dtype == FLOAT16 else operands[0]
                result = converted(converted(narrow, dtype), wide)
            elif rounder and is_half:
                result = rounder.bounded(function, operands, FUNCTIONS[function].run(*operands))
            elif ufunc and stores and dtype == wide:
                stored: Array = ufunc(*operands, out=out)
                return stored
            else:
                result = FUNCTIONS[function].run(*operands)
            values[number] = result
            # The next result then gets memory that is still in the cache.
            for argument in spent:
                values.pop(argument, None)
        if out is not None:
            assign(out, rounder(result) if rounder and out.dtype == FLOAT16 else result)
        return result
