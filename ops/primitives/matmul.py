"""The matrix product."""

import math
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import BOOL, FLOAT16, DType, compute_type
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Primitive, Result
from ipusim.ir.tensor import Tensor, broadcast_shape, check_tensors
from ipusim.kernels import matrix
from ipusim.layout.mappings import ceil_div
from ipusim.ops.emitting.blocks import launch_blocks, rearranged
from ipusim.ops.primitives.map import zeros
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.pieces import in_pieces
from ipusim.planning.grids import Limits
from ipusim.planning.products import COLUMNS, FIELD, GROUPS, Cut, Product, block_for, in_slices, plan_product


@dataclass(frozen=True)
class MatMul(Primitive):
    """(group, row, inner) by (group, inner, column)."""

    def results(self, a: Tensor, b: Tensor) -> Result:
        check_factors(a, b)
        return Result((*a.shape[:2], b.shape[2]), a.dtype)

    def gradient(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return [lambda: grouped_matmul(dy, b.transpose(0, 2, 1)), lambda: grouped_matmul(a.transpose(0, 2, 1), dy)]

    def emit(self, graph: Graph, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        def product(a: Tensor, b: Tensor) -> Product:
            (groups, rows, inner), columns = a.shape, b.shape[2]
            return Product.of(graph, a, b, (groups, inner, columns, rows), partials_type(graph, a, b))

        def run(a: Tensor, b: Tensor, planned: Product) -> Tensor:
            groups, inner, columns, rows = sizes = product(a, b).sizes
            if not a.size or not b.size:
                return zeros(a, (groups, rows, columns))
            tile_groups, tile_inner, tile_columns, tile_rows = block_for(sizes, planned, plan_product, Limits.of(graph))
            shape, block = (
                (ceil_div(inner, tile_inner), groups, rows, columns),
                (1, tile_groups, tile_rows, tile_columns),
            )
            kernel = matrix.MatMul(tile_rows, tile_inner, tile_columns)
            return launch_blocks(graph, "matmul", kernel, rearranged(graph, a, b), shape, block, planned.partials)

        ways = {GROUPS: Cut(0, 0, 0), COLUMNS: Cut(None, 2, 2), FIELD: Cut(1, None, 1)}
        return in_slices(graph, run, a, b, product(a, b), plan_product, ways)


def check_factors(a: Tensor, b: Tensor) -> None:
    is_narrower_integer = b.dtype.kind in "iu" and a.dtype.kind in "iu" and np.can_cast(b.dtype, a.dtype)
    if (a.dtype != b.dtype and not is_narrower_integer) or a.dtype == BOOL:
        raise Error(f"cannot multiply {a.dtype} by {b.dtype} elements; cast them to one type of number")


def partials_type(graph: Graph, a: Tensor, b: Tensor) -> DType:
    """The type in which a product of these tensors is summed between tiles."""
    return np.dtype(graph.options["partials"]) if FLOAT16 == a.view.storage == b.view.storage else compute_type(a.dtype)


def grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    return in_pieces(lambda a: in_pieces(lambda b: a.graph.apply(MatMul(), a, b)[0], b, 2, 2), a, 1, 1)


@operation
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul, split over tiles by the planner. An operand with no mapping yet is laid out for it."""
    check_tensors(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise Error(f"cannot multiply shapes {a.shape} and {b.shape}: their inner sizes must agree")
    batch, inner = broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    a, b = a if rows else a[None], b if columns else b[:, None]
    # Trailing batch axes along which b repeats are only more rows of a.
    own = (1,) * (len(batch) + 2 - b.ndim) + b.shape[:-2]
    split = max((axis + 1 for axis, size in enumerate(own) if size != 1), default=0)
    groups = math.prod(batch[:split])
    a = a.broadcast_to(batch + a.shape[-2:]).reshape(groups, math.prod(batch[split:] + rows), inner)
    b = b.broadcast_to(batch[:split] + own[split:] + b.shape[-2:]).reshape(groups, inner, b.shape[-1])
    return grouped_matmul(a, b).reshape(batch + rows + columns)
