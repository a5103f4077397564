"""onnxruntime's operators from 8-bit codes to 8-bit codes. Each tensor has one scale and one zero point."""

import math
from collections.abc import Callable

import numpy as np

from ipusim.dtypes import BOOL, FLOAT32
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.composites.packed import unpacking
from ipusim.ops.contrib.signatures import codes, contrib, floats, per_tensor, settings, split_settings
from ipusim.ops.contrib.standard import standard
from ipusim.ops.onnx.casts import saturated
from ipusim.ops.onnx.quantization import centred, quantized, requantized
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.registry import Node

_real = unpacking(FLOAT32)


def _steps(code: Expr, zero: Expr) -> Expr:
    return expr.cast(code, FLOAT32) - zero


def _rounded(steps: Expr, zero: Expr) -> Expr:
    """These operators add the zero point before they round, which decides where a tie goes."""
    return saturated(expr.rint(steps + zero), zero.dtype)


def _ratio(scale: Tensor, y_scale: Tensor) -> Tensor:
    return map(lambda scale, y_scale: expr.cast(scale, FLOAT32) / y_scale, scale, y_scale, wide=True)


def _mapped(function: Callable[[Expr], Expr], x: Tensor, scale: Tensor, zero: Tensor | None, *y: Tensor) -> Tensor:
    """A function of the real values, in the scale and zero point `y`."""
    return map(
        lambda x, scale, zero, y_scale, y_zero: quantized(function(_real(x, scale, zero)) / y_scale, y_zero),
        *(x, *per_tensor("X", x, scale, zero), *y),
    )


@contrib("QuantizeLinear", "DequantizeLinear")
def _convert(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """ONNX's, with its types of 16 and 4 bits at any opset."""
    floats(scale=scale)
    if node.type == "QuantizeLinear":
        floats(x=x)
    elif x.dtype.kind not in "iu" or (zero_point and zero_point.dtype != x.dtype):
        raise Error(f"x and its zero point must have one type of integer, but x is {x.dtype}")
    return standard(node, node.type, node.attributes, x, scale, zero_point)


@contrib("QLinearAdd", "QLinearMul")
def _binary(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    c_scale: Tensor,
    c_zero_point: Tensor | None = None,
) -> Tensor:
    settings(node)
    a_scale, a_zero = per_tensor("A", a, a_scale, a_zero_point)
    b_scale, b_zero = per_tensor("B", b, b_scale, b_zero_point)
    scale, zero = per_tensor("C", a, c_scale, c_zero_point)
    if node.type == "QLinearMul":
        factor = map(lambda a, b, c: expr.cast(a, FLOAT32) * b / c, a_scale, b_scale, scale, wide=True)
        return map(
            lambda a, a_zero, b, b_zero, factor, zero: _rounded(_steps(a, a_zero) * _steps(b, b_zero) * factor, zero),
            *(a, a_zero, b, b_zero, factor, zero),
        )
    return map(
        lambda a, p, a_zero, b, q, b_zero, zero: _rounded(_real(a, p, a_zero) + _real(b, q, b_zero), zero),
        *(a, _ratio(a_scale, scale), a_zero, b, _ratio(b_scale, scale), b_zero, zero),
    )


@contrib("QLinearSigmoid", "QLinearLeakyRelu")
def _activation(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
) -> Tensor:
    y = per_tensor("Y", x, y_scale, y_zero_point)
    if node.type == "QLinearSigmoid":
        settings(node)
        return _mapped(expr.sigmoid, x, x_scale, x_zero_point, *y)
    alpha = settings(node, alpha=0.01)["alpha"]
    return _mapped(lambda x: expr.where(x < 0, alpha * x, x), x, x_scale, x_zero_point, *y)


@contrib("QLinearSoftmax")
def _softmax(
    node: Node, x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None, y_scale: Tensor, y_zero_point: Tensor
) -> Tensor:
    axis = settings(node, axis=-1, opset=0)["axis"]
    if node["opset"] < 1:
        raise Error(f"opset is {node['opset']}, but must be that of the Softmax which was quantised")
    real = map(_real, x, *per_tensor("X", x, x_scale, x_zero_point), wide=True)
    shares = standard(node, "Softmax", {"axis": axis}, real, opset=min(node["opset"], 13))
    scale, zero = per_tensor("Y", x, y_scale, y_zero_point)
    # onnxruntime rounds the number of steps down, so the usual scale of 1 / 255 gives 254 of them.
    steps = map(lambda scale: expr.floor(1 / expr.cast(scale, FLOAT32)), scale, wide=True)
    return map(lambda share, steps, zero: quantized(share * steps, zero), shares, steps, zero)


def _rescaled(x: Tensor, scale: Tensor, zero: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """Codes that have the result's scale and zero point already stay where they are."""
    y = per_tensor("Y", x, y_scale, y_zero)
    known = [x.graph.scalar(each) for each in (*per_tensor("X", x, scale, zero), *y)]
    if all(each is not None for each in known) and np.array_equal(known[:2], known[2:]):  # type: ignore[arg-type]
        return x
    return _mapped(lambda x: x, x, scale, zero, *y)


@contrib("QLinearConcat")
def _concat(node: Node, y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor) -> Tensor:
    settings(node, axis=0)
    if len(inputs) % 3:
        raise Error("each of its tensors needs a scale and a zero point")
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    return concatenate([_rescaled(*each, y_scale, y_zero_point) for each in triples], node["axis"])


@contrib("QLinearWhere")
def _where(node: Node, condition: Tensor, *inputs: Tensor) -> Tensor:
    settings(node)
    if len(inputs) != 8 or condition.dtype != BOOL:
        raise Error("it takes a condition of bool, X and Y with their scales and zero points, and those of the result")
    return map(expr.where, condition, _rescaled(*inputs[:3], *inputs[6:]), _rescaled(*inputs[3:]))


@contrib("QLinearAveragePool")
def _average_pool(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
) -> Tensor:
    given, others = split_settings(node, channels_last=0)
    (x_scale, x_zero), (scale, zero) = (
        per_tensor("X", x, x_scale, x_zero_point),
        per_tensor("Y", x, y_scale, y_zero_point),
    )
    channels = -1 if given["channels_last"] else 1
    means = standard(node, "AveragePool", others, map(_steps, x, x_zero).move_axis(channels, 1)).move_axis(1, channels)
    return map(lambda mean, ratio, zero: _rounded(mean * ratio, zero), means, _ratio(x_scale, scale), zero)


@contrib("QLinearGlobalAveragePool")
def _global_average_pool(
    node: Node, x: Tensor, x_scale: Tensor, x_zero_point: Tensor, y_scale: Tensor, y_zero_point: Tensor
) -> Tensor:
    field = range(1, x.ndim - 1) if settings(node, channels_last=0)["channels_last"] else range(2, x.ndim)
    (x_scale, x_zero), (scale, zero) = (
        per_tensor("X", x, x_scale, x_zero_point),
        per_tensor("Y", x, y_scale, y_zero_point),
    )
    count, total = math.prod(x.shape[axis] for axis in field), reduce(centred(x, x_zero), "sum", field, keepdims=True)
    return requantized(total, x_scale, node.graph.full((), 1), map(lambda scale: scale * count, scale, wide=True), zero)


@contrib("NhwcMaxPool")
def _channels_last_max_pool(node: Node, x: Tensor) -> Tensor:
    codes("x", x, None)
    return standard(node, "MaxPool", node.attributes, x.move_axis(-1, 1)).move_axis(1, -1)
