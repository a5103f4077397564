"""The determinant. Each matrix is eliminated on one tile, so it must fit there."""

from dataclasses import dataclass

from ipusim.eager.graph import Graph
from ipusim.ir.operators import Lane, Primitive, Result
from ipusim.ir.tensor import Tensor
from ipusim.kernels import lines
from ipusim.ops.emitting.lines import launch_lines
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.operation import Gradients


@dataclass(frozen=True)
class Determinant(Primitive):
    """Of (matrix, row, column)."""

    def results(self, x: Tensor) -> Result:
        return Result(x.shape[:1], x.dtype)

    def lanes(self, x: Tensor) -> list[Lane]:
        return [(0, (0,))]

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [lambda: map(lambda cofactor, dy: cofactor * dy, *x.graph.apply(Cofactors(), x), dy[:, None, None])]

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> Tensor | None:
        if not x.size:
            return map(lambda one: one, graph.full(y.shape, 1, x.dtype))
        launch_lines(graph, "determinant", lines.Determinant(), [x], [y])
        return None


@dataclass(frozen=True)
class Cofactors(Primitive):
    def results(self, x: Tensor) -> Result:
        return Result(x.shape, x.dtype)

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> None:
        launch_lines(graph, "cofactors", lines.Determinant(cofactors=True), [x], [y])
