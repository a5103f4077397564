"""Matrix products."""

import math

import numpy as np

from ipusim.dtypes import BOOL, FLOAT16, FLOAT64, DType, compute_type, is_float
from ipusim.errors import Error
from ipusim.graph.tensor import Tensor, broadcast_shape, check_tensors
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.matrix import MatMul
from ipusim.layout.mappings import ceil_div
from ipusim.ops.blocks import launch_blocks, rearranged
from ipusim.ops.chips import in_pieces
from ipusim.ops.elementwise import map
from ipusim.ops.planning import Limits
from ipusim.ops.primitive import Gradients, composite, gradient_of, primitive
from ipusim.ops.products import COLUMNS, FIELD, GROUPS, Cut, Product, block_for, in_slices, plan_product
from ipusim.ops.registry import Node, operator


def partials_type(a: Tensor, b: Tensor) -> DType:
    """The type in which a product of these tensors is summed between tiles."""
    is_narrower_integer = b.dtype.kind in "iu" and a.dtype.kind in "iu" and np.can_cast(b.dtype, a.dtype)
    if (a.dtype != b.dtype and not is_narrower_integer) or a.dtype == BOOL:
        raise Error(f"cannot multiply {a.dtype} by {b.dtype} elements; cast them to one type of number")
    return a.graph.partials if FLOAT16 == a.view.storage == b.view.storage else compute_type(a.dtype)


def zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A new variable of zeros: the sum of no products."""
    return map(lambda zero: zero, like.graph.full(shape, 0, like.dtype))


def _product(a: Tensor, b: Tensor) -> Product:
    (groups, rows, inner), columns = a.shape, b.shape[2]
    return Product.of(a, b, (groups, inner, columns, rows), partials_type(a, b))


def grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """(group, row, inner) by (group, inner, column)."""
    ways = {GROUPS: Cut(0, 0, 0), COLUMNS: Cut(None, 2, 2), FIELD: Cut(1, None, 1)}

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        return in_slices(_parallel_matmul, a, b, _product(a, b), plan_product, ways)

    return in_pieces(lambda a: in_pieces(lambda b: multiply(a, b), b, 2, 2), a, 1, 1)


@primitive
def _parallel_matmul(a: Tensor, b: Tensor, planned: Product) -> Tensor:
    groups, inner, columns, rows = sizes = _product(a, b).sizes
    if not a.size or not b.size:
        return zeros(a, (groups, rows, columns))
    tile_groups, tile_inner, tile_columns, tile_rows = block_for(sizes, planned, plan_product, Limits.of(a.graph))
    shape, block = (ceil_div(inner, tile_inner), groups, rows, columns), (1, tile_groups, tile_rows, tile_columns)
    kernel = MatMul(tile_rows, tile_inner, tile_columns)
    return launch_blocks("matmul", kernel, rearranged(a, b), shape, block, partials_type(a, b))


@gradient_of(_parallel_matmul)
def _matmul_gradient(dy: Tensor, y: Tensor, a: Tensor, b: Tensor, _: Product) -> Gradients:
    return [lambda: grouped_matmul(dy, b.transpose(0, 2, 1)), lambda: grouped_matmul(a.transpose(0, 2, 1), dy)]


@composite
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


@operator("MatMul")
def _matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@operator("Gemm")
def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.ndim != 2 or not (a.ndim == 2 or (a.ndim and node.opset >= 29)):
        raise Error(f"shapes {a.shape} and {b.shape} must be matrices; from opset 29 the first may have any axes")
    y = matmul(a.move_axis(-1, -2) if node["transA"] and a.ndim > 1 else a, b.transpose() if node["transB"] else b)

    def scaled(x: Expr, factor: float) -> Expr:
        return x if factor == 1 else (x if is_float(x.dtype) else expr.cast(x, FLOAT64)) * factor

    if c is None or node["beta"] == 0:
        return y if node["alpha"] == 1 else map(lambda p: expr.cast(scaled(p, node["alpha"]), y.dtype), y)
    c = c.broadcast_to(y.shape)
    return map(lambda p, c: expr.cast(scaled(p, node["alpha"]) + scaled(c, node["beta"]), y.dtype), y, c)
