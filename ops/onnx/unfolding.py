"""Operators on the unrolled patches of a convolution."""

import functools
import math

from ipusim.dtypes import BOOL, compute_type
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.window import Sliding, count_taps
from ipusim.ops.onnx.convolution import kernel_shape, with_bias
from ipusim.ops.onnx.sampling import Neighbours, clipped, sample
from ipusim.ops.onnx.window_attributes import node_padding, node_sliding, node_windows
from ipusim.ops.primitives.convolution import conv
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.sliding import framed, output_field, padded
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator


def _overlapped(x: Tensor, axis: int, window: Sliding, start: int, size: int) -> list[Tensor]:
    """Lays the windows of axes (window, tap) along one axis. Those that overlap go to different terms."""
    x = x.dilate(axis + 1, window.dilation)
    terms = []
    for first in sorted({offset - offset % window.stride for offset in window.offsets}):
        cells = framed(x, axis + 1, first, first + window.stride)
        cells = cells.reshape(*x.shape[:axis], x.shape[axis] * window.stride, *x.shape[axis + 2 :])
        terms.append(framed(cells, axis, start - first, start - first + size))
    return terms


@operator("Col2Im")
def _col2im(node: Node, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    field, dtype = node.required_ints("image_shape", image_shape), x.dtype
    rank, image = len(field), x.graph.full(field, 0)
    sliding, padding = (
        node_sliding(node, node.required_ints("block_shape", block_shape), rank),
        node_padding(node, rank),
    )
    windows, taps = output_field(padded(image, padding).shape, sliding), count_taps(sliding)
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != math.prod(windows):
        raise Error(
            f"the input must be (batch, channels * {taps}, {math.prod(windows)}) for these blocks, not {x.shape}"
        )

    def add_up(is_last: bool, *terms: Expr) -> Expr:
        total = functools.reduce(lambda a, b: a | b if dtype == BOOL else a + b, terms)
        return expr.cast(total, dtype if is_last else compute_type(dtype))

    x = x.reshape(x.shape[0], x.shape[1] // taps, *(axis.taps for axis in sliding), *windows)
    x = x.transpose(0, 1, *(position for axis in range(2, 2 + rank) for position in (axis + rank, axis)))
    for axis, (window, (before, _), size) in enumerate(zip(sliding, padding, field, strict=True)):
        x = map(functools.partial(add_up, axis == rank - 1), *_overlapped(x, 2 + axis, window, before, size))
    return x


@operator("DeformConv")
def _deform_conv(
    node: Node, x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    taps, groups, offset_groups = kernel_shape(node, x, w), node["group"], node["offset_group"]
    (batch, channels), field, rank = x.shape[:2], x.shape[2:], len(taps)
    sliding, padding = node_windows(node, taps, field)
    outputs, count = output_field(padded(x, padding).shape[2:], sliding), math.prod(taps)
    if offset_groups < 1 or channels % offset_groups or channels != w.shape[1] * groups:
        raise Error(
            f"group {groups}, offset_group {offset_groups} and weights {w.shape} do not suit {channels} channels"
        )
    for name, tensor, each in (("offset", offsets, rank), ("mask", mask, 1)):
        if tensor and tensor.shape != (wanted := (batch, offset_groups * count * each, *outputs)):
            raise Error(f"{name} must have the shape {wanted}, not {tensor.shape}")
    shape, points = (batch * offset_groups, *taps, *outputs), count * math.prod(outputs)

    def coordinates(axis: int) -> Tensor:
        window, (before, _) = sliding[axis], padding[axis]
        moves = offsets.reshape(shape[0], *taps, rank, *outputs).move_axis(1 + rank, 0)[axis]
        return map(
            lambda move, tap, output: clipped(
                move + (output * window.stride + tap * window.dilation - before), -2, field[axis] + 1
            ),
            *(moves, iota(x.graph, shape, 1 + axis), iota(x.graph, shape, 1 + rank + axis)),
            wide=True,
        ).reshape(shape[0], points)

    neighbours = Neighbours(field, [coordinates(axis) for axis in range(rank)])
    patches = sample(x.reshape(shape[0], channels // offset_groups, *field), neighbours)
    if mask:
        patches = map(lambda value, factor: value * factor, patches, mask.reshape(shape[0], 1, points))
    w = w.reshape(w.shape[0], w.shape[1] * count, *[1] * rank)
    return with_bias(conv(patches.reshape(batch, channels * count, *outputs), w, groups=groups), bias)
