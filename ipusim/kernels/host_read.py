"""The step at which the host reads sizes that the tiles have computed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, DType, Shape, bytes_of
from ipusim.errors import OtherSizesError
from ipusim.kernels.vertices import Cycles, NumpyKernel, Reaches, Work
from ipusim.targets import Target


@dataclass(frozen=True)
class HostRead(NumpyKernel):
    """The program goes on only if its inputs, as `types`, are what the rest was compiled for."""

    keys: tuple[str, ...]
    types: tuple[DType, ...]
    #: None if the rest has not been compiled.
    expected: tuple[bytes, ...] | None

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        return ((None,),) * len(self.keys)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        values = [x.astype(dtype) for x, dtype in zip(inputs, self.types, strict=True)]
        if tuple(x.tobytes() for x in values) != self.expected:
            raise OtherSizesError(dict(zip(self.keys, values, strict=True)))
        outputs[0][...] = True

    def cycles(self, target: Target, work: Work) -> Cycles:
        return np.where(work.elements(target), target.tile.map_vertex_cycles, 0.0)

    def waiting_cycles(self, target: Target, work: Work) -> float:
        """The sizes go to the host, and its word to go on comes back."""
        size_bytes = sum(
            bytes_of(size, dtype) for (size,), dtype in zip(work.input_shapes, work.input_types, strict=True)
        )
        return (2 * target.host.latency_seconds + size_bytes / target.host.bytes_per_second) * target.clock_hz
