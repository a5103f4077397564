"""Reductions over sliding windows."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ipusim.dtypes import INT64, Array, Shape
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.window import Sliding, count_taps
from ipusim.layout.boxes import strides_of
from ipusim.layout.mappings import ceil_div
from ipusim.ops.composites.reductions import reduce_mean
from ipusim.ops.onnx.window_attributes import node_padding, node_sliding, node_windows
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import gather, scatter_rows
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.sliding import Padding
from ipusim.ops.primitives.tables import iota, table
from ipusim.ops.primitives.window import find_taps, over_all_axes, pool_last_axes
from ipusim.ops.registry import Node, operator
from ipusim.support.host_memory import require_host_memory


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


def _indices(x: Tensor, y: Tensor, sliding: Sequence[Sliding], padding: Padding, steps: Shape) -> Tensor:
    """Where in the flattened x each maximum is, if a move along each axis is so many elements."""

    def index(tap: Expr, total: Expr, *outputs: Expr) -> Expr:
        for window, output, (before, _), step in zip(sliding, outputs, padding, steps, strict=True):
            total += output * (window.stride * step) - before * step
        return expr.where(tap < 0, -1, total)

    def offsets() -> Array:
        along = (np.array(window.offsets) * step for window, step in zip(sliding, steps, strict=True))
        return np.ravel(functools.reduce(np.add.outer, along))

    # A table is far quicker on the tiles than dividing a tap's number by the window's sizes.
    taps = find_taps(x, y, tuple(sliding), padding)
    within = gather(table(x.graph, (count_taps(sliding),), INT64, offsets), cast(taps, INT64))
    return map(index, taps, within, *(iota(x.graph, y.shape, axis) for axis in range(y.ndim)))


@operator("MaxPool")
def _max_pool(node: Node, x: Tensor) -> list[Tensor]:
    sliding, _, padding = _node_pooling(node, x)
    y, steps = pool_last_axes(x, "max", sliding, padding), strides_of(x.shape)
    if node.outputs == 1:
        return [y]
    if node["storage_order"]:
        steps = steps[:2] + strides_of(x.shape[:1:-1])[::-1]
    return [y, _indices(x, y, *over_all_axes(x, sliding, padding), steps)]


@operator("MaxUnpool")
def _max_unpool(node: Node, x: Tensor, indices: Tensor, output_shape: Tensor | None = None) -> Tensor:
    if x.ndim < 3 or x.shape != indices.shape:
        raise Error(f"the input and the indices must have one shape with a field, not {x.shape} and {indices.shape}")
    axes = zip(
        x.shape[2:], node_sliding(node, node["kernel_shape"], x.ndim - 2), node_padding(node, x.ndim - 2), strict=True
    )
    shape = node.ints("output_shape", output_shape) or [
        *x.shape[:2],
        *(a.span(size) - sum(pads) for size, a, pads in axes),
    ]
    if len(shape) != x.ndim:
        raise Error(f"output_shape {shape} must have the rank of {x.shape}")
    y = x.graph.full(shape, 0, x.dtype)
    indices = checked(indices, "an index", 0, y.size - 1).reshape(1, x.size)
    return scatter_rows(y.reshape(1, y.size, 1), indices, x.reshape(1, x.size, 1), "replace").reshape(shape)


def _norm(x: Tensor, p: int, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if p < 1:
        raise Error(f"p must be 1 or more, not {p}")

    def root(total: Expr) -> Expr:
        # The root of 0 has an infinite slope, which would make the gradient NaN.
        return expr.cast(expr.where(total == 0, 0, expr.sqrt(total) if p == 2 else total ** (1 / p)), x.dtype)

    return map(root, add_up(map(lambda x: (abs(x) if p % 2 else x) ** p, x, wide=True)))


@operator("LpPool")
def _lp_pool(node: Node, x: Tensor) -> Tensor:
    sliding, _, padding = _node_pooling(node, x)
    return _norm(x, node["p"], lambda powers: pool_last_axes(powers, "sum", sliding, padding, wide=True))


@operator("GlobalLpPool")
def _global_lp_pool(node: Node, x: Tensor) -> Tensor:
    return _norm(x, node["p"], lambda powers: reduce(powers, "sum", range(2, x.ndim), keepdims=True, wide=True))


def _counted_padding(sliding: Sequence[Sliding], own: Padding, extended: Padding) -> Padding:
    """The padding that `count_include_pad` counts. The specification does not say if what `ceil_mode` adds is padding.

    For PyTorch and onnxruntime it is not. For ONNX's reference it is, and ONNX's tests of dilated windows demand that.
    But the reference moves the windows where more than one element is added, so it is no guide there.
    """
    added = max(longer - after for (_, after), (_, longer) in zip(own, extended, strict=True))
    return extended if added == 1 and any(axis.dilation > 1 for axis in sliding) else own


@operator("AveragePool")
def _average_pool(node: Node, x: Tensor) -> Tensor:
    sliding, own_padding, padding = _node_pooling(node, x)
    total = pool_last_axes(x, "sum", sliding, padding, wide=True)
    counts, counted = [], _counted_padding(sliding, own_padding, padding)
    for size, outputs, axis, (before, after) in zip(x.shape[2:], total.shape[2:], sliding, counted, strict=True):
        require_host_memory(outputs * INT64.itemsize * 4, f"counting the taps of {outputs:,} windows")
        starts = np.arange(outputs) * axis.stride - before
        ends = (-before, size + after) if node.get("count_include_pad") else (0, size)
        first, stop = (np.clip(-((starts - end) // axis.dilation), 0, axis.taps) for end in ends)
        counts.append(stop - first)
    if all(len(each) and each.min() == each.max() for each in counts):
        divisor = x.graph.full((), math.prod(int(each[0]) for each in counts), total.dtype)
    else:
        products = functools.partial(functools.reduce, np.multiply.outer, [each.astype(total.dtype) for each in counts])
        divisor = x.graph.lazy_constant(total.shape[2:], total.dtype, products)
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
    total = pool_last_axes(map(expr.square, x, wide=True), "sum", sliding, padding, wide=True)
    factor, bias, beta = node["alpha"] / size, node["bias"], node["beta"]
    return map(lambda x, total: expr.cast(x / (bias + factor * total) ** beta, x.dtype), x, total)
