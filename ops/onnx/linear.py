"""Matrix products."""

import math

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


def _factors(node: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A Gemm's factors, transposed where it says so. Tools have long given it more than matrices."""
    if b.ndim > 2 and set(b.shape[:-2]) == {1}:
        node.note("axes of size 1 in front of its second factor")
        b = b.reshape(b.shape[-2:])
    if b.ndim != 2 or not a.ndim or (a.ndim != 2 and node["transA"] and node.opset < 29):
        raise Error(f"shapes {a.shape} and {b.shape} must be matrices; from opset 29 the first may have any axes")
    b = b.transpose() if node["transB"] else b
    if a.ndim == 2 or node.opset >= 29:
        return a.move_axis(-1, -2) if node["transA"] and a.ndim > 1 else a, b
    if a.ndim > 2 and a.shape[-1] != b.shape[0] == math.prod(a.shape[1:]):
        node.note("a first factor that fits only when it is flattened")
        return a.reshape(a.shape[0], b.shape[0]), b
    node.note("a first factor that is no matrix, as in opset 29")
    return a, b


@operator("Gemm")
def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    y = matmul(*_factors(node, a, b))

    def scaled(x: Expr, factor: float) -> Expr:
        return x if factor == 1 else (x if is_float(x.dtype) else expr.cast(x, FLOAT64)) * factor

    if c is None or node["beta"] == 0:
        return y if node["alpha"] == 1 else map(lambda p: expr.cast(scaled(p, node["alpha"]), y.dtype), y)
    c = c.broadcast_to(y.shape)
    return map(lambda p, c: expr.cast(scaled(p, node["alpha"]) + scaled(c, node["beta"]), y.dtype), y, c)
