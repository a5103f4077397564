"""Normalisation by a mean and a variance, which are computed in float32."""

import math

from ipusim.dtypes import Shape
from ipusim.ir.tensor import Tensor, is_wide
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.composite import composite, with_gradient
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.operation import Gradients
from ipusim.ops.primitives.reduce import reduce


def _mean(x: Tensor, axes: Shape) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return map(lambda total: total / count, reduce(x, "sum", axes, keepdims=True, wide=True), wide=True)


def moments(x: Tensor, axes: Shape) -> tuple[Tensor, Tensor]:
    """The mean and the variance, both wide. Two passes, since the mean of squares cancels where the mean is large."""
    mean = _mean(x, axes)
    return mean, _mean(map(lambda x, mean: expr.square(x - mean), x, mean, wide=True), axes)


def _inverse_root(square: Tensor, epsilon: float) -> Tensor:
    return map(lambda square: expr.reciprocal(expr.sqrt(square + epsilon)), square, wide=True)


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


@with_gradient(_normalize_gradient)
def normalize(x: Tensor, scale: Tensor, bias: Tensor, axes: Shape, epsilon: float) -> tuple[Tensor, ...]:
    """The result, the mean, the variance, and 1 / sqrt(variance + epsilon). The three tensors have one shape."""
    mean, variance = moments(x, axes)
    inverse = _inverse_root(variance, epsilon)

    def normalized(x: Expr, mean: Expr, inverse: Expr, scale: Expr, shift: Expr) -> Expr:
        y = (x - mean) * inverse * scale
        return expr.cast(y if shift.constant == 0 else y + shift, x.dtype)

    return map(normalized, x, mean, inverse, scale, bias), mean, variance, inverse


def rms_normalize(x: Tensor, scale: Tensor, axes: Shape, epsilon: float) -> Tensor:
    """The result has the type of `scale`."""
    inverse = _inverse_root(_mean(map(expr.square, x, wide=True), axes), epsilon)
    return map(lambda x, i, scale: expr.cast(x * i * scale, scale.dtype), x, inverse, scale.broadcast_to(x.shape))


@composite
def batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """With stored statistics, as in inference."""
    factor = map(lambda scale, variance: scale / expr.sqrt(variance + epsilon), scale, variance, wide=True)
    shift = map(lambda bias, mean, factor: bias - mean * factor, bias, mean, factor, wide=True)
    return map(lambda x, factor, shift: expr.cast(x * factor + shift, x.dtype), x, factor, shift)
