"""Convolutions, over any number of axes."""

import math

from ipusim.errors import Error
from ipusim.graph.tensor import Axes, Tensor
from ipusim.kernels.matrix import Convolution, Sliding
from ipusim.layout.mappings import ceil_div
from ipusim.ops.blocks import launch_blocks
from ipusim.ops.elementwise import add
from ipusim.ops.linear import partials_type, zeros
from ipusim.ops.planning import Limits, Product, plan_product
from ipusim.ops.primitive import composite, primitive
from ipusim.ops.registry import Node, operator
from ipusim.ops.sliding import Padding, node_windows, output_field, padding_widths, sliding_windows


@primitive
def grouped_conv(x: Tensor, w: Tensor, sliding: tuple[Sliding, ...]) -> Tensor:
    """(batch, group, channel, *field) by (group, filter, channel, *taps), without padding."""
    graph, partials = x.graph, partials_type(x, w)
    (batch, groups, channels), filters = x.shape[:3], w.shape[1]
    field = output_field(x.shape[3:], sliding)
    if not x.size or not w.size:
        return zeros(x, (batch, groups, filters, *field))
    is_mapped = graph.mappings.is_mapped(x.view), graph.mappings.is_mapped(w.view)
    product = Product(groups, channels, filters, (batch, *field), sliding, x.view.storage, partials, is_mapped)
    tile_groups, tile_channels, tile_filters, tile_batch, *tile_field = plan_product(product, Limits.of(graph))
    kernel = Convolution(tile_batch, tile_channels, tile_filters, tuple(tile_field), sliding)
    shape = (ceil_div(channels, tile_channels), batch, groups, filters, *field)
    block = (1, tile_batch, tile_groups, tile_filters, *tile_field)
    return launch_blocks("convolution", kernel, (x, w), shape, block, partials)


@composite
def conv(
    x: Tensor, w: Tensor, *, strides: Axes = 1, dilations: Axes = 1, padding: int | Padding = 0, groups: int = 1
) -> Tensor:
    """Convolves x (batch, channel, *field) with w (filter, channel of a group, *taps), as ONNX and PyTorch do."""
    rank = x.ndim - 2
    if rank < 1 or w.ndim != x.ndim or groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise Error(f"weights of shape {w.shape} in {groups} group(s) do not suit an input of shape {x.shape}")
    sliding = list(sliding_windows(w.shape[2:], strides, dilations, rank))
    x = x.pad([(0, 0), (0, 0), *padding_widths(padding, rank)])
    field = output_field(x.shape[2:], sliding)
    for axis, window in enumerate(sliding):
        if window.taps == 1:
            # What a stride skips is then never sent.
            x, sliding[axis] = x.slice(2 + axis, step=window.stride), Sliding()
    if all(window.taps == 1 for window in sliding):
        # With no windows the field is one axis, which splits more evenly.
        x, w, sliding = x.reshape(*x.shape[:2], math.prod(field)), w.reshape(*w.shape[:2], 1), [Sliding()]
    x = x.reshape(x.shape[0], groups, w.shape[1], *x.shape[2:])
    y = grouped_conv(x, w.reshape(groups, w.shape[0] // groups, *w.shape[1:]), tuple(sliding))
    return y.reshape(x.shape[0], w.shape[0], *field)


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise Error(f"the bias has shape {bias.shape}, but there are {y.shape[1]} output channels")
    return y if bias is None else add(y, bias, axis=1)


def node_conv(node: Node, x: Tensor, w: Tensor) -> Tensor:
    """The convolution that a node's attributes describe."""
    if x.ndim != w.ndim or tuple(node.get("kernel_shape") or w.shape[2:]) != w.shape[2:]:
        raise Error(f"weights of shape {w.shape} do not suit kernel_shape or the input of shape {x.shape}")
    sliding, padding = node_windows(node, w.shape[2:], x.shape[2:])
    strides, dilations = [axis.stride for axis in sliding], [axis.dilation for axis in sliding]
    return conv(x, w, strides=strides, dilations=dilations, padding=padding, groups=node["group"])


@operator("Conv")
def _conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(node_conv(node, x, w), bias)
