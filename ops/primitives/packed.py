"""Products with weights that stay packed. The pass `pack_weights` puts these in."""

from dataclasses import dataclass

from ipusim.dtypes import DType, Ints, Shape
from ipusim.eager.graph import Graph
from ipusim.ir.operators import Result
from ipusim.ir.tensor import Tensor
from ipusim.kernels import packed
from ipusim.kernels.formula import ExprFunction
from ipusim.kernels.vertices import Cycles
from ipusim.layout.mappings import ceil_div
from ipusim.ops.emitting.blocks import launch_blocks, rearranged
from ipusim.ops.primitives.map import Map, traced
from ipusim.ops.primitives.matmul import GroupedProduct
from ipusim.ops.primitives.operation import Gradients
from ipusim.planning.search import emit_product
from ipusim.targets.target import Target


@dataclass(frozen=True)
class Unpack(Map):
    """A map of constants that runs on the tiles, so that those stay small."""

    is_pure = False


def unpacked(function: ExprFunction, codes: Tensor, *others: Tensor) -> Tensor:
    formula, parts = traced(function, (codes, *others), codes.shape)
    return codes.graph.apply(Unpack(formula, codes.shape, wide=False), *parts)[0]


@dataclass(frozen=True)
class PackedMatMul(GroupedProduct):
    """A `MatMul` whose second operand is codes, scales and any zero points, each as a view of the codes' shape.

    They travel packed, and each tile unpacks what it multiplies by.
    """

    #: How those operands are stored.
    types: tuple[DType, ...]

    def results(self, a: Tensor, codes: Tensor, *_: Tensor) -> Result:
        return Result((*a.shape[:2], codes.shape[2]), a.dtype)

    def gradient(self, dy: Tensor, y: Tensor, a: Tensor, *parts: Tensor) -> Gradients:
        return [lambda: y.graph.apply(self, dy, *(x.transpose(0, 2, 1) for x in parts))[0], *[None] * len(parts)]

    def tile_cycles(self, target: Target, types: tuple[DType, DType], lengths: Ints) -> Cycles:
        groups, _, inner, columns = lengths
        unpacking = packed.unpacking_cycles(target, (types[0], *self.types), groups * inner * columns)
        return super().tile_cycles(target, types, lengths) + unpacking

    def launch(self, graph: Graph, y: Tensor, operands: tuple[Tensor, ...], block: Shape, partials: DType) -> None:
        (groups, rows, inner, columns), (a, *parts) = block, operands
        kernel, shape = packed.PackedMatMul(rows, inner, columns, len(parts)), (ceil_div(a.shape[2], inner), *y.shape)
        for each in parts[1:]:
            graph.mappings.settle(each.view)
        operands = *rearranged(graph, a), *parts
        launch_blocks(graph, "matmul", kernel, y, operands, shape, (1, groups, rows, columns), partials)

    def emit(self, graph: Graph, y: Tensor, *operands: Tensor) -> Tensor:
        return emit_product(graph, self, y, *operands)
