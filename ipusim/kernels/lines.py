"""Kernels that need a whole line, or a whole matrix, on one tile. That is their operands' leading axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import FLOAT64, Array, Shape, compute_type, device_bytes, is_float
from ipusim.kernels.rates import function_cycles
from ipusim.kernels.vertices import Cycles, NumpyKernel, Work
from ipusim.targets import Target

# What each kind of scan does to its running total, and the entries of the target's table that price it.
_SCANS: dict[str, tuple[np.ufunc, tuple[str, ...]]] = {
    "sum": (np.add, ("add",)),
    "product": (np.multiply, ("add",)),
    "log_sum_exp": (np.logaddexp, ("max", "add", "exp", "log1p", "add")),
}


def _each(target: Target, work: Work, *names: str) -> float:
    """Cycles of these functions for one element, in the type that a line is computed in."""
    return sum(function_cycles(target, name, compute_type(work.input_types[0])) for name in names)


def _cycles(target: Target, work: Work, line_cycles: float) -> Cycles:
    lines = work.elements(target)
    return np.where(lines, target.tile.map_vertex_cycles + lines * line_cycles, 0.0)


@dataclass(frozen=True)
class Accumulate(NumpyKernel):
    """Running totals, from the first element to the last."""

    operation: str

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (lines,), (out,) = inputs, outputs
        wide = compute_type(lines.dtype)
        out[...] = _SCANS[self.operation][0].accumulate(lines.astype(wide, copy=False), axis=0, dtype=wide)

    def cycles(self, target: Target, work: Work) -> Cycles:
        each = _each(target, work, *_SCANS[self.operation][1])
        return _cycles(target, work, work.lead()[0] * each)

    def flops(self, work: Work) -> int:
        return (work.lead()[0] - 1) * work.boxes.size if is_float(work.input_types[0]) else 0


@dataclass(frozen=True)
class Sort(NumpyKernel):
    """The first `keep` values in order, with their positions. NaN is largest, and ties go to the lower position.

    A vertex that `merges` is given two sorted halves.
    """

    keep: int
    descending: bool
    merges: bool = False

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        values, positions = inputs
        keys = (-positions if self.descending else positions), values.astype(compute_type(values.dtype), copy=False)
        order = np.lexsort(keys, axis=0)[:: -1 if self.descending else 1][: self.keep]
        for source, out in zip(inputs, outputs, strict=True):
            out[...] = np.take_along_axis(source, order, axis=0)

    def cycles(self, target: Target, work: Work) -> Cycles:
        """Each element sinks through a heap of `keep`: a comparison and a move on each level."""
        move = sum(map(device_bytes, work.input_types)) / target.tile.copy_rate
        levels = 1 if self.merges else self.keep.bit_length()
        return _cycles(target, work, work.lead()[0] * levels * (_each(target, work, "compare") + move))


@dataclass(frozen=True)
class Determinant(NumpyKernel):
    """A matrix's determinant or, for its gradient, its cofactors."""

    cofactors: bool = False

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (source,), (out,) = inputs, outputs
        matrices = np.moveaxis(source, (0, 1), (-2, -1)).astype(FLOAT64, order="C")
        out[...] = np.moveaxis(_cofactors(matrices), (-2, -1), (0, 1)) if self.cofactors else np.linalg.det(matrices)

    def cycles(self, target: Target, work: Work) -> Cycles:
        pivots = _each(target, work, "compare", "div")
        return _cycles(
            target, work, self._flops(work) * _each(target, work, "add") + math.prod(work.lead()) * pivots / 2
        )

    def flops(self, work: Work) -> int:
        return self._flops(work) * work.boxes.size

    def _flops(self, work: Work) -> int:
        """Elimination takes 2n³/3, and an inverse three times that."""
        return 2 * math.prod(work.lead()) * work.lead()[0] // (1 if self.cofactors else 3)


def _cofactors(matrices: Array) -> Array:
    """Through singular values, since a singular matrix has cofactors but no inverse."""
    finite = np.isfinite(matrices).all(axis=(-2, -1), keepdims=True)
    left, values, right = np.linalg.svd(np.where(finite, matrices, 0))
    others = np.where(np.eye(values.shape[-1], dtype=bool), 1, values[..., None, :]).prod(axis=-1)
    sign = np.sign(np.linalg.det(left) * np.linalg.det(right))
    return np.where(finite, (left * (sign[..., None] * others)[..., None, :]) @ right, np.nan)
