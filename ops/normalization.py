"""Softmax and the normalisations."""

import math

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.graph.tensor import Axes, Tensor, normal_axes, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.elementwise import cast, map
from ipusim.ops.primitive import Gradients, gradient_of, is_wide, primitive
from ipusim.ops.reductions import reduce, root
from ipusim.ops.registry import Node, onnx_type, operator


@primitive
def softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    powers = map(lambda x, top: expr.exp(x - top), x, reduce(x, "max", axes, keepdims=True))
    total = reduce(powers, "sum", axes, keepdims=True, wide=True)
    return map(lambda power, share: expr.cast(power * share, x.dtype), powers, map(expr.reciprocal, total, wide=True))


@gradient_of(softmax)
def _softmax_gradient(dy: Tensor, y: Tensor, x: Tensor, axes: Axes = -1) -> Gradients:
    def change(dy: Expr, y: Expr, mean: Expr) -> Expr:
        # A row that is all masked is NaN. PyTorch's attention replaces it with zeros, and then it passes nothing back.
        return expr.cast(expr.where(expr.isnan(y) & (dy == 0), 0, y * (dy - mean)), x.dtype)

    def gradient() -> Tensor:
        return map(change, dy, y, reduce(map(lambda dy, y: dy * y, dy, y), "sum", axes, keepdims=True, wide=True))

    return [gradient]


def softmax_axes(node: Node, x: Tensor) -> Axes:
    """Before opset 13, the axis stands for itself and all after it."""
    axis = normal_axis(node["axis"], x.ndim)
    return axis if node.opset >= 13 else range(axis, x.ndim)


@operator("Softmax")
def _softmax(node: Node, x: Tensor) -> Tensor:
    return softmax(x, softmax_axes(node, x))


def _mean(x: Tensor, axes: Shape) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return map(lambda total: total / count, reduce(x, "sum", axes, keepdims=True, wide=True), wide=True)


def _moments(x: Tensor, axes: Shape) -> tuple[Tensor, Tensor]:
    """The mean and the variance, both wide. Two passes, since the mean of squares cancels where the mean is large."""
    mean = _mean(x, axes)
    return mean, _mean(map(lambda x, mean: expr.square(x - mean), x, mean, wide=True), axes)


def _inverse_root(square: Tensor, epsilon: float) -> Tensor:
    return map(lambda square: expr.reciprocal(expr.sqrt(square + epsilon)), square, wide=True)


@primitive
def normalize(x: Tensor, scale: Tensor, bias: Tensor, axes: Shape, epsilon: float) -> tuple[Tensor, ...]:
    """The result, the mean, the variance, and 1 / sqrt(variance + epsilon). The three tensors have one shape."""
    mean, variance = _moments(x, axes)
    inverse = _inverse_root(variance, epsilon)

    def normalized(x: Expr, mean: Expr, inverse: Expr, scale: Expr, shift: Expr) -> Expr:
        y = (x - mean) * inverse * scale
        return expr.cast(y if shift.constant == 0 else y + shift, x.dtype)

    return map(normalized, x, mean, inverse, scale, bias), mean, variance, inverse


@gradient_of(normalize)
def _normalize_gradient(
    incoming: tuple[Tensor | None, ...],
    results: tuple[Tensor, ...],
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    axes: Shape,
    epsilon: float,
) -> Gradients:
    _, mean, _, inverse = results
    dy, *of_statistics = (d or x.graph.full(y.shape, 0, y.dtype) for d, y in zip(incoming, results, strict=True))
    count = math.prod(x.shape[axis] for axis in axes)

    def of_input() -> Tensor:
        """Beside its own result, an element moves the mean by 1 / count, and the variance by 2 (x - mean) / count."""
        dmean, dvariance, dinverse = of_statistics
        plain = map(lambda dy, scale: dy * scale, dy, scale, wide=True)
        tilted = map(lambda dy, scale, x, mean: dy * scale * (x - mean), dy, scale, x, mean, wide=True)
        plain, tilted = (reduce(each, "sum", axes, keepdims=True, wide=True) for each in (plain, tilted))
        shift = map(lambda plain, i, dmean: (dmean - plain * i) / count, plain, inverse, dmean, wide=True)
        slope = map(
            lambda tilted, i, dv, di: (2 * dv - (tilted + di) * i * i * i) / count,
            *(tilted, inverse, dvariance, dinverse),
            wide=True,
        )
        return map(
            lambda dy, scale, i, x, mean, a, b: expr.cast(dy * scale * i + (x - mean) * a + b, x.dtype),
            *(dy, scale, inverse, x, mean, slope, shift),
            wide=is_wide(x),
        )

    def of_scale() -> Tensor:
        return map(lambda dy, x, mean, i: expr.cast(dy * (x - mean) * i, scale.dtype), dy, x, mean, inverse)

    return [of_input, of_scale, lambda: cast(dy, bias.dtype)]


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
    inverse = _inverse_root(_mean(map(expr.square, x, wide=True), _trailing_axes(node, x)), node["epsilon"])
    return map(lambda x, i, scale: expr.cast(x * i * scale, scale.dtype), x, inverse, scale.broadcast_to(x.shape))


