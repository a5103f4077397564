"""The convolution over any number of axes, and its gradients."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ipusim.dtypes import DType, Ints, Shape
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Lane, Result
from ipusim.ir.tensor import Axes, Tensor, check_tensors, concatenate
from ipusim.kernels import convolution
from ipusim.kernels.vertices import Cycles
from ipusim.kernels.window import Sliding, count_taps
from ipusim.layout.boxes import column
from ipusim.layout.mappings import ceil_div
from ipusim.ops.emitting.blocks import launch_blocks, rearranged
from ipusim.ops.primitives.map import map, zeros
from ipusim.ops.primitives.matmul import check_factors
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.sliding import (
    Padding,
    cropped,
    framed,
    output_field,
    padded,
    padding_widths,
    replaced,
    sliding_windows,
)
from ipusim.planning.products import Axis, Multiplying
from ipusim.planning.search import emit_product
from ipusim.targets.target import Target

# Taps are never split over tiles. A window this many times as long as its outputs' span is cut into pieces, which are.
_LEAST_PIECES = 8
# A transposed convolution is cut up too if its padding would multiply the work by this much.
_MOST_WASTE = 3
# A tile receives all that its windows span, so from this dilation on their gaps are taken out first.
_WIDE_DILATION = 32
# That cuts the field up, so it is done only if the parts stay this long, or if a tile could hardly hold one window.
_LEAST_STEPS, _WIDE_WINDOW = 4, 1 << 14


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
        gathers = convolution.is_gathered(target, channels, self.sliding)
        return convolution.convolution_cycles(
            target, types, groups, channels, filters, lengths[3:], self.sliding, gathers
        )

    def scratch_bytes(self, target: Target, dtype: DType, lengths: Ints) -> Cycles:
        taps = count_taps(self.sliding) * convolution.is_gathered(target, lengths[1], self.sliding)
        return convolution.patches_bytes(target, dtype, _inputs(lengths), taps)

    def launch(self, graph: Graph, y: Tensor, operands: tuple[Tensor, ...], block: Shape, partials: DType) -> None:
        (groups, channels, filters, batch, *field), (x, w) = block, operands
        patches_bytes = int(self.scratch_bytes(graph.target, x.view.storage, column(block))[0])
        kernel = convolution.Convolution(batch, channels, filters, tuple(field), self.sliding, patches_bytes)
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
        taps, gathers = count_taps(self.sliding), convolution.is_gathered(target, channels, self.sliding)
        return convolution.gradient_cycles(target, types, groups, filters, channels, positions, taps, gathers)

    def scratch_bytes(self, target: Target, dtype: DType, lengths: Ints) -> Cycles:
        """A window that moves only across whole lines is unrolled one tap at a time."""
        taps = count_taps(self.sliding)
        return convolution.patches_bytes(
            target, dtype, _inputs(lengths), taps if self.sliding[-1].taps > 1 else taps > 1
        )

    def launch(self, graph: Graph, y: Tensor, operands: tuple[Tensor, ...], block: Shape, partials: DType) -> None:
        (groups, channels, filters, batch, *field), (x, dy) = block, operands
        patches_bytes = int(self.scratch_bytes(graph.target, x.view.storage, column(block))[0])
        kernel = convolution.WeightsGradient(batch, channels, filters, tuple(field), self.sliding, patches_bytes)
        parts = tuple(ceil_div(*pair) for pair in zip((dy.shape[0], *dy.shape[3:]), (batch, *field), strict=True))
        lengths = (*[1] * len(parts), groups, filters, channels, *y.shape[3:])
        # Both operands have their channels together, and this sum runs over the field.
        operands = rearranged(graph, x, dy, always=True)
        launch_blocks(graph, "weights' gradient", kernel, y, operands, parts + y.shape, lengths, partials, len(parts))

    def emit(self, graph: Graph, y: Tensor, x: Tensor, dy: Tensor) -> Tensor:
        return emit_product(graph, self, y, x, dy) if x.size and dy.size else zeros(y, y.shape)


def _inputs(lengths: Ints) -> Ints:
    """How many inputs one tap reads for one group of each block, given their lengths along the product's axes."""
    found: Ints = lengths[1] * lengths[3:].prod(axis=0)
    return found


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


