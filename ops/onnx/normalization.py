"""Softmax and the normalisations."""

import math

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.ir.tensor import Axes, Tensor, normal_axes, normal_axis
from ipusim.kernels import expr
from ipusim.ops.composites.norms import batch_norm, moments, normalize, rms_normalize
from ipusim.ops.composites.reductions import root
from ipusim.ops.composites.softmax import softmax
from ipusim.ops.onnx.shapes import as_list
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.registry import Node, onnx_type, operator


def softmax_axes(node: Node, x: Tensor) -> Axes:
    """Before opset 13, the axis stands for itself and all after it."""
    axis = normal_axis(node["axis"], x.ndim)
    return axis if node.opset >= 13 else range(axis, x.ndim)


@operator("Softmax")
def _softmax(node: Node, x: Tensor) -> Tensor:
    return softmax(x, softmax_axes(node, x))


def _normalized(node: Node, x: Tensor, scale: Tensor, bias: Tensor, axes: Axes) -> tuple[Tensor, ...]:
    scale, bias = scale.broadcast_to(x.shape), bias.broadcast_to(x.shape)
    return normalize(x, scale, bias, normal_axes(axes, x.ndim), node["epsilon"])


def _trailing_axes(node: Node, x: Tensor) -> Shape:
    return tuple(range(normal_axis(node["axis"], x.ndim), x.ndim))


@operator("LayerNormalization")
def _layer_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    y, mean, _, inverse = _normalized(node, x, scale, bias or node.graph.full((), 0, x.dtype), _trailing_axes(node, x))
    return [y, *(cast(each, onnx_type(node["stash_type"])) for each in (mean, inverse)[: node.outputs - 1])]


@operator("RMSNormalization")
def _rms_normalization(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    return rms_normalize(x, scale, _trailing_axes(node, x), node["epsilon"])


def _check_parameters(x: Tensor, shape: Shape, *parameters: Tensor) -> None:
    for parameter in parameters:
        if parameter.shape != shape:
            raise Error(f"for an input of {x.shape} each parameter must have the shape {shape}, not {parameter.shape}")


@operator("InstanceNormalization", "GroupNormalization")
def _group_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return normalize_groups(node, x, scale, bias)[0]


def normalize_groups(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and for each group of each sample the mean and 1 / sqrt(variance + epsilon), both wide."""
    if x.ndim < 2:
        raise Error(f"the input must be (batch, channel, ...), not {x.shape}")
    batch, channels = x.shape[:2]
    groups = node.get("num_groups", channels)
    if groups < 1 or channels % groups:
        raise Error(f"{channels} channels do not divide into {groups} groups")
    scale, bias = as_list(node, scale, x), as_list(node, bias, x)
    # Before opset 21 a group's channels share their scale and bias.
    size, other = (groups, channels) if node.opset < 21 else (channels, groups)
    if size != other and scale.shape == (other,):
        node.note(f"a scale for each {'channel, as from' if other == channels else 'group, as before'} opset 21")
        size = other
    _check_parameters(x, (size,), scale, bias)
    grouped = x.reshape(batch, groups, channels // groups, math.prod(x.shape[2:]))
    scale, bias = scale.reshape(groups, -1, 1), bias.reshape(groups, -1, 1)
    y, mean, _, inverse = _normalized(node, grouped, scale, bias, (2, 3))
    return y.reshape(x.shape), mean.flatten(), inverse.flatten()


@operator("BatchNormalization")
def batch_normalization(node: Node, x: Tensor, *parameters: Tensor, variance_gain: float = 1) -> list[Tensor]:
    # Before opset 14, asking for the statistics is what selects training.
    is_training, is_spatial = node.get("training_mode", node.outputs > 1), node.get("spatial", 1)
    if not is_spatial and not is_training and x.ndim > 2 and parameters[0].ndim == 1:
        node.note("spatial=0, but parameters for each channel")
        is_spatial = True
    if is_spatial:
        parameters = tuple(as_list(node, each, x) for each in parameters)
    shape = (x.shape[1:2] if is_spatial else x.shape[1:]) or (1,)
    _check_parameters(x, shape, *parameters)
    aligned = (shape + (1,) * x.ndim)[: max(x.ndim - 1, 0)]
    scale, bias, mean, variance = (parameter.reshape(aligned) for parameter in parameters)
    if not is_training:
        return [batch_norm(x, scale, bias, mean, variance, node["epsilon"])]

    def running(old: Tensor, new: Tensor, gain: float) -> Tensor:
        kept, added = node["momentum"], (1 - node["momentum"]) * gain
        return map(lambda old, new: expr.cast(old * kept + new * added, old.dtype), old, new)

    node.note_training_mode()
    y, *found, _ = _normalized(node, x, scale, bias, (0, *range(1 + len(shape), x.ndim)))
    found = [each.reshape(shape) for each in found]
    updated = [running(*each) for each in zip(parameters[2:], found, (1, variance_gain), strict=True)]
    return [y, *updated, *(cast(each, x.dtype) for each in found[: max(node.outputs - 3, 0)])]


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node, x: Tensor) -> Tensor:
    mean, variance = moments(x, normal_axes(node["axes"] or range(x.ndim), x.ndim))
    inverse = map(lambda variance: 1 / (root(variance) + node.get("epsilon", 1e-9)), variance, wide=True)
    return map(lambda x, mean, inverse: expr.cast((x - mean) * inverse, x.dtype), x, mean, inverse)


@operator("LpNormalization")
def _lp_normalization(node: Node, x: Tensor) -> Tensor:
    if (p := node["p"]) not in (1, 2):
        raise Error(f"p is {p}, but must be 1 or 2")
    total = reduce(map(abs if p == 1 else expr.square, x, wide=True), "sum", node["axis"], keepdims=True, wide=True)
    inverse = map(lambda sum: expr.where(sum == 0, 0, 1 / (sum if p == 1 else expr.sqrt(sum))), total, wide=True)
    return map(lambda x, inverse: expr.cast(x * inverse, x.dtype), x, inverse)
