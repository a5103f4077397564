"""The map kernel: a formula applied to each element. A copy is the formula that does nothing."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import FLOAT16, Array, DType, Ints, Shape, device_bytes, is_float
from ipusim.kernels.formula import Formula
from ipusim.kernels.moving import copy
from ipusim.kernels.rates import streaming_cycles
from ipusim.kernels.rounding import Rounder
from ipusim.kernels.threads import Chunk, chunks, share
from ipusim.kernels.vertices import Cycles, Kernel, Vertices, Work
from ipusim.layout.boxes import Boxes
from ipusim.layout.views import View
from ipusim.targets import Target


def is_half(*types: DType) -> bool:
    """Whether the chip would use its half-precision instructions. The first float, such as the result, decides."""
    floats = [dtype for dtype in types if is_float(dtype)]
    return bool(floats) and floats[0].itemsize <= FLOAT16.itemsize


def lanes(target: Target, dtype: DType) -> int:
    """Elements in a vector register."""
    return max(1, target.tile.vector_bytes // device_bytes(dtype))


def whole_rounds(elements: Ints, target: Target, dtype: DType, *, is_scalar: bool = False) -> Ints:
    """Rounds up to a vector, or a scalar, for each worker: a short last round takes as long as a full one."""
    width = target.tile.workers * (1 if is_scalar else lanes(target, dtype))
    return -(-elements // width) * width


def transposing_cycles(target: Target, work: Work) -> Cycles | float:
    """What a map pays on top for its transposed operands: as much as rearranging them would take."""
    if not work.transposed:
        return 0.0
    busy = sum(_rearranging_cycles(target, boxes.count(target.tiles), dtype) for boxes, dtype in work.transposed)
    return np.where(busy, busy + target.tile.transpose_cycles, 0.0)


def _rearranging_cycles(target: Target, elements: Ints, dtype: DType) -> Cycles:
    return elements * (device_bytes(dtype) / target.tile.transpose_bytes_per_cycle / target.tile.vector_speedup)


@dataclass(frozen=True)
class Map(Kernel):
    formula: Formula

    pays_for_transposes = True

    @property
    def code(self) -> object:
        return tuple(step.function for step in self.formula.operations)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        self._map(inputs, outputs[0], None)

    def run_rounding(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape, rounder: Rounder) -> None:
        self._map(inputs, outputs[0], rounder)

    def _map(self, inputs: Sequence[Array], out: Array, rounder: Rounder | None) -> None:
        def apply(chunk: Chunk) -> None:
            self.formula.evaluate([array[chunk] for array in inputs], out[chunk], rounder and rounder.part(chunk))

        share(apply, chunks(out.shape))

    def rounds(self, work: Work) -> bool:
        is_move = self.formula.is_copy and work.input_types == work.output_types
        return self.formula.narrows or (super().rounds(work) and not is_move)

    def cycles(self, target: Target, work: Work) -> Cycles:
        own = self.cycles_for(target, work.input_types, work.output_types[0], work.elements(target))
        return own + transposing_cycles(target, work)

    def cycles_for(self, target: Target, input_types: tuple[DType, ...], dtype: DType, elements: Ints) -> Cycles:
        moved_bytes = sum(map(device_bytes, (*input_types, dtype)))
        each = max(
            self.formula.cycles(target, half=is_half(dtype, *input_types)), streaming_cycles(target, moved_bytes)
        )
        if self.formula.is_copy and input_types == (dtype,):
            each = device_bytes(dtype) / target.tile.copy_rate
        rounded = whole_rounds(elements, target, dtype, is_scalar=self.formula.is_scalar)
        return np.where(elements, target.tile.map_vertex_cycles + each * rounded, 0.0)

    def flops(self, work: Work) -> int:
        return self.formula.flops * work.boxes.size


def copy_vertices(source: View, destination: View, boxes: Boxes) -> Vertices:
    return Vertices(_copying(source.dtype), source.shape, boxes, (source,), (destination,))


@functools.cache
def _copying(dtype: DType) -> Map:
    return Map(Formula.trace(lambda x: x, dtype))


@dataclass(frozen=True)
class Rearrange(Kernel):
    """Transposes a tile's shard in its memory. The order of bytes within a tile is not simulated, only its cost."""

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        copy(outputs[0], inputs[0])

    def cycles(self, target: Target, work: Work) -> Cycles:
        return _rearranging_cycles(target, work.elements(target), work.input_types[0])

    def start_cycles(self, target: Target) -> float:
        return target.tile.transpose_cycles
