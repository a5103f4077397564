"""Convolutions and transposed convolutions, over any number of axes. Each is the other's gradient."""

import math
from collections.abc import Sequence
from functools import partial

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.graph.tensor import Axes, Tensor, check_tensors
from ipusim.kernels.convolution import Convolution, WeightsGradient
from ipusim.kernels.window import Sliding
from ipusim.layout.mappings import ceil_div
from ipusim.ops.blocks import launch_blocks, rearranged
from ipusim.ops.elementwise import add
from ipusim.ops.linear import partials_type, zeros
from ipusim.ops.planning import Limits
from ipusim.ops.primitive import Gradients, composite, gradient_of, primitive
from ipusim.ops.products import (
    COLUMNS,
    FIELD,
    GROUPS,
    INNER,
    Cut,
    Product,
    block_for,
    in_slices,
    plan_product,
    plan_weights_gradient,
)
from ipusim.ops.registry import Node, operator
from ipusim.ops.sliding import (
    Padding,
    cropped,
    framed,
    node_sliding,
    node_windows,
    output_field,
    padded,
    padding_widths,
    sliding_windows,
    transposed_frame,
)


def _product(x: Tensor, other: Tensor, y_shape: Shape, sliding: tuple[Sliding, ...]) -> Product:
    batch, groups, filters, *field = y_shape
    return Product.of(x, other, (groups, x.shape[2], filters, batch, *field), partials_type(x, other), sliding)


def _output_shape(x: Tensor, w: Tensor, sliding: tuple[Sliding, ...]) -> Shape:
    return (*x.shape[:2], w.shape[1], *output_field(x.shape[3:], sliding))


def grouped_conv(x: Tensor, w: Tensor, sliding: tuple[Sliding, ...], padding: Padding) -> Tensor:
    """(batch, group, channel, *field) by (group, filter, channel, *taps). No gradient is computed for the padding."""
    product = _product(x, w, _output_shape(padded(x, padding), w, sliding), sliding)
    ways = {GROUPS: Cut(1, 0, 1), COLUMNS: Cut(None, 1, 2), FIELD: Cut(0, None, 0)}
    return in_slices(partial(_parallel_conv, sliding=sliding, padding=padding), x, w, product, plan_product, ways)


@primitive
def _parallel_conv(x: Tensor, w: Tensor, planned: Product, sliding: tuple[Sliding, ...], padding: Padding) -> Tensor:
    x = padded(x, padding)
    shape = _output_shape(x, w, sliding)
    product = _product(x, w, shape, sliding)
    if not x.size or not w.size:
        return zeros(x, shape)
    groups, channels, filters, batch, *field = block_for(product.sizes, planned, plan_product, Limits.of(x.graph))
    kernel = Convolution(batch, channels, filters, tuple(field), sliding)
    shape, block = (ceil_div(x.shape[2], channels), *shape), (1, batch, groups, filters, *field)
    return launch_blocks("convolution", kernel, rearranged(x, w), shape, block, product.partials)


def weights_gradient(x: Tensor, dy: Tensor, sliding: tuple[Sliding, ...]) -> Tensor:
    """The gradient of `grouped_conv` for its weights, given the padded input."""
    ways = {GROUPS: Cut(1, 1, 0), COLUMNS: Cut(None, 2, 1), INNER: Cut(2, None, 2)}
    product = _product(x, dy, dy.shape, sliding)
    return in_slices(partial(_parallel_gradient, sliding=sliding), x, dy, product, plan_weights_gradient, ways)


@primitive
def _parallel_gradient(x: Tensor, dy: Tensor, planned: Product, sliding: tuple[Sliding, ...]) -> Tensor:
    product = _product(x, dy, dy.shape, sliding)
    taps = tuple(axis.taps for axis in sliding)
    shape = (*dy.shape[1:3], x.shape[2], *taps)
    if not x.size or not dy.size:
        return zeros(x, shape)
    groups, channels, filters, batch, *field = block_for(
        product.sizes, planned, plan_weights_gradient, Limits.of(x.graph)
    )
    kernel = WeightsGradient(batch, channels, filters, tuple(field), sliding)
    parts = tuple(map(ceil_div, product.sizes[FIELD:], (batch, *field)))
    block = (*[1] * len(parts), groups, filters, channels, *taps)
    # Both operands have their channels together, and this sum runs over the field.
    operands = rearranged(x, dy, always=True)
    return launch_blocks("weights' gradient", kernel, operands, parts + shape, block, product.partials, len(parts))


@gradient_of(_parallel_conv)
def _conv_gradient(
    dy: Tensor, y: Tensor, x: Tensor, w: Tensor, _: Product, sliding: tuple[Sliding, ...], padding: Padding
) -> Gradients:
    return [
        lambda: _transposed(dy, w, sliding, [before for before, _ in padding], x.shape[3:]),
        lambda: weights_gradient(padded(x, padding), dy, sliding),
    ]


def _convolve(x: Tensor, w: Tensor, sliding: Sequence[Sliding], padding: Padding) -> Tensor:
    """`grouped_conv`, with views in place of windows of one tap."""
    sliding, padding = list(sliding), list(padding)
    field = output_field(padded(x, padding).shape[3:], sliding)
    for axis, window in enumerate(sliding):
        if window.taps == 1:
            # What a stride skips is then never sent.
            before, after = padding[axis]
            x = framed(x, 3 + axis, -before, x.shape[3 + axis] + after).slice(3 + axis, step=window.stride)
            sliding[axis], padding[axis] = Sliding(), (0, 0)
    if all(window.taps == 1 for window in sliding):
        # With no windows the field is one axis, which splits more evenly.
        x, w = x.reshape(*x.shape[:3], math.prod(field)), w.reshape(*w.shape[:3], 1)
        sliding, padding = [Sliding()], [(0, 0)]
    y = grouped_conv(x, w, tuple(sliding), tuple(padding))
    return y.reshape(y.shape[:3] + field)


