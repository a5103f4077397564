"""Matmul and convolution: each tile multiplies one block, and yields partial sums."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ipusim.dtypes import FLOAT16, Array, DType, Ints, Shape, compute_type, device_bytes, is_float
from ipusim.kernels.elementwise import lanes
from ipusim.kernels.vertices import Cycles, Kernel, Reach, Reaches, Work, by_tile
from ipusim.targets import Target


def product_cycles(
    target: Target, types: tuple[DType, DType], groups: Ints, rows: Ints, inner: Ints, columns: Ints
) -> Cycles:
    """Cycles of one tile for `groups` products of rows × inner by inner × columns, given input and partials types.

    The matrix unit loads a block of the second operand and streams the rows past it, shared among the workers.
    Thin products, and integers, are quicker on the vector unit.
    """
    dtype, partials = types
    matrix, workers = target.matrix, target.tile.workers
    width = lanes(target, dtype) if is_float(dtype) else 1
    store_cycles = device_bytes(partials) / target.tile.copy_bytes_per_cycle
    vectors = -(-groups * rows * columns // (workers * width)) * workers
    cycles: Cycles = vectors * inner + matrix.pass_cycles + groups * rows * columns * store_cycles
    if is_float(dtype):
        mode = matrix.float32
        if dtype.itemsize <= FLOAT16.itemsize:
            mode = matrix.float16_half_partials if partials == FLOAT16 else matrix.float16
        passes = groups * -(-inner // mode.inputs) * -(-columns // mode.outputs)
        cycles = np.minimum(cycles, passes * (-(-rows // workers) * workers * mode.cycles_per_row + matrix.pass_cycles))
    return cycles + matrix.vertex_cycles


class _Run(NamedTuple):
    """Equal blocks along an axis: `number` blocks of `length`, from block `first` and element `start`."""

    first: int
    start: int
    number: int
    length: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.number * self.length)

    @property
    def blocks(self) -> slice:
        return slice(self.first, self.first + self.number)

    @property
    def shape(self) -> tuple[int, int]:
        return self.number, self.length


def _runs(size: int, block: int) -> Iterator[_Run]:
    """The full blocks of an axis, then its short last one."""
    full, rest = divmod(size, block)
    if full:
        yield _Run(0, 0, full, block)
    if rest:
        yield _Run(full, full * block, 1, rest)


def _blocks(array: Array, shape: Shape) -> Array:
    """A fresh contiguous copy in the compute type. BLAS then takes the same path however tiles are grouped."""
    blocks = np.empty(shape, compute_type(array.dtype))
    blocks.reshape(array.shape)[...] = array
    return blocks


def _inner_lengths(first: Ints, block: int, size: int) -> Ints:
    return np.minimum(block, size - first * block)


@dataclass(frozen=True)
class MatMul(Kernel):
    """a (group, row, inner) by b (group, inner, column) gives partials (inner's part, group, row, column)."""

    rows: int
    inner: int
    columns: int

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        inner = Reach(0, self.inner, self.inner)
        return (Reach(1), Reach(2), inner), (Reach(1), inner, Reach(3))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (a, b), (out,) = inputs, outputs
        groups = len(a)
        for k in _runs(a.shape[2], self.inner):
            rights = []
            for n in _runs(b.shape[2], self.columns):
                right = b[:, k.span, n.span].reshape(groups, *k.shape, *n.shape).transpose(1, 0, 3, 2, 4)
                rights.append((n, _blocks(right, (k.number, groups, 1, n.number, k.length, n.length))))
            for m in _runs(a.shape[1], self.rows):
                left = a[:, m.span, k.span].reshape(groups, *m.shape, *k.shape).transpose(3, 0, 1, 2, 4)
                left = _blocks(left, (k.number, groups, m.number, 1, m.length, k.length))
                for n, right in rights:
                    partials = out[k.blocks, :, m.span, n.span].reshape(k.number, groups, *m.shape, *n.shape)
                    partials[...] = np.matmul(left, right).swapaxes(3, 4)

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        _, groups, rows, columns = stop - start
        inner = _inner_lengths(start[0], self.inner, work.input_shapes[0][2])
        types = work.input_types[0], work.output_types[0]
        return by_tile(target, tiles, matmul_cycles(target, types, groups, rows, inner, columns))

    def flops(self, work: Work) -> int:
        return 2 * math.prod(work.input_shapes[0]) * work.shape[3] * is_float(work.input_types[0])


def matmul_cycles(
    target: Target, types: tuple[DType, DType], groups: Ints, rows: Ints, inner: Ints, columns: Ints
) -> Cycles:
    """Either operand of a matmul can be the one that the matrix unit holds."""
    one_way = product_cycles(target, types, groups, rows, inner, columns)
    return np.minimum(one_way, product_cycles(target, types, groups, columns, inner, rows))


@dataclass(frozen=True)
class Sliding:
    """How a window moves along one axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, size: int) -> int:
        return max((size - self.extent) // self.stride + 1, 0)

    def span(self, outputs: int) -> int:
        """The inputs that so many outputs read, from the first to the last."""
        return (outputs - 1) * self.stride + self.extent

    def reach(self, axis: int) -> Reach:
        return Reach(axis, self.stride, max(self.extent, self.stride))


@dataclass(frozen=True)
class Convolution(Kernel):
    """x (batch, group, channel, *field) by w (group, filter, channel, *taps) gives partials.

    These are (channel's part, batch, group, filter, *field). The fields here are the sizes of a tile's block.
    """

    batch: int
    channels: int
    filters: int
    field: Shape
    sliding: tuple[Sliding, ...]

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        channels = Reach(0, self.channels, self.channels)
        field = [sliding.reach(4 + axis) for axis, sliding in enumerate(self.sliding)]
        return (Reach(1), Reach(2), channels, *field), (Reach(2), Reach(3), channels, *[None] * len(field))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (x, w), (out,) = inputs, outputs
        x, groups = x.astype(compute_type(x.dtype), copy=False), len(w)
        # The batch is one more axis of the field, with a window of one.
        x, out = np.moveaxis(x, 0, 2), np.moveaxis(out, 1, 3)
        field = [list(_runs(size, block)) for size, block in zip(out.shape[3:], (self.batch, *self.field), strict=True)]
        for c in _runs(x.shape[1], self.channels):
            filters = []
            for f in _runs(w.shape[1], self.filters):
                weights = w[:, f.span, c.span].reshape(groups, *f.shape, c.number, -1).transpose(3, 0, 1, 2, 4)
                filters.append((f, _blocks(weights, (c.number, groups, 1, *weights.shape[2:]))))
            for runs in itertools.product(*field):
                patches = self._patches(x[:, c.span], c, runs)
                numbers, lengths = zip(*(run.shape for run in runs), strict=True)
                for f, weights in filters:
                    products = np.matmul(weights, patches).reshape(c.number, groups, *numbers, *f.shape, *lengths)
                    partials = out[c.blocks, :, f.span, *(run.span for run in runs)]
                    split = [size for run in (f, *runs) for size in run.shape]
                    order = (0, 1, *range(4, 2 + len(split), 2), 2, 3, *range(5, 2 + len(split), 2))
                    partials.reshape(c.number, groups, *split).transpose(order)[...] = products

    def _patches(self, x: Array, c: _Run, runs: Sequence[_Run]) -> Array:
        """Each tile's input, unrolled to (channel's part, group, block of the field, 1, channel and tap, position)."""
        sliding = (Sliding(), *self.sliding)
        x = x[:, :, *(slice(run.start * axis.stride, None) for run, axis in zip(runs, sliding, strict=True))]
        moves = [stride * axis.stride for stride, axis in zip(x.strides[2:], sliding, strict=True)]
        axes = [
            (c.number, x.strides[1] * c.length),
            (len(x), x.strides[0]),
            *((run.number, move * run.length) for run, move in zip(runs, moves, strict=True)),
            (c.length, x.strides[1]),
            *((axis.taps, stride * axis.dilation) for stride, axis in zip(x.strides[2:], sliding, strict=True)),
            *((run.length, move) for run, move in zip(runs, moves, strict=True)),
        ]
        shape, strides = zip(*axes, strict=True)
        blocks, positions = math.prod(run.number for run in runs), math.prod(run.length for run in runs)
        return _blocks(as_strided(x, shape, strides), (c.number, len(x), blocks, 1, c.length * self._taps, positions))

    @property
    def _taps(self) -> int:
        return math.prod(axis.taps for axis in self.sliding)

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        lengths = stop - start
        inner = _inner_lengths(start[0], self.channels, work.input_shapes[0][2]) * self._taps
        types = work.input_types[0], work.output_types[0]
        rows = lengths[1] * lengths[4:].prod(axis=0)
        return by_tile(target, tiles, product_cycles(target, types, lengths[2], rows, inner, lengths[3]))

    def flops(self, work: Work) -> int:
        return 2 * math.prod(work.shape[1:]) * work.input_shapes[0][2] * self._taps * is_float(work.input_types[0])
