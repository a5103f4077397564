"""The fold kernel: one stage of a reduction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, DType, Shape, compute_type, device_bytes, extremes, is_float
from ipusim.kernels.elementwise import chunks, is_half
from ipusim.kernels.formula import Formula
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
_CHUNK_TERMS = 1 << 17


def identity(operation: str, dtype: DType) -> float:
    """What a reduction of nothing gives."""
    lowest, highest = extremes(dtype)
    return {"sum": 0, "product": 1, "max": lowest, "min": highest, "and": True, "or": False}[operation]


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


@dataclass(frozen=True)
class Fold(Kernel):
    """Combines the input's leading axes, applying `before` to each term and `after` to each result.

    `along_rows` says that an output's terms are neighbours in memory.
    """

    operation: str
    along_rows: bool = False
    before: Formula | None = None
    after: Formula | None = None

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (source,), (out,) = inputs, outputs
        lead = source.ndim - out.ndim
        count = math.prod(source.shape[:lead])
        combine = COMBINE[self.operation]
        for chunk in chunks(out.shape, max(_CHUNK_TERMS // count, 1 if self.along_rows else 4096)):
            terms = source[(slice(None),) * lead + chunk]
            shape = terms.shape[lead:]
            if self.along_rows and count > _FEW_TERMS:
                rows = self._widened(np.moveaxis(terms, range(lead), range(-lead, 0)))
                total = combine.reduce(np.ascontiguousarray(rows).reshape(*shape, count), axis=-1, dtype=rows.dtype)
            else:
                total = _in_order(combine, self._widened(terms).reshape(count, *shape))
            out[chunk] = self.after.evaluate([total]) if self.after else total

    def _widened(self, terms: Array) -> Array:
        return self.before.evaluate([terms]) if self.before else terms.astype(compute_type(terms.dtype), copy=False)

    def cycles(self, target: Target, work: Work) -> Cycles:
        rates, half = target.reduce, is_half(work)
        term = device_bytes(work.input_types[0]) / rates.bytes_per_cycle
        term += self.before.cycles(target, half=half) if self.before else 0
        each = math.prod(work.lead()) * term + (rates.output_cycles if self.along_rows else 0)
        each += self.after.cycles(target, half=half) if self.after else 0
        outputs = work.elements(target)
        return np.where(outputs, rates.vertex_cycles + each * outputs, 0.0)

    def flops(self, work: Work) -> int:
        if not is_float(work.input_types[0]):
            return 0
        count = math.prod(work.lead())
        before, after = (formula.flops if formula else 0 for formula in (self.before, self.after))
        return (count - 1 + count * before + after) * work.boxes.size
