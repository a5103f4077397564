"""The reduce kernel: one level of a reduction."""

import math
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import BOOL, FLOAT16, DType, Ints, compute_type, device_bytes, extremes, is_float
from ipusim.jit.loops import RUN_TERMS, Combining, record_reduction
from ipusim.jit.routines import Recorder
from ipusim.kernels.elementwise import is_half, lanes, whole_rounds
from ipusim.kernels.formula import Formula, unchanged
from ipusim.kernels.functions import FUNCTIONS
from ipusim.kernels.rates import function_cycles, is_integer, streaming_cycles
from ipusim.kernels.vertices import Cycles, Kernel, Slab, Work
from ipusim.targets import Target

COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.logical_and,
    "or": np.logical_or,
}
_FUNCTIONS = {"sum": "add", "product": "multiply", "max": "maximum", "min": "minimum", "and": "and", "or": "or"}


def identity(operation: str, dtype: DType) -> float:
    """What a reduction of nothing gives."""
    lowest, highest = extremes(dtype)
    return {"sum": 0, "product": 1, "max": lowest, "min": highest, "and": True, "or": False}[operation]


def reduce_cycles(
    target: Target, dtype: DType, outputs: Ints, terms: Ints | int, *, along_rows: bool = False
) -> Cycles:
    """A worker takes whole outputs, so with few outputs the others are idle, unless there are many terms to share."""
    rates, workers = target.reduce, target.tile.workers
    element_cycles = device_bytes(dtype) / rates.bytes_per_cycle / target.tile.vector_speedup
    if is_scalar := is_integer(dtype):
        element_cycles = function_cycles(target, "add", dtype)
    if along_rows:
        busy = (
            outputs * terms * element_cycles + -(-outputs // workers) * target.tile.rated_workers * rates.output_cycles
        )
    else:
        term_cycles = rates.term_cycles + whole_rounds(outputs, target, dtype, is_scalar=is_scalar) * element_cycles
        # Each worker then reduces its share of the terms for all the outputs, and a second vertex combines theirs.
        width = 1 if is_scalar else lanes(target, dtype)
        shared = terms * (rates.term_cycles / workers + np.maximum(outputs, width) * element_cycles)
        shared += target.tile.compute_set_cycles + rates.vertex_cycles + workers * term_cycles
        busy = np.where(terms > rates.final_partials, np.minimum(terms * term_cycles, shared), terms * term_cycles)
    cycles: Cycles = busy + rates.vertex_cycles
    return cycles


def fan_in_of(target: Target, slots: int, outputs: int) -> int:
    """How many of an output's partials one level of the tree combines, if a tile holds them for so many outputs.

    All of them, if they are few or each of their tiles gets a round's worth of outputs; else about their square root.
    """
    if slots <= max(target.reduce.final_partials, 2) or outputs >= slots * target.tile.workers:
        return slots
    root = math.isqrt(slots - 1) + 1
    return min(range(root, min(2 * root, slots) + 1), key=lambda fan_in: -slots % fan_in / fan_in + fan_in / root / 4)


def combining_of(operation: str, dtype: DType) -> Combining:
    """For terms of this type."""
    dtype = BOOL if operation in ("and", "or") else compute_type(dtype)
    function = FUNCTIONS["or" if (operation, dtype) == ("sum", BOOL) else _FUNCTIONS[operation]].write
    # A sum from 0.0 would lose the sign of -0.0.
    return Combining(function, -0.0 if operation == "sum" else identity(operation, dtype), dtype)


@dataclass(frozen=True)
class Reduce(Kernel):
    """Combines the input's leading axes, applying `before` to each term and `after` to each result.

    The inputs are the operands of `before`, and then the further ones of `after`, whose first is the result.
    `along_rows` says that an output's terms are neighbours in memory.
    """

    operation: str
    along_rows: bool = False
    before: Formula | None = None
    after: Formula | None = None
    #: How many terms in a row it combines before it pairs their results.
    run_terms: int = RUN_TERMS

    def record(self, recorder: Recorder, slab: Slab) -> None:
        (out,), sources, others = slab.outputs, slab.inputs[: self.operands], slab.inputs[self.operands :]
        before = self.before or unchanged(compute_type(sources[0].dtype))
        combining = combining_of(self.operation, before.dtype)._replace(
            along_rows=self.along_rows, run_terms=self.run_terms
        )
        results = (self.after or unchanged(combining.dtype)).stage(others, slab.rounder, out)
        record_reduction(recorder, combining, before.stage(sources, slab.rounder), results, out)

    def rounds(self, work: Work) -> bool:
        return super().rounds(work) or any(formula.narrows for formula in (self.before, self.after) if formula)

    @property
    def operands(self) -> int:
        """How many of the inputs have the leading axes."""
        return len(self.before.input_types) if self.before else 1

    def cycles(self, target: Target, work: Work) -> Cycles:
        count, outputs = math.prod(work.lead()), work.elements(target)
        half_terms = work.input_types[0].itemsize <= FLOAT16.itemsize
        before = self.before.cycles(target, half=half_terms, in_registers=True) if self.before else 0
        after = (
            self.after.cycles(target, half=is_half(*work.output_types, work.input_types[0]), in_registers=True)
            if self.after
            else 0
        )
        cycles = reduce_cycles(target, work.input_types[0], outputs, count, along_rows=self.along_rows)
        # Further operands have to be loaded too.
        loads = [streaming_cycles(target, device_bytes(each)) for each in work.input_types]
        before, after = max(before, sum(loads[1 : self.operands])), max(after, sum(loads[self.operands :]))
        return np.where(outputs, cycles + (count * before + after) * outputs, 0.0)

    def flops(self, work: Work) -> int:
        if not is_float(work.input_types[0]):
            return 0
        count = math.prod(work.lead())
        before, after = (formula.flops if formula else 0 for formula in (self.before, self.after))
        return (count - 1 + count * before + after) * work.boxes.size
