"""The step at which the host reads a size that the tiles have computed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, DType, Shape, bytes_of
from ipusim.errors import OtherSizeError
from ipusim.kernels.vertices import Cycles, NumpyKernel, Reaches, Work
from ipusim.targets import Target


@dataclass(frozen=True)
class HostRead(NumpyKernel):
    """The program goes on only if its input, as `dtype`, is what the rest was compiled for."""

    key: str
    dtype: DType
    #: None if the rest has not been compiled.
    expected: bytes | None

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        return ((None,),)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        if (value := inputs[0].astype(self.dtype)).tobytes() != self.expected:
            raise OtherSizeError(self.key, value)
        outputs[0][...] = True

    def cycles(self, target: Target, work: Work) -> Cycles:
        return np.where(work.elements(target), target.tile.map_vertex_cycles, 0.0)

    def waiting_cycles(self, target: Target, work: Work) -> float:
        """The size goes to the host, and its word to go on comes back."""
        size_bytes = bytes_of(work.input_shapes[0][0], work.input_types[0])
        return (2 * target.host.latency_seconds + size_bytes / target.host.bytes_per_second) * target.clock_hz