def _transposed(x: Tensor, w: Tensor, sliding: Sequence[Sliding], starts: Sequence[int], field: Shape) -> Tensor:
    """Spreads x (batch, group, channel, *field) through w (group, channel, filter, *taps). Keeps `field` from `starts`.

    Outputs a stride apart use the same taps. So each phase of the stride becomes a filter of one convolution without
    strides, and views interleave the results. Putting zeros between the inputs would multiply the work by the stride.
    """
    if not x.size or not w.size or 0 in field:
        return zeros(x, (*x.shape[:2], w.shape[2], *field))
    rank, windows, padding, skips = len(field), [], [], []
    for axis, (window, start, size) in enumerate(zip(sliding, starts, field, strict=True)):
        stride, dilation, place = window.stride, window.dilation, 3 + 2 * axis
        if stride > 1:
            w, dilation = w.dilate(place, dilation), 1
        taps, phases = ceil_div(w.shape[place], stride), min(w.shape[place], stride)
        # Where the taps need filling up anyway, doing so in front lines the phases up with the first output.
        lead = -start % stride if -start % stride <= taps * phases - w.shape[place] else 0
        w = framed(w, place, -lead, taps * phases - lead)
        w = w.reshape(*w.shape[:place], taps, phases, *w.shape[place + 1 :]).slice(place, step=-1)
        first, skip = divmod(start + lead, stride)
        x, widths = cropped(x, 3 + axis, first - (taps - 1) * dilation, first + ceil_div(skip + size, stride))
        windows.append(Sliding(taps, 1, dilation))
        padding.append(widths)
        skips.append(skip)
    (groups, channels, filters), all_phases = w.shape[:3], w.shape[4::2]
    w = w.transpose(0, 2, *range(4, w.ndim, 2), 1, *range(3, w.ndim, 2))
    y = _convolve(x, w.reshape(groups, -1, channels, *w.shape[-rank:]), windows, padding)
    y = y.reshape(*y.shape[:2], filters, *all_phases, *y.shape[3:])
    y = y.transpose(0, 1, 2, *(position for axis in range(3, 3 + rank) for position in (axis + rank, axis)))
    for axis, (window, skip, size) in enumerate(zip(sliding, skips, field, strict=True), 3):
        y = framed(y, axis + 1, 0, window.stride)
        y = y.reshape(*y.shape[:axis], -1, *y.shape[axis + 2 :]).slice(axis, skip, skip + size)
    return y


def _in_groups(x: Tensor, axis: int, groups: int) -> Tensor:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


@composite
def conv(
    x: Tensor, w: Tensor, *, strides: Axes = 1, dilations: Axes = 1, padding: int | Padding = 0, groups: int = 1
) -> Tensor:
    """Convolves x (batch, channel, *field) with w (filter, channel of a group, *taps), as ONNX and PyTorch do."""
    check_tensors(x, w)
    rank = x.ndim - 2
    if rank < 1 or w.ndim != x.ndim or groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise Error(f"weights of shape {w.shape} in {groups} group(s) do not suit an input of shape {x.shape}")
    sliding = sliding_windows(w.shape[2:], strides, dilations, rank)
    y = _convolve(_in_groups(x, 1, groups), _in_groups(w, 0, groups), sliding, padding_widths(padding, rank))
    return y.reshape(x.shape[0], w.shape[0], *y.shape[3:])


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise Error(f"the bias has shape {bias.shape}, but there are {y.shape[1]} output channels")
    return y if bias is None else add(y, bias, axis=1)


def kernel_shape(node: Node, x: Tensor, w: Tensor) -> Shape:
    if x.ndim < 3 or x.ndim != w.ndim or tuple(node.get("kernel_shape") or w.shape[2:]) != w.shape[2:]:
        raise Error(f"weights of shape {w.shape} do not suit kernel_shape or the input of shape {x.shape}")
    return w.shape[2:]


def node_conv(node: Node, x: Tensor, w: Tensor) -> Tensor:
    """The convolution that a node's attributes describe."""
    sliding, padding = node_windows(node, kernel_shape(node, x, w), x.shape[2:])
    strides, dilations = [axis.stride for axis in sliding], [axis.dilation for axis in sliding]
    return conv(x, w, strides=strides, dilations=dilations, padding=padding, groups=node["group"])


@operator("Conv")
def _conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(node_conv(node, x, w), bias)


@operator("ConvTranspose")
def _conv_transpose(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    groups, sliding = node["group"], node_sliding(node, kernel_shape(node, x, w), x.ndim - 2)
    if groups < 1 or x.shape[1] != w.shape[0] or w.shape[0] % groups:
        raise Error(f"weights of shape {w.shape} in {groups} group(s) do not suit an input of shape {x.shape}")
    starts, field = transposed_frame(node, x.shape[2:], sliding)
    y = _transposed(_in_groups(x, 1, groups), _in_groups(w, 0, groups), sliding, starts, field)
    return with_bias(y.reshape(x.shape[0], groups * w.shape[1], *field), bias)
