"""Reductions over sliding windows."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ipusim.dtypes import Shape, compute_type
from ipusim.errors import Error
from ipusim.graph.tensor import Axes, Tensor
from ipusim.kernels import expr
from ipusim.kernels.matrix import Sliding
from ipusim.kernels.reduce import identity
from ipusim.kernels.vertices import Vertices
from ipusim.kernels.window import Window
from ipusim.layout.mappings import blocked, ceil_div
from ipusim.ops.elementwise import map
from ipusim.ops.planning import Limits, plan_window
from ipusim.ops.primitive import composite, launch, primitive
from ipusim.ops.reductions import reduce, reduce_mean
from ipusim.ops.registry import Node, operator
from ipusim.ops.sliding import Padding, node_windows, output_field, padding_widths, sliding_windows


@primitive
def slide(x: Tensor, operation: str, sliding: tuple[Sliding, ...], *, wide: bool = False) -> Tensor:
    """Reduces a window that slides along every axis, without padding."""
    graph, shape = x.graph, output_field(x.shape, sliding)
    y = graph.variable(shape, compute_type(x.dtype) if wide else x.dtype, full_precision=wide)
    if y.size:
        boxes = blocked(shape, plan_window(shape, sliding, x.view.storage, Limits.of(graph)))
        launch(graph, "window", Vertices(Window(operation, sliding), shape, boxes, (x.view,), (y.view,)))
    return y


def _pool(x: Tensor, operation: str, sliding: Sequence[Sliding], padding: Padding, *, wide: bool = False) -> Tensor:
    """Windows over the last axes."""
    lead = x.ndim - len(sliding)
    x = x.pad([(0, 0)] * lead + list(padding), identity(operation, x.dtype))
    if x.shape[lead:] == tuple(axis.taps for axis in sliding) == tuple(axis.extent for axis in sliding):
        return reduce(x, operation, range(lead, x.ndim), keepdims=True, wide=wide)
    return slide(x, operation, (Sliding(),) * lead + tuple(sliding), wide=wide)


@composite
def pool(
    x: Tensor, operation: str, window: Shape, *, strides: Axes = 1, dilations: Axes = 1, padding: int | Padding = 0
) -> Tensor:
    """The "sum", "max" or "min" of each window over the last axes. Padding counts for nothing."""
    if operation not in ("sum", "max", "min") or not 0 < len(window) <= x.ndim:
        raise Error(f"cannot take the {operation!r} of {window} windows of {x.shape}; pool takes a sum, max or min")
    sliding = sliding_windows(window, strides, dilations, len(window))
    return _pool(x, operation, sliding, padding_widths(padding, len(window)))


def _node_pooling(node: Node, x: Tensor) -> tuple[tuple[Sliding, ...], Padding, Padding]:
    """A node's windows, its own padding, and that padding with what `ceil_mode` adds."""
    if x.ndim < 3:
        raise Error(f"the input must have a batch, channels and a field, not the shape {x.shape}")
    sliding, padding = node_windows(node, tuple(node["kernel_shape"]), x.shape[2:])
    if not node.get("ceil_mode") or node.get("auto_pad") == "VALID":
        return sliding, padding, padding
    extended = []
    for size, axis, (before, after) in zip(x.shape[2:], sliding, padding, strict=True):
        outputs = ceil_div(size + before + after - axis.extent, axis.stride) + 1
        # A last window that would start in the padding is left out.
        outputs -= (outputs - 1) * axis.stride >= size + before
        extended.append((before, max(axis.span(outputs) - size - before, 0)))
    return sliding, padding, extended


@operator("MaxPool")
def _max_pool(node: Node, x: Tensor) -> Tensor:
    sliding, _, padding = _node_pooling(node, x)
    return _pool(x, "max", sliding, padding)


@operator("AveragePool")
def _average_pool(node: Node, x: Tensor) -> Tensor:
    sliding, own_padding, padding = _node_pooling(node, x)
    total = _pool(x, "sum", sliding, padding, wide=True)
    counts = []
    for size, outputs, axis, (before, after) in zip(x.shape[2:], total.shape[2:], sliding, own_padding, strict=True):
        taps = np.arange(outputs)[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation - before
        counts.append((taps < size + after if node.get("count_include_pad") else (taps >= 0) & (taps < size)).sum(1))
    if all(len(set(each.tolist())) == 1 for each in counts):
        divisor = x.graph.full((), math.prod(int(each[0]) for each in counts), total.dtype)
    else:
        table = functools.partial(functools.reduce, np.multiply.outer, [each.astype(total.dtype) for each in counts])
        divisor = x.graph.lazy_constant(total.shape[2:], total.dtype, table)
    return map(lambda total, count: expr.cast(total / count, x.dtype), total, divisor)


@operator("GlobalAveragePool")
def _global_average_pool(node: Node, x: Tensor) -> Tensor:
    return reduce_mean(x, range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def _global_max_pool(node: Node, x: Tensor) -> Tensor:
    return reduce(x, "max", range(2, x.ndim), keepdims=True)


@operator("LRN")
def _local_response_normalization(node: Node, x: Tensor) -> Tensor:
    size = node["size"]
    if x.ndim < 2 or size < 1:
        raise Error(f"cannot normalise {x.shape} over {size} channels")
    others = x.ndim - 2
    sliding, padding = [Sliding(size)] + [Sliding()] * others, [((size - 1) // 2, size // 2)] + [(0, 0)] * others
    total = _pool(map(expr.square, x, wide=True), "sum", sliding, padding, wide=True)
    factor, bias, beta = node["alpha"] / size, node["bias"], node["beta"]
    return map(lambda x, total: expr.cast(x / (bias + factor * total) ** beta, x.dtype), x, total)
