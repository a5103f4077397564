"""The window kernel: a reduction over a window that slides along any of a tensor's axes, as in pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, Shape, compute_type, device_bytes, is_float
from ipusim.kernels.elementwise import whole_rounds
from ipusim.kernels.matrix import Sliding
from ipusim.kernels.reduce import COMBINE
from ipusim.kernels.vertices import Cycles, Kernel, Reaches, Work
from ipusim.targets import Target


@dataclass(frozen=True)
class Window(Kernel):
    operation: str
    sliding: tuple[Sliding, ...]

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        return (tuple(sliding.reach(axis) for axis, sliding in enumerate(self.sliding)),)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (x,), (out,) = inputs, outputs
        x, combine = x.astype(compute_type(x.dtype), copy=False), COMBINE[self.operation]
        for axis, sliding in enumerate(self.sliding):
            last = (out.shape[axis] - 1) * sliding.stride + 1
            offsets = range(0, sliding.extent, sliding.dilation)
            x, *taps = (x[(slice(None),) * axis + (slice(at, at + last, sliding.stride),)] for at in offsets)
            for number, tap in enumerate(taps):
                x = combine(x, tap, out=x if number else None)
        out[...] = x

    @property
    def _taps(self) -> int:
        return math.prod(sliding.taps for sliding in self.sliding)

    def cycles(self, target: Target, work: Work) -> Cycles:
        dtype, outputs = work.input_types[0], work.elements(target)
        each = (self._taps + 1) * device_bytes(dtype) / target.reduce.bytes_per_cycle
        return np.where(outputs, target.tile.map_vertex_cycles + each * whole_rounds(outputs, target, dtype), 0.0)

    def flops(self, work: Work) -> int:
        return (self._taps - 1) * work.boxes.size * is_float(work.input_types[0])
