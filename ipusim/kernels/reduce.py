"""The reduce kernel: one level of a reduction."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import FLOAT16, Array, DType, Ints, Shape, device_bytes, extremes, is_float
from ipusim.kernels.elementwise import is_half, lanes, whole_rounds
from ipusim.kernels.formula import Formula
from ipusim.kernels.rates import function_cycles, is_integer, streaming_cycles
from ipusim.kernels.rounding import Rounder
from ipusim.kernels.threads import CHUNK_ELEMENTS, Chunk, chunks, share
from ipusim.kernels.vertices import Cycles, Kernel, Work
from ipusim.targets import Target

COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.logical_and,
    "or": np.logical_or,
}

# Below this length NumPy's loop along a row is slower than one call for each term, above it the reverse.
_FEW_TERMS = 32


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


def _in_order(combine: np.ufunc, terms: Array) -> Array:
    """Combines along the first axis. The order is fixed by that axis's length alone."""
    while len(terms) > _FEW_TERMS:
        half = len(terms) // 2
        paired = combine(terms[:half], terms[half : 2 * half])
        if len(terms) % 2:
            combine(paired[0], terms[-1], out=paired[0])
        terms = paired
    total: Array = terms[0] if len(terms) == 1 else combine(terms[0], terms[1])
    for term in terms[2:]:
        combine(total, term, out=total)
    return total


def _strided_outputs(count: int) -> int:
    """Outputs in a chunk, when each call takes one term of all of them. Few terms need no temporaries but the total."""
    return CHUNK_ELEMENTS // 2 if count <= _FEW_TERMS else max(2 * CHUNK_ELEMENTS // count, 4096)


def _in_own_order(chunk: Chunk, order: list[int]) -> Chunk:
    cuts = dict(zip(order, chunk, strict=False))
    return tuple(cuts.get(axis, slice(None)) for axis in range(len(order)))


@functools.cache
def _unchanged(dtype: DType) -> Formula:
    return Formula.trace(lambda x: x, dtype)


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

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        self._reduce(inputs, outputs[0], None)

    def run_rounding(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape, rounder: Rounder) -> None:
        self._reduce(inputs, outputs[0], rounder)

    def rounds(self, work: Work) -> bool:
        return super().rounds(work) or any(formula.narrows for formula in (self.before, self.after) if formula)

    @property
    def operands(self) -> int:
        """How many of the inputs have the leading axes."""
        return len(self.before.input_types) if self.before else 1

    def _reduce(self, inputs: Sequence[Array], out: Array, rounder: Rounder | None) -> None:
        source, sources, others = inputs[0], inputs[: self.operands], inputs[self.operands :]
        lead = source.ndim - out.ndim
        count = math.prod(source.shape[:lead])
        combine = COMBINE[self.operation]
        is_long = self.along_rows and count > _FEW_TERMS

        def reduce(chunk: Chunk) -> None:
            first, last = (rounder.part(chunk).stream(0), rounder.part(chunk).stream(1)) if rounder else (None, None)
            operands = [each[(slice(None),) * lead + chunk] for each in sources]
            shape = operands[0].shape[lead:]
            if self.along_rows and not is_long:
                operands[0] = np.ascontiguousarray(operands[0])
            terms = (self.before or _unchanged(source.dtype)).evaluate(operands, rounder=first)
            if is_long:
                rows = np.ascontiguousarray(terms.transpose(*range(lead, terms.ndim), *range(lead)))
                total = combine.reduce(rows.reshape(*shape, count), axis=-1, dtype=rows.dtype)
            else:
                total = _in_order(combine, terms.reshape(count, *shape))
            (self.after or _unchanged(total.dtype)).evaluate([total, *(x[chunk] for x in others)], out[chunk], last)

        # Chunks follow the order of the terms in memory, so that each line of the cache is fetched once.
        order = sorted(range(out.ndim), key=lambda axis: -abs(source.strides[lead + axis]))
        outputs = CHUNK_ELEMENTS // count if self.along_rows else _strided_outputs(count)
        cuts = chunks(tuple(out.shape[axis] for axis in order), outputs)
        share(reduce, (_in_own_order(chunk, order) for chunk in cuts))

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
