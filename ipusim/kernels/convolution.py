"""Convolution kernels: each tile unrolls its block of the input into patches, and multiplies them as a matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes, is_float
from ipusim.jit.products import Factor
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder
from ipusim.kernels.matrix import Factors, Product, inner_lengths, matmul_cycles, product_cycles
from ipusim.kernels.vertices import Cycles, Reach, Reaches, Work, by_tile
from ipusim.kernels.window import Sliding, count_taps
from ipusim.targets import Target


@dataclass(frozen=True)
class _Blocked(Product):
    """The sizes of a tile's block. `field` is that of the convolution's output."""

    batch: int
    channels: int
    filters: int
    field: Shape
    sliding: tuple[Sliding, ...]
    patches_bytes: int

    @property
    def scratch_bytes(self) -> int:
        return self.patches_bytes

    def _windows(self, x: Region, field: Shape) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """In x (batch, group, channel, *field), the sizes and strides of (batch, *positions) and (channel, *taps)."""
        axes = list(zip(self.sliding, field, x.strides[3:], strict=True))
        positions = [(size, stride * sliding.stride) for sliding, size, stride in axes]
        taps = [(sliding.taps, stride * sliding.dilation) for sliding, _, stride in axes]
        return [x.axis(0), *positions], [x.axis(2), *taps]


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

    def factors(self, recorder: Recorder, inputs: Sequence[Region], out: Region) -> Factors:
        x, w = inputs
        positions, taps = self._windows(x, out.shape[3:])
        patches = Factor(x.with_axes([x.axis(1), *positions, *taps]), len(positions))
        return Factors(Factor(w, 1), patches, (self.channels, *w.shape[3:]), (1, 2, 0, *range(3, out.ndim)))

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

    @property
    def part_axes(self) -> int:
        return 1 + len(self.field)

    def factors(self, recorder: Recorder, inputs: Sequence[Region], out: Region) -> Factors:
        x, dy = inputs
        positions, taps = self._windows(x, dy.shape[3:])
        patches = Factor(x.with_axes([x.axis(1), *taps, *positions]), len(taps))
        changes = Factor(dy.only(1, 2, 0, *range(3, dy.ndim)), 1)
        return Factors(changes, patches, (self.batch, *self.field), range(out.ndim))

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
