"""The check that whole numbers are in range, which is an error when the program runs."""

from dataclasses import dataclass, field

from ipusim.dtypes import INT64
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Primitive, Result
from ipusim.ir.tensor import Tensor
from ipusim.kernels import gather as kernels
from ipusim.ops.emitting.blocks import launch_beside


@dataclass(frozen=True)
class Check(Primitive):
    what: str
    low: int
    high: int
    error: type[Error] = field(repr=False)

    is_elementwise = True

    def results(self, x: Tensor) -> Result:
        return Result(x.shape, INT64)

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> None:
        launch_beside(graph, "check", kernels.Check(self.what, self.low, self.high, self.error), x, y)


def checked(x: Tensor, what: str, low: int, high: int, error: type[Error] = Error) -> Tensor:
    """Whole numbers as int64. One outside [low, high] is an error when the program runs."""
    return x.graph.apply(Check(what, low, high, error), x)[0]
