"""Conversions between element types."""

from ipusim.dtypes import FLOAT32, DType, compute_type, is_float, largest
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.bit_cast import bit_cast
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.registry import Node, onnx_type, operator


def saturated(x: Expr, dtype: DType) -> Expr:
    """Converts a float to a narrower type, whose ends stand for all that lies beyond them."""
    top = largest(dtype)
    bottom = 0 if dtype.kind == "u" else -top - 1 if dtype.kind == "i" else -top
    return expr.cast(expr.minimum(expr.maximum(x, bottom), top), dtype)


def _converted(node: Node, x: Tensor, dtype: DType) -> Tensor:
    if dtype == FLOAT32 and not is_float(x.dtype) and x.dtype.itemsize >= dtype.itemsize:
        # Half precision would overflow on the sums of a quantised product, and round positions past 2,048.
        return map(lambda x: expr.cast(x, dtype), x, wide=True)
    if not (is_float(dtype) and dtype.itemsize == 1 and node.get("saturate", 1)):
        return cast(x, dtype)

    def convert(x: Expr) -> Expr:
        x = x if is_float(x.dtype) else expr.cast(x, compute_type(dtype))
        if node.opset < 24 and dtype.name.endswith("fnuz"):
            x = expr.where(expr.isfinite(x), x, float("nan"))
        return saturated(x, dtype)

    return map(convert, x)


@operator("Cast")
def _cast(node: Node, x: Tensor) -> Tensor:
    return _converted(node, x, onnx_type(node["to"]))


@operator("CastLike")
def _cast_like(node: Node, x: Tensor, like: Tensor) -> Tensor:
    return _converted(node, x, like.dtype)


@operator("BitCast")
def _bit_cast(node: Node, x: Tensor) -> Tensor:
    return bit_cast(x, onnx_type(node["to"]))
