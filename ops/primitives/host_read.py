"""Cuts the program where a shape depends on data: the host reads the size, and only then does the rest run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ipusim.dtypes import BOOL, Array
from ipusim.eager.graph import Graph
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Primitive, Result
from ipusim.ir.tensor import Tensor
from ipusim.kernels import host_read as kernels
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes


@dataclass(frozen=True)
class HostRead(Primitive):
    """Its inputs are vectors. Nothing reads its result."""

    kernel: kernels.HostRead = field(repr=False)

    is_pure = False

    def results(self, *inputs: Tensor) -> Result:
        return Result((1,), BOOL)

    def emit(self, graph: Graph, y: Tensor, *inputs: Tensor) -> None:
        views = tuple(x.view for x in inputs)
        graph.launch("host read", Vertices(self.kernel, y.shape, Boxes.whole(y.shape), views, (y.view,)))


def host_read(graph: Builder, sizes: Mapping[str, Tensor], expected: Array | None = None) -> None:
    """Ends the run with an `OtherSizesError` that has these sizes, unless there is one and it is as `expected`."""
    types = tuple(x.dtype for x in sizes.values())
    kernel = kernels.HostRead(tuple(sizes), types, None if expected is None else (expected.tobytes(),))
    graph.apply(HostRead(kernel), *(x.flatten() for x in sizes.values()))
