"""The matmul kernel for packed weights. A tile unpacks each block as it loads it, so it needs no room for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import FLOAT32, Array, DType, Ints, Shape, compute_type, device_bits
from ipusim.kernels import expr
from ipusim.kernels.elementwise import is_half
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import Formula
from ipusim.kernels.matrix import MatMul, inner_lengths
from ipusim.kernels.moving import assign, converted
from ipusim.kernels.rates import instruction_cycles
from ipusim.kernels.threads import Chunk, chunks, share
from ipusim.kernels.vertices import Cycles, Reaches, Work, by_tile
from ipusim.targets import Target


@dataclass(frozen=True)
class PackedMatMul(MatMul):
    """In place of b it has `parts` operands of that shape: codes, scales and any zero points."""

    parts: int

    def reaches(self) -> tuple[Reaches, ...]:
        a, b = super().reaches()
        return a, *[b] * self.parts

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        a, *parts = inputs
        b = np.empty(parts[0].shape, a.dtype)

        def unpack(chunk: Chunk) -> None:
            codes, scales, *zeros = (converted(each[chunk], compute_type(a.dtype)) for each in parts)
            assign(b[chunk], (codes - zeros[0] if zeros else codes) * scales)

        share(unpack, chunks(b.shape))
        super().run((a, b), outputs, origin)

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        (_, groups, _, columns), inner = stop - start, inner_lengths(start[0], self.inner, work.input_shapes[0][2])
        unpacking = unpacking_cycles(target, work.input_types, groups * inner * columns)
        return super().cycles(target, work) + by_tile(target, tiles, unpacking)


def unpacking_cycles(target: Target, types: Sequence[DType], weights: Ints) -> Cycles:
    """`types` are those of the kernel's operands. A code is masked out of its byte, converted, shifted and scaled."""
    dtype, codes, _, *zeros = types

    def weight(code: Expr, scale: Expr, zero: Expr) -> Expr:
        steps = expr.cast(code, FLOAT32)
        return (steps - zero if zeros else steps) * scale

    formula = Formula.trace(weight, np.dtype(np.uint8), FLOAT32, FLOAT32)
    # One instruction masks a whole vector's codes.
    masking = instruction_cycles(target, dtype) if device_bits(codes) < 8 else 0
    return weights * (masking + formula.cycles(target, half=is_half(dtype), in_registers=True))
