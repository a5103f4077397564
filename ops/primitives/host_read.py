"""Cuts the program where a shape depends on data: the host reads the size, and only then does the rest run."""

from dataclasses import dataclass, field

from ipusim.dtypes import BOOL, Array
from ipusim.eager.graph import Graph
from ipusim.ir.operators import Primitive, Result
from ipusim.ir.tensor import Tensor
from ipusim.kernels import host_read as kernels
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes


@dataclass(frozen=True)
class HostRead(Primitive):
    """Its input is a vector. Nothing reads its result."""

    kernel: kernels.HostRead = field(repr=False)

    is_pure = False

    def results(self, x: Tensor) -> Result:
        return Result((1,), BOOL)

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> None:
        graph.launch("host read", Vertices(self.kernel, y.shape, Boxes.whole(y.shape), (x.view,), (y.view,)))


def host_read(x: Tensor, key: str, expected: Array | None) -> None:
    """Ends the run with an `OtherSizeError`, unless `x` is as expected."""
    kernel = kernels.HostRead(key, x.dtype, None if expected is None else expected.tobytes())
    x.graph.apply(HostRead(kernel), x.flatten())
