"""The map kernel: a formula applied to each element. A copy is the formula that does nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import FLOAT16, Array, DType, Ints, device_bytes, is_float
from ipusim.jit.loops import record_copy, record_map
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder
from ipusim.jit.spares import Spares
from ipusim.kernels.formula import Formula, unchanged
from ipusim.kernels.rates import streaming_cycles
from ipusim.kernels.vertices import Cycles, Kernel, Slab, Vertices, Work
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

    @property
    def may_overwrite(self) -> bool:
        return True

    def record(self, recorder: Recorder, slab: Slab) -> None:
        (out,), last = slab.outputs, self.formula.instructions[-1]
        if self.formula.is_copy and (source := slab.inputs[int(last.payload)]).dtype == out.dtype:
            record_copy(recorder, source, out)
        else:
            record_map(recorder, self.formula.stage(slab.inputs, slab.rounder, out), out)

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


def evaluated(formula: Formula, operands: Sequence[Array]) -> Array:
    """For values that are known while compiling. They are vectors of one length."""
    arrays = [*map(np.ascontiguousarray, operands), np.empty(operands[0].shape if operands else 1, formula.dtype)]
    *inputs, out = (Region.dense(number, array.dtype, array.shape) for number, array in enumerate(arrays))
    Map(formula).record(recorder := Recorder(len(arrays)), Slab(inputs, [out]))
    recorder.finished().run(arrays, Spares())
    return arrays[-1]


def copy_vertices(source: View, destination: View, boxes: Boxes) -> Vertices:
    return Vertices(Map(unchanged(source.dtype)), source.shape, boxes, (source,), (destination,))


@dataclass(frozen=True)
class Rearrange(Kernel):
    """Transposes a tile's shard in its memory. The order of bytes within a tile is not simulated, only its cost."""

    def record(self, recorder: Recorder, slab: Slab) -> None:
        record_copy(recorder, slab.inputs[0], slab.outputs[0])

    def rounds(self, work: Work) -> bool:
        return False

    def cycles(self, target: Target, work: Work) -> Cycles:
        return _rearranging_cycles(target, work.elements(target), work.input_types[0])

    def start_cycles(self, target: Target) -> float:
        return target.tile.transpose_cycles
