"""Quantised operators. Integer products multiply as int32, and their weights stay bytes.

A matmul of FP8 whose zero points are known to be 0 multiplies as FP8.
"""

import numpy as np

from ipusim.dtypes import FLOAT32, FLOAT64, DType, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.mappings import ceil_div
from ipusim.ops.composites.packed import dequantize
from ipusim.ops.onnx.casts import saturated
from ipusim.ops.onnx.convolution import node_conv, with_bias
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.onnx.padding import repeated
from ipusim.ops.primitives.convolution import in_groups
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.matmul import float8_matmul, matmul
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.registry import Node, onnx_type, operator

_UINT8 = np.dtype(np.uint8)


def _along(x: Tensor, axis: int, parameter: Tensor) -> Tensor:
    """A scale or zero point for all of a tensor, or for each position on an axis, as a view that broadcasts to it."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normal_axis(axis, x.ndim)
    if parameter.shape != (x.shape[axis],):
        raise Error(f"a scale or zero point of shape {parameter.shape} does not suit axis {axis} of {x.shape}")
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - axis - 1))


def _granular(node: Node, x: Tensor, parameter: Tensor) -> Tensor:
    """As `_along`, or one for each block of the node's axis."""
    block = node.get("block_size", 0)
    if not block or parameter.size == 1:
        return _along(x, node.get("axis", 1), parameter)
    axis = normal_axis(node["axis"], x.ndim)
    size = x.shape[axis]
    if block < 0 or parameter.shape != (*x.shape[:axis], ceil_div(size, block), *x.shape[axis + 1 :]):
        raise Error(f"a scale or zero point of shape {parameter.shape} does not suit {x.shape} in blocks of {block}")
    stretched = repeated(parameter.unsqueeze(axis + 1), axis + 1, block)
    return stretched.reshape(*x.shape[:axis], parameter.shape[axis] * block, *x.shape[axis + 1 :]).slice(axis, 0, size)


def _attribute_type(node: Node, name: str, default: DType) -> DType:
    return onnx_type(node[name]) if node.get(name) else default


def _real(x: Expr) -> Expr:
    return expr.cast(x, FLOAT32)


def quantized(steps: Expr, zero: Expr) -> Expr:
    return saturated(expr.rint(steps) + zero, zero.dtype)


@operator("QuantizeLinear")
def _quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = _attribute_type(node, "output_dtype", zero.dtype if zero else _UINT8)
    if dtype.kind == "b" or dtype.itemsize > (1 if is_float(dtype) else 2) or (zero and zero.dtype != dtype):
        raise Error(f"output_dtype is {dtype}, but must be a quantised type, and that of the zero point")
    precision = _attribute_type(node, "precision", scale.dtype if node.opset >= 23 else FLOAT32)
    precision = precision if is_float(precision) else FLOAT64

    def quantize(x: Expr, scale: Expr, zero: Expr) -> Expr:
        x, scale = (expr.cast(each, precision) for each in (x, scale))
        steps = _real(x / scale if precision == FLOAT64 else expr.cast(_real(x) / _real(scale), precision))
        if not is_float(dtype):
            return quantized(steps, zero)
        steps = expr.where(zero == 0, steps, steps + zero)  # keeps the sign of -0
        return saturated(steps, dtype) if node.get("saturate", 1) else expr.cast(steps, dtype)

    return map(quantize, x, _granular(node, x, scale), _granular(node, x, zero or node.graph.full((), 0, dtype)))


def _weights(node: Node, dtype: DType, x: Tensor, *parameters: Tensor) -> Tensor:
    """In the form that stays packed on the tiles."""
    axis, length, block = node.get("axis", 1), node.get("block_size", 0), list(x.shape)
    for each in parameters:
        _granular(node, x, each)  # It checks the shapes.
    if (largest := max(each.size for each in parameters)) > 1:
        block = [1] * x.ndim if length else block
        block[normal_axis(axis, x.ndim)] = length or 1
    shape = [ceil_div(*pair) for pair in zip(x.shape, block, strict=True)]
    others = (each.reshape(shape if each.size == largest else ()).broadcast_to(shape) for each in parameters)
    return dequantize(tuple(block), dtype, x, *others)


@operator("DequantizeLinear")
def _dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = _attribute_type(node, "output_dtype", scale.dtype)
    if not is_float(dtype):
        raise Error(f"output_dtype must be a float type, not {dtype}")
    if x.ndim > 1 and x.size and x.dtype.kind in "iu" and x.dtype.itemsize <= 2 and node.graph.is_constant(x):
        return _weights(node, dtype, x, scale, *([zero] if zero else []))
    if zero is None:
        return map(lambda x, scale: expr.cast(_real(x) * scale, dtype), x, _granular(node, x, scale))
    scale, zero = _granular(node, x, scale), _granular(node, x, zero)
    return map(lambda x, scale, zero: expr.cast((_real(x) - zero) * scale, dtype), x, scale, zero)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    return dynamically_quantized(x)


