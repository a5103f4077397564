"""Matrix products."""

from ipusim.dtypes import FLOAT64, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.registry import Node, operator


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