def _piece_taps(window: Sliding, positions: int) -> int:
    """The fewest taps that reach as far as a window moves over so many positions."""
    return ceil_div((positions - 1) * window.stride + 1, window.dilation)


def _convolve_in_pieces(x: Tensor, w: Tensor, sliding: tuple[Sliding, ...], padding: Padding) -> Tensor:
    """A window that nearly spans its field is cut into pieces, each of which becomes a channel."""
    field = output_field(padded(x, padding).shape[3:], sliding)
    for axis, (window, outputs) in enumerate(zip(sliding, field, strict=True)):
        if not x.size or not w.size or window.taps < _LEAST_PIECES * (taps := _piece_taps(window, outputs)):
            continue
        (pieces, rest), step, place = divmod(window.taps, taps), taps * window.dilation, 3 + axis
        (before, _), unpadded = padding[axis], replaced(padding, axis, (0, 0))
        piece = replace(window, taps=taps)
        # A piece reads its own step of the input, and part of the next.
        steps = in_groups(framed(x, place, -before, (pieces + 1) * step - before), place, pieces + 1)
        inputs = concatenate([steps.slice(place, stop=pieces), steps.slice(place, 1)], place + 1)
        inputs = inputs.slice(place + 1, stop=piece.span(outputs))
        weights = in_groups(w.slice(place, stop=pieces * taps), place, pieces)
        y = _convolve_in_pieces(
            _merged(inputs, place, 2), _merged(weights, place, 2), replaced(sliding, axis, piece), unpadded
        )
        if not rest:
            return y
        start, piece = pieces * step - before, replace(window, taps=rest)
        x, w = framed(x, place, start, start + piece.span(outputs)), w.slice(place, pieces * taps)
        return map(operator.add, y, _convolve_in_pieces(x, w, replaced(sliding, axis, piece), unpadded))
    gaps = (window.dilation * (window.dilation >= _WIDE_DILATION) for window in sliding)
    is_long = all(outputs >= _LEAST_STEPS * gap for gap, outputs in zip(gaps, field, strict=True))
    is_wide = math.prod(window.extent for window in sliding) >= _WIDE_WINDOW
    return (_convolve_without_gaps if is_long or is_wide else _convolve)(x, w, sliding, padding)


def _convolve_without_gaps(x: Tensor, w: Tensor, sliding: tuple[Sliding, ...], padding: Padding) -> Tensor:
    """Positions a wide dilation apart become one sample of the batch, whose window then has no gaps."""
    field = output_field(padded(x, padding).shape[3:], sliding)
    for axis, (window, outputs) in enumerate(zip(sliding, field, strict=True)):
        if not x.size or window.taps == 1 or window.stride > 1 or window.dilation < _WIDE_DILATION:
            continue
        (before, _), gap, place = padding[axis], window.dilation, 3 + axis
        steps = ceil_div(outputs, gap) + window.taps - 1
        samples = in_groups(framed(x, place, -before, steps * gap - before), place, steps).slice(
            place + 1, stop=outputs
        )
        sliding, padding = replaced(sliding, axis, Sliding(window.taps)), replaced(padding, axis, (0, 0))
        y = _convolve_without_gaps(_merged(samples, place + 1, 0), w, sliding, padding)
        y = in_groups(y, 0, x.shape[0]).move_axis(1, place + 1)
        return _merged(y, place + 1, place).slice(place, stop=outputs)
    return _convolve(x, w, sliding, padding)