def dynamically_quantized(x: Tensor) -> list[Tensor]:
    """The codes as uint8, their scale and their zero point."""

    def step(low: Expr, high: Expr) -> Expr:
        span = expr.maximum(high, 0) - expr.minimum(low, 0)
        return expr.where(span == 0, 1, span / 255)

    low = reduce(x, "min")
    scale = map(step, low, reduce(x, "max"), wide=True)
    zero = map(lambda low, scale: saturated(expr.rint(-low / scale), _UINT8), low, scale)
    return [map(lambda x, scale, zero: quantized(x / scale, zero), x, scale, zero), scale, zero]


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    """FP8 becomes float32, and integers int32."""
    dtype = FLOAT32 if is_float(x.dtype) else np.int32
    zeros = [zero.broadcast_to(x.shape)] if zero else []
    return map(lambda x, *zero: expr.cast(x, dtype) - zero[0] if zero else expr.cast(x, dtype), x, *zeros)


def _is_zero(zero: Tensor) -> bool:
    return zero.graph.is_known(zero.view.whole) and not zero.graph.value(zero).any()


def _centred_weights(w: Tensor, zero: Tensor | None) -> Tensor:
    """Integers stay as narrow as their zero point allows."""
    if is_float(w.dtype) or w.dtype.itemsize > 1:
        return centred(w, zero)
    if zero is None or _is_zero(zero):
        return w
    return map(lambda w, zero: expr.cast(w, np.int16) - zero, w, zero.broadcast_to(w.shape))


def _would_widen(w: Tensor, zero: Tensor) -> bool:
    """Whether subtracting the zero point would double the bytes of a weight that stays on the tiles."""
    return w.dtype in (np.int8, np.uint8) and w.graph.is_constant(w) and not _is_zero(zero)


def _less_zero_point(total: Tensor, sums: Tensor, zero: Tensor) -> Tensor:
    """sum(x (w - zero)) = sum(x w) - zero sum(x)"""
    return map(lambda total, sums, zero: total - sums * zero, total, sums, zero.broadcast_to(total.shape))


def _for_matrix(x: Tensor, axis: int, parameter: Tensor) -> Tensor:
    """One for each row (axis -2) or column (-1) is a vector, or for a stack of matrices has their rank."""
    if parameter.ndim < 2 or parameter.size == 1:
        return _along(x, axis, parameter if x.ndim > 1 else single(parameter, "a vector's scale or zero point"))
    if parameter.shape[-3 - axis] != 1:
        raise Error(f"a scale or zero point of shape {parameter.shape} varies along the axis that is summed")
    return parameter


@operator("MatMulInteger")
def _matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_matmul(a, b, a_zero, b_zero)


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    a, b_zero = centred(a, a_zero and _for_matrix(a, -2, a_zero)), b_zero and _for_matrix(b, -1, b_zero)
    if b_zero and min(a.ndim, b.ndim) > 1 and _would_widen(b, b_zero):
        return _less_zero_point(matmul(a, b), reduce(a, "sum", -1, keepdims=True), b_zero)
    return matmul(a, _centred_weights(b, b_zero))


@operator("ConvInteger")
def _conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    x, w_zero = centred(x, x_zero and single(x_zero, "x_zero_point")), w_zero and _along(w, 0, w_zero)
    # With one filter in a group, the sums of the windows would double the work, and the weights are few.
    if not (w_zero and _would_widen(w, w_zero) and w.ndim and w.shape[0] > (groups := node["group"])):
        return node_conv(node, x, _centred_weights(w, w_zero))
    total, sums = node_conv(node, x, w), node_conv(node, x, node.graph.full((groups, *w.shape[1:]), 1, w.dtype))
    zero = in_groups(w_zero.broadcast_to((w.shape[0], *[1] * (w.ndim - 1))).squeeze(1), 0, groups)
    return _less_zero_point(in_groups(total, 1, groups), sums.unsqueeze(2), zero).reshape(total.shape)


def requantized(total: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """A product of operands with the scales `first` and `second`, in steps of `scale`."""

    def quantize(total: Expr, factor: Expr, zero: Expr) -> Expr:
        steps = _real(total) * factor
        return saturated(steps + zero, zero.dtype) if is_float(zero.dtype) else quantized(steps, zero)

    factor = map(lambda a, b, y: _real(a) * b / y, first, second, single(scale, "y_scale"), wide=True)
    return map(quantize, total, factor.broadcast_to(total.shape), single(zero, "y_zero_point"))


@operator("QLinearMatMul")
def _quantized_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    zeros = _for_matrix(a, -2, a_zero), _for_matrix(b, -1, b_zero)
    is_float8 = is_float(a.dtype) and is_float(b.dtype) and all(_is_zero(each) for each in zeros)
    total = float8_matmul(a, b) if is_float8 else integer_matmul(a, b, a_zero, b_zero)
    rows, columns = _for_matrix(a, -2, a_scale), _for_matrix(b, -1, b_scale)
    # A vector operand leaves no axis in the product.
    rows = rows.squeeze(-1) if b.ndim == 1 and rows.ndim else rows
    columns = columns.squeeze(-2) if a.ndim == 1 and columns.ndim > 1 else columns
    return requantized(total, rows, columns, scale, zero)


@operator("QLinearConv")
def _quantized_conv(node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = with_bias(_conv_integer(node, x, w, x_zero, w_zero), bias[0] if bias else None)
    return requantized(total, single(x_scale, "x_scale"), _along(total, 1, w_scale), scale, zero)
