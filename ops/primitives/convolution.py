"""The convolution over any number of axes, and its gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ipusim.dtypes import DType, Ints, Shape
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Lane, Result
from ipusim.ir.tensor import Axes, Tensor, check_tensors
from ipusim.kernels import convolution
from ipusim.kernels.vertices import Cycles
from ipusim.kernels.window import Sliding, count_taps
from ipusim.layout.mappings import ceil_div
from ipusim.ops.emitting.blocks import launch_blocks, rearranged
from ipusim.ops.primitives.map import zeros
from ipusim.ops.primitives.matmul import check_factors
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.sliding import (
    Padding,
    cropped,
    framed,
    output_field,
    padded,
    padding_widths,
    sliding_windows,
)
from ipusim.planning.products import Axis, Multiplying
from ipusim.planning.search import emit_product
from ipusim.targets.target import Target


@dataclass(frozen=True)
class Convolution(Multiplying):
    """(batch, group, channel, *field) by (group, filter, channel, *taps). No gradient is computed for the padding."""

    sliding: tuple[Sliding, ...]
    padding: tuple[tuple[int, int], ...]

    def results(self, x: Tensor, w: Tensor) -> Result:
        check_factors(x, w)
        return Result(_output_shape(padded(x, self.padding), w, self.sliding), x.dtype)

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor, w: Tensor) -> Gradients:
        return [
            lambda: transposed(dy, w, self.sliding, [before for before, _ in self.padding], x.shape[3:]),
            lambda: x.graph.apply(WeightsGradient(self.sliding), padded(x, self.padding), dy)[0],
        ]

    def lanes(self, a: Tensor, b: Tensor, *others: Tensor) -> list[Lane]:
        return super().lanes(padded(a, self.padding), b)

    def reductions(self, a: Tensor, b: Tensor, *others: Tensor) -> list[tuple[str, tuple[int | None, ...]]]:
        return super().reductions(padded(a, self.padding), b)

    def axes(self, x: Tensor, w: Tensor) -> tuple[Axis, ...]:
        (batch, groups, channels, *_), field = x.shape, output_field(x.shape[3:], self.sliding)
        return (
            Axis("groups", groups, 1, 0, 1, has_vectors=channels == 1),
            Axis("channels", channels, 2, 2, None, has_vectors=True),
            Axis("filters", w.shape[1], None, 1, 2, has_vectors=True),
            Axis("batch", batch, 0, None, 0),
            *(Axis(f"field{n}", size, 3 + n, None, 3 + n, window=self.sliding[n]) for n, size in enumerate(field)),
        )

    def tile_cycles(self, target: Target, types: tuple[DType, DType], lengths: Ints) -> Cycles:
        groups, channels, filters = lengths[:3]
        return convolution.convolution_cycles(target, types, groups, channels, filters, lengths[3:], self.sliding)

    def launch(self, graph: Graph, y: Tensor, operands: tuple[Tensor, ...], block: Shape, partials: DType) -> None:
        (groups, channels, filters, batch, *field), (x, w) = block, operands
        kernel = convolution.Convolution(batch, channels, filters, tuple(field), self.sliding)
        shape, lengths = (ceil_div(x.shape[2], channels), *y.shape), (1, batch, groups, filters, *field)
        launch_blocks(graph, "convolution", kernel, y, rearranged(graph, x, w), shape, lengths, partials)

    def emit(self, graph: Graph, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
        x = padded(x, self.padding)
        return emit_product(graph, self, y, x, w) if x.size and w.size else zeros(y, y.shape)


@dataclass(frozen=True)
class WeightsGradient(Multiplying):
    """The gradient of a convolution for its weights, given the padded input and the output's gradient."""

    sliding: tuple[Sliding, ...]

    def results(self, x: Tensor, dy: Tensor) -> Result:
        return Result((*dy.shape[1:3], x.shape[2], *(axis.taps for axis in self.sliding)), x.dtype)

    def axes(self, x: Tensor, dy: Tensor) -> tuple[Axis, ...]:
        (batch, groups, filters, *field), channels = dy.shape, x.shape[2]
        return (
            Axis("groups", groups, 1, 1, 0, has_vectors=channels == 1),
            Axis("channels", channels, 2, None, 2, has_vectors=True),
            Axis("filters", filters, None, 2, 1, has_vectors=True),
            Axis("batch", batch, 0, 0, None),
            *(Axis(f"field{n}", size, 3 + n, 3 + n, None, window=self.sliding[n]) for n, size in enumerate(field)),
        )

    def tile_cycles(self, target: Target, types: tuple[DType, DType], lengths: Ints) -> Cycles:
        (groups, channels, filters), positions = lengths[:3], lengths[3:].prod(axis=0)
        return convolution.gradient_cycles(
            target, types, groups, filters, channels, positions, count_taps(self.sliding)
        )

    def launch(self, graph: Graph, y: Tensor, operands: tuple[Tensor, ...], block: Shape, partials: DType) -> None:
        (groups, channels, filters, batch, *field), (x, dy) = block, operands
        kernel = convolution.WeightsGradient(batch, channels, filters, tuple(field), self.sliding)
        parts = tuple(map(ceil_div, (dy.shape[0], *dy.shape[3:]), (batch, *field)))
        lengths = (*[1] * len(parts), groups, filters, channels, *y.shape[3:])
        # Both operands have their channels together, and this sum runs over the field.
        operands = rearranged(graph, x, dy, always=True)
        launch_blocks(graph, "weights' gradient", kernel, y, operands, parts + y.shape, lengths, partials, len(parts))

    def emit(self, graph: Graph, y: Tensor, x: Tensor, dy: Tensor) -> Tensor:
        return emit_product(graph, self, y, x, dy) if x.size and dy.size else zeros(y, y.shape)


def _output_shape(x: Tensor, w: Tensor, sliding: tuple[Sliding, ...]) -> Shape:
    return (*x.shape[:2], w.shape[1], *output_field(x.shape[3:], sliding))


def _convolve(x: Tensor, w: Tensor, sliding: Sequence[Sliding], padding: Padding) -> Tensor:
    """A `Convolution`, with views in place of windows of one tap."""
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
    (y,) = x.graph.apply(Convolution(tuple(sliding), tuple((before, after) for before, after in padding)), x, w)
    return y.reshape(y.shape[:3] + field)


def transposed(x: Tensor, w: Tensor, sliding: Sequence[Sliding], starts: Sequence[int], field: Shape) -> Tensor:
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


def in_groups(x: Tensor, axis: int, groups: int) -> Tensor:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


@operation
def conv(
    x: Tensor, w: Tensor, *, strides: Axes = 1, dilations: Axes = 1, padding: int | Padding = 0, groups: int = 1
) -> Tensor:
    """Convolves x (batch, channel, *field) with w (filter, channel of a group, *taps), as ONNX and PyTorch do."""
    check_tensors(x, w)
    rank = x.ndim - 2
    if rank < 1 or w.ndim != x.ndim or groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise Error(f"weights of shape {w.shape} in {groups} group(s) do not suit an input of shape {x.shape}")
    sliding = sliding_windows(w.shape[2:], strides, dilations, rank)
    y = _convolve(in_groups(x, 1, groups), in_groups(w, 0, groups), sliding, padding_widths(padding, rank))
    return y.reshape(x.shape[0], w.shape[0], *y.shape[3:])
