"""Softmax and the normalisations."""

import math

from ipusim.errors import Error
from ipusim.graph.tensor import Axes, Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.ops.elementwise import map
from ipusim.ops.primitive import Gradients, gradient_of, primitive
from ipusim.ops.reductions import reduce
from ipusim.ops.registry import Node, onnx_type, operator


@primitive
def softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    powers = map(lambda x, top: expr.exp(x - top), x, reduce(x, "max", axes, keepdims=True))
    total = reduce(powers, "sum", axes, keepdims=True, wide=True)
    return map(lambda power, share: expr.cast(power * share, x.dtype), powers, map(expr.reciprocal, total, wide=True))


@gradient_of(softmax)
def _softmax_gradient(dy: Tensor, y: Tensor, x: Tensor, axes: Axes = -1) -> Gradients:
    def gradient() -> Tensor:
        mean = reduce(map(lambda dy, y: dy * y, dy, y), "sum", axes, keepdims=True, wide=True)
        return map(lambda dy, y, mean: expr.cast(y * (dy - mean), x.dtype), dy, y, mean)

    return [gradient]


def softmax_axes(node: Node, x: Tensor) -> Axes:
    """Before opset 13, the axis stands for itself and all after it."""
    axis = normal_axis(node["axis"], x.ndim)
    return axis if node.opset >= 13 else range(axis, x.ndim)


@operator("Softmax")
def _softmax(node: Node, x: Tensor) -> Tensor:
    return softmax(x, softmax_axes(node, x))


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return map(lambda total: total / count, reduce(x, "sum", axes, keepdims=True, wide=True), wide=True)


def moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, both wide."""
    mean = _mean(x, axes)
    return mean, _mean(map(lambda x, mean: expr.square(x - mean), x, mean, wide=True), axes)


@operator("LayerNormalization")
def _layer_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    mean, variance = moments(x, list(range(normal_axis(node["axis"], x.ndim), x.ndim)))
    inverse = map(lambda variance: expr.reciprocal(expr.sqrt(variance + node["epsilon"])), variance, wide=True)
    affine = [tensor.broadcast_to(x.shape) for tensor in (scale, bias) if tensor is not None]
    y = map(lambda x, m, i, scale, *bias: expr.cast(sum(bias, (x - m) * i * scale), x.dtype), x, mean, inverse, *affine)
    stash = onnx_type(node["stash_type"])
    return [y, *(map(lambda x: expr.cast(x, stash), each) for each in (mean, inverse)[: node.outputs - 1])]


@operator("BatchNormalization")
def _batch_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    if node.get("training_mode") or node.outputs > 1:
        raise Error("training mode is not supported; export the model in evaluation mode")
    shape = (x.shape[1:2] if node.get("spatial", 1) else x.shape[1:]) or (1,)
    if any(tensor.shape != shape for tensor in (scale, bias, mean, variance)):
        raise Error(f"the scale, bias, mean and variance must have the shape {shape} for an input of {x.shape}")
    factor = map(lambda scale, variance: scale / expr.sqrt(variance + node["epsilon"]), scale, variance, wide=True)
    shift = map(lambda bias, mean, factor: bias - mean * factor, bias, mean, factor, wide=True)
    aligned = shape + (1,) * (x.ndim - 1 - len(shape))
    return map(lambda x, f, s: expr.cast(x * f + s, x.dtype), x, factor.reshape(aligned), shift.reshape(aligned))
