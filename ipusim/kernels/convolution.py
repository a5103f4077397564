"""Convolution kernels: each tile unrolls its block of the input into patches, and multiplies them as a matrix."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes, is_float
from ipusim.kernels.matrix import (
    Run,
    inner_lengths,
    matmul_cycles,
    multiply,
    packed,
    product_cycles,
    product_type,
    runs,
)
from ipusim.kernels.moving import converted
from ipusim.kernels.vertices import Cycles, Kernel, Reach, Reaches, Work, by_tile
from ipusim.kernels.window import Sliding, count_taps
from ipusim.targets import Target


@dataclass(frozen=True)
class _Blocked(Kernel):
    """The sizes of a tile's block. `field` is that of the convolution's output."""

    batch: int
    channels: int
    filters: int
    field: Shape
    sliding: tuple[Sliding, ...]
    patches_bytes: int

    pointwise = False

    @property
    def scratch_bytes(self) -> int:
        return self.patches_bytes

    def _regions(self, sizes: Shape) -> list[tuple[Run, ...]]:
        """The grids of equal blocks that cover a batch and field. The batch is an axis with a window of one."""
        return list(itertools.product(*map(runs, sizes, (self.batch, *self.field))))

    def _patches(self, x: Array, c: Run, region: Sequence[Run]) -> Array:
        """Unrolls each tile's block of x (group, channel, batch, *field).

        The result is (channel's part, group, *block of the field, 1, channel and tap, position).
        """
        sliding = (Sliding(), *self.sliding)
        x = x[:, c.span, *(slice(run.start * axis.stride, None) for run, axis in zip(region, sliding, strict=True))]
        moves = [stride * axis.stride for stride, axis in zip(x.strides[2:], sliding, strict=True)]
        axes = [
            (c.number, x.strides[1] * c.length),
            (len(x), x.strides[0]),
            *((run.number, move * run.length) for run, move in zip(region, moves, strict=True)),
            (c.length, x.strides[1]),
            *((axis.taps, stride * axis.dilation) for stride, axis in zip(x.strides[2:], sliding, strict=True)),
            *((run.length, move) for run, move in zip(region, moves, strict=True)),
        ]
        shape, strides = zip(*axes, strict=True)
        blocks, positions = [run.number for run in region], math.prod(run.length for run in region)
        unrolled = (c.number, len(x), *blocks, 1, c.length * count_taps(sliding), positions)
        return packed(as_strided(x, shape, strides), unrolled, x.dtype)


def _by_block(y: Array, f: Run, region: Sequence[Run]) -> Array:
    """A view of (part, group, filter, batch, *field) as (part, group, *block, filter's block, filter, *position)."""
    split = [size for run in (f, *region) for size in run.shape]
    y = y[:, :, f.span, *(run.span for run in region)].reshape(*y.shape[:2], *split)
    return y.transpose(0, 1, *range(4, y.ndim, 2), 2, 3, *range(5, y.ndim, 2))


def _as_matrices(blocks: Array, stacked: int) -> Array:
    """Without the axes of size 1 among a block's positions, so that one line of the field is a matrix."""
    return blocks.squeeze(tuple(axis for axis in range(stacked + 1, blocks.ndim - 1) if blocks.shape[axis] == 1))


def is_gathered(target: Target, channels: Ints | int, sliding: Sequence[Sliding]) -> Array:
    """Whether a strided window has so few channels that its inputs must be copied into patches one by one."""
    is_strided = any(axis.stride > 1 and axis.taps > 1 for axis in sliding)
    return np.logical_and(is_strided, channels < target.matrix.strided_channels)


def patches_bytes(target: Target, dtype: DType, inputs: Ints, taps: Ints | int) -> Cycles:
    """What a tile holds of its patches at once, if each of so many taps reads so many inputs."""
    return np.minimum(inputs * taps * device_bytes(dtype), target.matrix.patches_bytes)


def convolution_cycles(
    target: Target,
    types: tuple[DType, DType],
    groups: Ints,
    channels: Ints,
    filters: Ints,
    field: Ints,
    sliding: Sequence[Sliding],
    gathers: Array,
) -> Cycles:
    """`field` has a row for the batch, and one for each axis of the output."""
    rows, taps = field.prod(axis=0), tuple(axis.taps for axis in sliding)
    if math.prod(taps) == 1:
        return matmul_cycles(target, types, groups, rows, channels, filters)
    lines = rows // field[1:].max(axis=0)
    cycles = product_cycles(target, types, groups, rows, channels, filters, taps=taps, lines=lines)
    if gathers.any():
        cycles += gathers * groups * channels * rows * (math.prod(taps) * target.matrix.gather_cycles)
    return cycles


@dataclass(frozen=True)
class Convolution(_Blocked):
    """x (batch, group, channel, *field) by w (group, filter, channel, *taps) gives partials.

    These are (channel's part, batch, group, filter, *field).
    """

    axis_names = ("input channels", "batch", "groups", "output channels")

    def reaches(self) -> tuple[Reaches, ...]:
        channels = Reach(0, self.channels, self.channels)
        field = [sliding.reach(4 + axis) for axis, sliding in enumerate(self.sliding)]
        return (Reach(1), Reach(2), channels, *field), (Reach(2), Reach(3), channels, *[None] * len(field))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (x, w), (out,) = inputs, outputs
        groups, dtype = len(w), product_type(x, w, self.channels * count_taps(self.sliding))
        x, out = np.moveaxis(converted(x, dtype), 0, 2), np.moveaxis(out, 1, 3)
        for c in runs(x.shape[1], self.channels):
            filters = []
            for f in runs(w.shape[1], self.filters):
                weights = w[:, f.span, c.span].reshape(groups, *f.shape, c.number, -1).transpose(3, 0, 1, 2, 4)
                shape = (c.number, groups, *[1] * (1 + len(self.field)), *weights.shape[2:])
                filters.append((f, packed(weights, shape, dtype)))
            for region in self._regions(out.shape[3:]):
                patches = self._patches(x, c, region)
                for f, weights in filters:
                    multiply(weights, patches, _as_matrices(_by_block(out[c.blocks], f, region), weights.ndim - 2))

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        lengths = stop - start
        inner = inner_lengths(start[0], self.channels, work.input_shapes[0][2])
        types, field = (work.input_types[0], work.output_types[0]), np.concatenate([lengths[1:2], lengths[4:]])
        gathers = is_gathered(target, self.channels, self.sliding)
        cycles = convolution_cycles(target, types, lengths[2], inner, lengths[3], field, self.sliding, gathers)
        return by_tile(target, tiles, cycles)

    def flops(self, work: Work) -> int:
        terms = work.input_shapes[0][2] * count_taps(self.sliding)
        return 2 * math.prod(work.shape[1:]) * terms * is_float(work.input_types[0])


def gradient_cycles(
    target: Target,
    types: tuple[DType, DType],
    groups: Ints,
    filters: Ints,
    channels: Ints,
    positions: Ints,
    taps: int,
    gathers: Array,
) -> Cycles:
    """The tile copies its input into patches, and multiplies by those."""
    matrix, elements = target.matrix, (taps > 1) * groups * channels * taps * positions
    cycles = matmul_cycles(target, types, groups, filters, positions, channels * taps)
    unroll_cycles = device_bytes(types[0]) / matrix.unroll_bytes_per_cycle
    return cycles + elements * (unroll_cycles + gathers * matrix.gather_cycles)


@dataclass(frozen=True)
class WeightsGradient(_Blocked):
    """x (batch, group, channel, *field) and dy (batch, group, filter, *field) give partials of the weights' gradient.

    These are (batch's part, *field's parts, group, filter, channel, *taps). The taps are not split.
    """

    def reaches(self) -> tuple[Reaches, ...]:
        batch, *field = (Reach(axis, length, length) for axis, length in enumerate((self.batch, *self.field)))
        halos = [
            Reach(part.axis, part.stride * axis.stride, max(axis.span(part.stride), part.stride * axis.stride))
            for part, axis in zip(field, self.sliding, strict=True)
        ]
        groups, filters, channels = (Reach(1 + len(field) + axis) for axis in range(3))
        return (batch, groups, channels, *halos), (batch, groups, filters, *field)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (x, dy), (out,) = inputs, outputs
        dtype, summed = product_type(x, dy, self.batch * math.prod(self.field)), 1 + len(self.field)
        x, dy = np.moveaxis(converted(x, dtype), 0, 2), np.moveaxis(dy, 0, 2)
        for region in self._regions(dy.shape[2:]):
            blocks, positions = [run.number for run in region], math.prod(run.length for run in region)
            filters = [
                (f, packed(_by_block(dy[None], f, region), (1, len(x), *blocks, *f.shape, positions), dtype))
                for f in runs(dy.shape[1], self.filters)
            ]
            for c in runs(x.shape[1], self.channels):
                patches = self._patches(x, c, region).swapaxes(-2, -1)
                for f, changes in filters:
                    partials = out[*(run.blocks for run in region), :, f.span, c.span]
                    partials = partials.reshape(
                        *partials.shape[: summed + 1], *f.shape, *c.shape, *out.shape[summed + 3 :]
                    )
                    multiply(changes, patches, np.moveaxis(partials, (summed + 3, summed), (0, 1)))

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        (batch, _, _, *field), lengths = work.input_shapes[1], (stop - start)[1 + len(self.field) :]
        inner = np.prod(list(map(inner_lengths, start, (self.batch, *self.field), (batch, *field))), axis=0)
        types = work.input_types[0], work.output_types[0]
        taps, gathers = count_taps(self.sliding), is_gathered(target, self.channels, self.sliding)
        cycles = gradient_cycles(target, types, lengths[0], lengths[1], lengths[2], inner, taps, gathers)
        return by_tile(target, tiles, cycles)

    def flops(self, work: Work) -> int:
        return 2 * math.prod(work.input_shapes[1]) * work.input_shapes[0][2] * count_taps(self.sliding)
