"""Operators that choose each element by its position."""

from ipusim.dtypes import INT64
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator


@operator("Trilu")
def _trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    if x.ndim < 2:
        raise Error(f"the input must be one or more matrices, but has the shape {x.shape}")

    def kept(x: Expr, row: Expr, column: Expr, k: Expr) -> Expr:
        return expr.where(column - row >= k if node["upper"] else column - row <= k, x, expr.literal(0, x.dtype))

    rows, columns = (iota(node.graph, x.shape, axis) for axis in (-2, -1))
    return map(kept, x, rows, columns, single(k, "k") if k else node.graph.full((), 0, INT64))


@operator("OneHot")
def _one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count, axis = node.value(single(depth, "depth")).item(), normal_axis(node["axis"], indices.ndim + 1)
    if not 0 <= count < 2**63:
        raise Error(f"depth is {count}, but must be a count")
    if values.shape != (2,):
        raise Error(f"values must be a pair, off and on, but has the shape {values.shape}")
    count = int(count)

    def chosen(index: Expr, position: Expr, off: Expr, on: Expr) -> Expr:
        index = expr.cast(index, INT64)
        is_on = index == position
        return expr.where(is_on | (index + count == position) if node.opset >= 11 else is_on, on, off)

    positions = iota(node.graph, (*indices.shape[:axis], count, *indices.shape[axis:]), axis)
    return map(chosen, indices.unsqueeze(axis), positions, values[0], values[1])
