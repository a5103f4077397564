"""Reading an element's bits as another type."""

from dataclasses import dataclass

from ipusim.dtypes import DType
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Primitive, Result
from ipusim.ir.tensor import Tensor
from ipusim.kernels.bits import Reinterpret
from ipusim.ops.emitting.blocks import launch_beside


@dataclass(frozen=True)
class BitCast(Primitive):
    dtype: DType

    is_elementwise = True

    def results(self, x: Tensor) -> Result:
        if self.dtype.itemsize != x.dtype.itemsize:
            raise Error(f"cannot read the bits of {x.dtype} as {self.dtype}: their widths differ")
        return Result(x.shape, self.dtype, wide=True)

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> None:
        launch_beside(graph, "bit cast", Reinterpret(x.dtype), x, y)


def bit_cast(x: Tensor, dtype: DType) -> Tensor:
    return x.graph.apply(BitCast(dtype), x)[0]
