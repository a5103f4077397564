"""The matmul kernel for packed weights. A tile unpacks each block as it loads it, so it needs no room for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import FLOAT32, DType, Ints, compute_type, device_bits
from ipusim.jit.loops import record_map
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder
from ipusim.kernels import expr
from ipusim.kernels.elementwise import is_half
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import Formula
from ipusim.kernels.matrix import Factors, MatMul, inner_lengths
from ipusim.kernels.rates import instruction_cycles
from ipusim.kernels.vertices import Cycles, Reaches, Work, by_tile
from ipusim.targets import Target


@dataclass(frozen=True)
class PackedMatMul(MatMul):
    """In place of b it has `parts` operands of that shape: codes, scales and any zero points."""

    parts: int

    def reaches(self) -> tuple[Reaches, ...]:
        a, b = super().reaches()
        return a, *[b] * self.parts

    def factors(self, recorder: Recorder, inputs: Sequence[Region], out: Region) -> Factors:
        a, *parts = inputs
        # The weights lie in the order of their codes.
        order = (0, 1, 2) if abs(parts[0].strides[1]) >= abs(parts[0].strides[2]) else (0, 2, 1)
        b = recorder.scratch(parts[0].only(*order).shape, a.dtype).only(*order)
        formula = Formula.trace(_weight, *[compute_type(a.dtype)] * self.parts)
        record_map(recorder, formula.stage(parts), b)
        return super().factors(recorder, (a, b), out)

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        (_, groups, _, columns), inner = stop - start, inner_lengths(start[0], self.inner, work.input_shapes[0][2])
        unpacking = unpacking_cycles(target, work.input_types, groups * inner * columns)
        return super().cycles(target, work) + by_tile(target, tiles, unpacking)


def _weight(code: Expr, scale: Expr, *zeros: Expr) -> Expr:
    return (code - zeros[0] if zeros else code) * scale


def unpacking_cycles(target: Target, types: Sequence[DType], weights: Ints) -> Cycles:
    """`types` are those of the kernel's operands. A code is masked out of its byte, converted, shifted and scaled."""
    dtype, codes, _, *zeros = types

    formula = Formula.trace(
        lambda code, *others: _weight(expr.cast(code, FLOAT32), *others),
        np.dtype(np.uint8),
        *[FLOAT32] * (1 + len(zeros)),
    )
    # One instruction masks a whole vector's codes.
    masking = instruction_cycles(target, dtype) if device_bits(codes) < 8 else 0
    return weights * (masking + formula.cycles(target, half=is_half(dtype), in_registers=True))
