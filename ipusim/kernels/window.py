"""Window kernels: reductions over a window that slides along any of a tensor's axes, and their gradients."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, compute_type, is_float
from ipusim.jit.loops import Stage, first_operand, record_reduction
from ipusim.jit.routines import Recorder
from ipusim.kernels.elementwise import lanes, whole_rounds
from ipusim.kernels.rates import function_cycles, is_integer
from ipusim.kernels.reduce import combining_of
from ipusim.kernels.vertices import Cycles, Kernel, NumpyKernel, Reach, Reaches, Slab, Work, rounded_afterwards
from ipusim.targets import Target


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

    def tap(self, offset: int, outputs: int) -> slice:
        """The input at one offset in each output's window."""
        return slice(offset, offset + outputs * self.stride - self.stride + 1, self.stride)

    @property
    def offsets(self) -> range:
        return range(0, self.extent, self.dilation)

    @property
    def overlap(self) -> int:
        """The most windows that cover one input."""
        return -(-self.extent // self.stride)


def count_taps(sliding: Sequence[Sliding]) -> int:
    return math.prod(axis.taps for axis in sliding)


def window_cycles(target: Target, dtype: DType, positions: Ints, passes: int, terms: float) -> Cycles:
    """The workers go over the tile's positions so many times, and combine so many terms for each in all.

    Where the positions are few and the window is large, they share the terms of one vector after another instead.
    """
    rates, workers, is_scalar = target.window, target.tile.workers, is_integer(dtype)
    width = 1 if is_scalar else lanes(target, dtype)
    each = function_cycles(target, "max", dtype) if is_scalar else rates.vector_cycles / target.tile.scalar_speedup
    vectors = whole_rounds(positions, target, dtype, is_scalar=is_scalar) / width
    by_tap = passes * rates.tap_cycles + terms * vectors * each
    by_vector = -(-positions // width) * (rates.tap_cycles + math.ceil(terms / workers) * workers * each)
    return np.where(positions, target.tile.map_vertex_cycles + np.minimum(by_tap, by_vector), 0.0)


def _cycles(target: Target, work: Work, sliding: Sequence[Sliding]) -> Cycles:
    taps = count_taps(sliding)
    return window_cycles(target, work.input_types[0], work.elements(target), taps, taps)


@dataclass(frozen=True)
class Window(Kernel):
    operation: str
    sliding: tuple[Sliding, ...]

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        return (tuple(sliding.reach(axis) for axis, sliding in enumerate(self.sliding)),)

    def record(self, recorder: Recorder, slab: Slab) -> None:
        """One axis after another."""
        x, combining = slab.inputs[0], combining_of(self.operation, slab.inputs[0].dtype)
        with rounded_afterwards(recorder, slab) as (out,):
            # A window that moves along no axis still has to be stored.
            moving = [axis for axis, sliding in enumerate(self.sliding) if sliding != Sliding()] or [0]
            for axis in moving:
                sliding, axes = self.sliding[axis], list(map(x.axis, range(x.ndim)))
                axes[axis] = out.shape[axis], x.strides[axis] * sliding.stride
                taps = x.with_axes([(sliding.taps, x.strides[axis] * sliding.dilation), *axes])
                x = out if axis == moving[-1] else recorder.scratch(taps.shape[1:], combining.dtype)
                record_reduction(recorder, combining, Stage(first_operand, [taps]), Stage(first_operand, []), x)

    def cycles(self, target: Target, work: Work) -> Cycles:
        return _cycles(target, work, self.sliding)

    def flops(self, work: Work) -> int:
        return (count_taps(self.sliding) - 1) * work.boxes.size * is_float(work.input_types[0])


@dataclass(frozen=True)
class FindTap(NumpyKernel):
    """From x and each window's extreme, the number of the first tap that holds it, or -1 if all are padding.

    `real` says where along each axis x is not padding, which can tie with the extreme.
    """

    sliding: tuple[Sliding, ...]
    real: tuple[tuple[int, int], ...]

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        axes = range(len(self.sliding))
        return tuple(self.sliding[axis].reach(axis) for axis in axes), tuple(map(Reach, axes))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        x, extreme = (array.astype(compute_type(array.dtype), copy=False) for array in inputs)
        (out,) = outputs
        axes = zip(origin, self.sliding, x.shape, strict=True)
        places = np.ix_(*(first * a.stride + np.arange(n) for first, a, n in axes))
        inside = ((start <= place) & (place < stop) for place, (start, stop) in zip(places, self.real, strict=True))
        is_real, is_nan = functools.reduce(np.logical_and, inside), np.isnan(x)
        out[...] = -1
        for number, offsets in reversed(list(enumerate(itertools.product(*(a.offsets for a in self.sliding))))):
            tap = tuple(map(Sliding.tap, self.sliding, offsets, out.shape))
            np.copyto(out, number, where=(x[tap] == extreme) & is_real[tap] | is_nan[tap])

    def cycles(self, target: Target, work: Work) -> Cycles:
        return _cycles(target, work, self.sliding)


@dataclass(frozen=True)
class Spread(NumpyKernel):
    """Adds each window's value to all that the window covers or, given a second input, to the tap that it numbers.

    The work has two axes for each of the output's: cells of one stride, and the places in a cell, which are not split.
    The inputs start with the earliest window that reaches the first cell.
    """

    sliding: tuple[Sliding, ...]
    #: Along each axis, the most windows that reach a cell, without those that are padding.
    covering: Shape
    selects: bool

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        windows = tuple(Reach(2 * axis, 1, sliding.overlap) for axis, sliding in enumerate(self.sliding))
        return (windows,) * (1 + self.selects)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (out,), values = outputs, inputs[0].astype(compute_type(inputs[0].dtype), copy=False)
        cells = out.shape[::2]
        totals = np.zeros(out.shape[1::2] + cells, values.dtype)
        for number, offsets in enumerate(itertools.product(*(axis.offsets for axis in self.sliding))):
            firsts = [axis.overlap - 1 - at // axis.stride for axis, at in zip(self.sliding, offsets, strict=True)]
            windows = tuple(slice(first, first + count) for first, count in zip(firsts, cells, strict=True))
            place = tuple(at % axis.stride for axis, at in zip(self.sliding, offsets, strict=True))
            totals[place] += (
                np.where(inputs[1][windows] == number, values[windows], 0) if self.selects else values[windows]
            )
        out.transpose(*range(1, out.ndim, 2), *range(0, out.ndim, 2))[...] = totals

    def _terms(self) -> float:
        """How many windows cover an output, on average."""
        return math.prod(
            min(axis.taps / axis.stride, most) for axis, most in zip(self.sliding, self.covering, strict=True)
        )

    def cycles(self, target: Target, work: Work) -> Cycles:
        """One pass serves all the taps that fall in the same cell."""
        passes = math.prod(map(min, (axis.taps for axis in self.sliding), self.covering))
        return window_cycles(target, work.input_types[0], work.elements(target), passes, self._terms())

    def flops(self, work: Work) -> int:
        return round(self._terms() * work.boxes.size)