def _check_parameters(x: Tensor, shape: Shape, *parameters: Tensor) -> None:
    for parameter in parameters:
        if parameter.shape != shape:
            raise Error(f"for an input of {x.shape} each parameter must have the shape {shape}, not {parameter.shape}")


@operator("InstanceNormalization", "GroupNormalization")
def _group_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    if x.ndim < 2:
        raise Error(f"the input must be (batch, channel, ...), not {x.shape}")
    batch, channels = x.shape[:2]
    groups = node.get("num_groups", channels)
    if groups < 1 or channels % groups:
        raise Error(f"{channels} channels do not divide into {groups} groups")
    # Before opset 21 a group's channels share their scale and bias.
    _check_parameters(x, (groups if node.opset < 21 else channels,), scale, bias)
    grouped = x.reshape(batch, groups, channels // groups, math.prod(x.shape[2:]))
    scale, bias = scale.reshape(groups, -1, 1), bias.reshape(groups, -1, 1)
    return _normalized(node, grouped, scale, bias, (2, 3))[0].reshape(x.shape)


@operator("BatchNormalization")
def _batch_normalization(node: Node, x: Tensor, *parameters: Tensor) -> list[Tensor]:
    shape = (x.shape[1:2] if node.get("spatial", 1) else x.shape[1:]) or (1,)
    _check_parameters(x, shape, *parameters)
    aligned = (shape + (1,) * x.ndim)[: max(x.ndim - 1, 0)]
    scale, bias, mean, variance = (parameter.reshape(aligned) for parameter in parameters)
    # Before opset 14, asking for the statistics is what selects training.
    if not node.get("training_mode", node.outputs > 1):
        factor = map(lambda scale, variance: scale / expr.sqrt(variance + node["epsilon"]), scale, variance, wide=True)
        shift = map(lambda bias, mean, factor: bias - mean * factor, bias, mean, factor, wide=True)
        return [map(lambda x, factor, shift: expr.cast(x * factor + shift, x.dtype), x, factor, shift)]

    def running(old: Expr, new: Expr) -> Expr:
        return expr.cast(old * node["momentum"] + new * (1 - node["momentum"]), old.dtype)

    y, *found, _ = _normalized(node, x, scale, bias, (0, *range(1 + len(shape), x.ndim)))
    found = [each.reshape(shape) for each in found]
    updated = [map(running, old, new) for old, new in zip(parameters[2:], found, strict=True)]
    return [y, *updated, *(cast(each, x.dtype) for each in found[: max(node.outputs - 3, 0)])]


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node, x: Tensor) -> Tensor:
    mean, variance = _moments(x, normal_axes(node["axes"] or range(x.ndim), x.ndim))
    inverse = map(lambda variance: 1 / (root(variance) + node.get("epsilon", 1e-9)), variance, wide=True)
    return map(lambda x, mean, inverse: expr.cast((x - mean) * inverse, x.dtype), x, mean, inverse)


@operator("LpNormalization")
def _lp_normalization(node: Node, x: Tensor) -> Tensor:
    if (p := node["p"]) not in (1, 2):
        raise Error(f"p is {p}, but must be 1 or 2")
    total = reduce(map(abs if p == 1 else expr.square, x, wide=True), "sum", node["axis"], keepdims=True, wide=True)
    inverse = map(lambda sum: expr.where(sum == 0, 0, 1 / (sum if p == 1 else expr.sqrt(sum))), total, wide=True)
    return map(lambda x, inverse: expr.cast(x * inverse, x.dtype), x, inverse)