def transposed(x: Tensor, w: Tensor, sliding: Sequence[Sliding], starts: Sequence[int], field: Shape) -> Tensor:
    """Spreads x (batch, group, channel, *field) through w (group, channel, filter, *taps). Keeps `field` from `starts`.

    Most taps of a window that is far longer than the input would meet padding. It is cut into pieces, each of which
    becomes a filter, and their results are laid along the field and added where they overlap.
    """
    if not x.size or not w.size or 0 in field:
        return zeros(x, (*x.shape[:2], w.shape[2], *field))
    for axis, (window, start, size) in enumerate(zip(sliding, starts, field, strict=True)):
        place, inputs = 3 + axis, x.shape[3 + axis]
        taps = _piece_taps(window, inputs)
        pieces, step = ceil_div(window.taps, taps), taps * window.dilation
        piece = Sliding(taps, window.stride if inputs > 1 else 1, window.dilation)
        if pieces == 1 or size < _MOST_WASTE * inputs * piece.stride:
            continue
        weights = _merged(in_groups(framed(w, place, 0, pieces * taps), place, pieces), place, 2)
        length = piece.span(inputs)
        y = transposed(
            x, weights, replaced(sliding, axis, piece), replaced(starts, axis, 0), replaced(field, axis, length)
        )
        y, terms = in_groups(y, 2, w.shape[2]).move_axis(3, place), []
        for first in range(0, length, step):
            laid = _merged(framed(y, place + 1, first, first + step), place + 1, place)
            terms.append(framed(laid, place, start - first, start - first + size))
        return map(operator.add, *terms) if len(terms) > 1 else terms[0]
    return _by_phases(x, w, sliding, starts, field)


def _by_phases(x: Tensor, w: Tensor, sliding: Sequence[Sliding], starts: Sequence[int], field: Shape) -> Tensor:
    """A transposed convolution.

    Outputs a stride apart use the same taps. So each phase of the stride becomes a filter of one convolution without
    strides, and views interleave the results. Putting zeros between the inputs would multiply the work by the stride.
    """
    rank, windows, padding, skips, strides = len(field), [], [], [], []
    for axis, (window, start, size) in enumerate(zip(sliding, starts, field, strict=True)):
        stride, dilation, place = window.stride, window.dilation, 3 + 2 * axis
        if dilation > stride > 1 and w.shape[place] > 1:
            # Zeros between the inputs then waste less than zeros between the taps.
            x, stride = x.dilate(3 + axis, stride), 1
        elif stride > 1:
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
        strides.append(stride)
    (groups, channels, filters), all_phases = w.shape[:3], w.shape[4::2]
    w = w.transpose(0, 2, *range(4, w.ndim, 2), 1, *range(3, w.ndim, 2))
    y = _convolve_in_pieces(x, w.reshape(groups, -1, channels, *w.shape[-rank:]), tuple(windows), padding)
    y = y.reshape(*y.shape[:2], filters, *all_phases, *y.shape[3:])
    y = y.transpose(0, 1, 2, *(position for axis in range(3, 3 + rank) for position in (axis + rank, axis)))
    for axis, (stride, skip, size) in enumerate(zip(strides, skips, field, strict=True), 3):
        y = framed(y, axis + 1, 0, stride)
        y = y.reshape(*y.shape[:axis], -1, *y.shape[axis + 2 :]).slice(axis, skip, skip + size)
    return y


def in_groups(x: Tensor, axis: int, groups: int) -> Tensor:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _merged(x: Tensor, axis: int, into: int) -> Tensor:
    """Moves an axis behind an earlier one, and joins the two."""
    x = x.move_axis(axis, into + 1)
    return x.reshape(*x.shape[:into], -1, *x.shape[into + 2 :])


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
    y = _convolve_in_pieces(in_groups(x, 1, groups), in_groups(w, 0, groups), sliding, padding_widths(padding, rank))
    return y.reshape(x.shape[0], w.shape[0], *y.shape[3:])
