"""The steps that views are made of.

A step maps the flat index of a source to that of a result, so there is no step for a reshape. `pull` carries a table
from the result back to the source (what a tile needs); `push` carries one forward (where a view's elements lie).
`inner` is the number of elements behind the step's axis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Ints, Shape
from ipusim.layout.boxes import Boxes, ranges, strides_of
from ipusim.layout.indices import Indices


def _one_axis(table: Boxes, high: int, low: int) -> tuple[Boxes, slice, Ints, Ints]:
    """Returns the table with one axis between two cuts (none if they are equal), that axis, and the boxes on it."""
    table = table.flatten(high, low)
    axes = table.axes_between(high, low)
    if high == low:
        return table, axes, np.zeros_like(table.label), np.ones_like(table.label)
    return table, axes, table.start[axes.start], table.stop[axes.start]


@dataclass(frozen=True)
class Transpose:
    shape: Shape
    order: Shape

    @staticmethod
    def of(shape: Shape, order: Shape) -> Transpose | None:
        """Joins the axes that stay together, so that tables need fewer cuts. None if nothing moves."""
        moving = [axis for axis, size in enumerate(shape) if size != 1]
        runs: list[list[int]] = []
        for axis in (moving.index(axis) for axis in order if shape[axis] != 1):
            if runs and runs[-1][-1] == axis - 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if len(runs) < 2:
            return None
        ordered = sorted(runs)
        sizes = tuple(math.prod(shape[moving[axis]] for axis in run) for run in ordered)
        return Transpose(sizes, tuple(ordered.index(run) for run in runs))

    @property
    def breaks_rows(self) -> bool:
        """Whether the innermost axis moves. If it does not, the exchange puts whole rows in their new places."""
        return self.order[-1] != len(self.order) - 1

    def inverse(self) -> Transpose:
        shape = tuple(self.shape[axis] for axis in self.order)
        return Transpose(shape, tuple(self.order.index(axis) for axis in range(len(shape))))

    def pull(self, table: Boxes) -> Boxes:
        return self.inverse().push(table)

    def push(self, table: Boxes) -> Boxes:
        strides = strides_of(self.shape)
        table = table.refine(strides)
        spans = [table.axes_between(strides[axis] * self.shape[axis], strides[axis]) for axis in self.order]
        return table.permute([axis for span in spans for axis in range(span.start, span.stop)])


@dataclass(frozen=True)
class Slice:
    """Keeps `count` positions of an axis of `size`, from `start`, `step` apart."""

    size: int
    inner: int
    start: int
    count: int
    step: int = 1

    def _unit(self, table: Boxes) -> int:
        """The largest block of elements that the slice keeps whole. The table's cuts inside it can stay."""
        block = self.inner * math.gcd(self.size, self.start, self.count)
        return max([self.inner, *(cut for cut in table.cuts if block % cut == 0 and cut % self.inner == 0)])

    def pull(self, table: Boxes) -> Boxes:
        if self.step > 1:
            return self._pull_strided(table)
        unit = self._unit(table)
        table, axes, start, stop = _one_axis(table, self.count * self.inner, unit)
        size, shift = self.size * self.inner // unit, self.start * self.inner // unit
        return table.splice(axes, (size,), (start + shift,), (stop + shift,), origin=-shift, scales=(1,))

    def _pull_strided(self, table: Boxes) -> Boxes:
        table, axes, start, stop = _one_axis(table, self.count * self.inner, self.inner)
        if self.size % self.step == 0:
            shift, phase = divmod(self.start, self.step)
            dims = (self.size // self.step, self.step)
            return table.splice(
                axes, dims, (start + shift, phase), (stop + shift, phase + 1), origin=-shift, scales=(1, 0)
            )
        table = table.unroll(axes.start)
        position = self.start + table.start[axes.start] * self.step
        return table.splice(axes, (self.size,), (position,), (position + 1,), origin=table.start[axes.start])

    def push(self, table: Boxes) -> Boxes:
        unit = self._unit(table) if self.step == 1 else self.inner
        table, axes, start, stop = _one_axis(table, self.size * self.inner, unit)
        count, shift = self.count * self.inner // unit, self.start * self.inner // unit
        start = np.maximum(-((shift - start) // self.step), 0)
        stop = np.minimum(-((shift - stop) // self.step), count)
        rows = np.flatnonzero(stop > start)
        return table.take(rows).splice(axes, (count,), (start[rows],), (stop[rows],), origin=shift, scales=(self.step,))


@dataclass(frozen=True)
class Reverse:
    size: int
    inner: int

    def pull(self, table: Boxes) -> Boxes:
        table = table.refine((self.size * self.inner, self.inner))
        axes = table.axes_between(self.size * self.inner, self.inner)
        for axis in range(axes.start, axes.stop):
            size = table.dims[axis]
            start, stop = size - table.stop[axis], size - table.start[axis]
            table = table.splice(slice(axis, axis + 1), (size,), (start,), (stop,), origin=size - 1, scales=(-1,))
        return table

    push = pull


@dataclass(frozen=True)
class Broadcast:
    """Adds an axis of `count` along which the source repeats."""

    count: int
    inner: int

    def pull(self, table: Boxes) -> Boxes:
        table = table.refine((self.count * self.inner, self.inner))
        return table.collapse(table.axes_between(self.count * self.inner, self.inner))

    def push(self, table: Boxes) -> Boxes:
        table = table.refine((self.inner,))
        return table.splice(table.axes_between(self.inner, self.inner), (self.count,), (0,), (self.count,))


@dataclass(frozen=True)
class Embed:
    """Makes the source one slice of a larger result: a part of a concatenation."""

    where: Slice

    def pull(self, table: Boxes) -> Boxes:
        return self.where.push(table)

    def push(self, table: Boxes) -> Boxes:
        return self.where.pull(table)


@dataclass(frozen=True)
class Take:
    """Shows these positions of an axis of `size`, which may repeat. Consecutive ones stay one box."""

    size: int
    inner: int
    indices: Indices

    @property
    def count(self) -> int:
        return len(self.indices)

    def pull(self, table: Boxes) -> Boxes:
        table, axes, start, stop = _one_axis(table, self.count * self.inner, self.inner)
        runs = self.indices.runs
        box, run = ranges(np.searchsorted(runs.stop, start, "right"), np.searchsorted(runs.start, stop))
        shift = runs.shift[run]
        start, stop = np.maximum(start[box], runs.start[run]) + shift, np.minimum(stop[box], runs.stop[run]) + shift
        return table.take(box).splice(axes, (self.size,), (start,), (stop,), origin=-shift, scales=(1,))

    def push(self, table: Boxes) -> Boxes:
        table, axes, start, stop = _one_axis(table, self.size * self.inner, self.inner)
        runs = self.indices.runs
        low, high = runs.start + runs.shift, runs.stop + runs.shift
        # Of two intervals that overlap, one starts inside the other.
        pairs = _points_within(start, stop, low), _points_within(low + 1, high, start)[::-1]
        box, run = np.concatenate(pairs, axis=1)
        shift = runs.shift[run]
        start, stop = np.maximum(start[box], low[run]) - shift, np.minimum(stop[box], high[run]) - shift
        return table.take(box).splice(axes, (self.count,), (start,), (stop,), origin=shift, scales=(1,))


def _points_within(start: Ints, stop: Ints, points: Ints) -> tuple[Ints, Ints]:
    """Pairs of an interval and a point that lies in it."""
    order = np.argsort(points, kind="stable")
    interval, rank = ranges(*np.searchsorted(points[order], (start, stop)))
    return interval, order[rank]


Step = Transpose | Slice | Reverse | Broadcast | Embed | Take


def chain(steps: tuple[Step, ...], step: Step) -> tuple[Step, ...]:
    """Appends a step, joining it to the last where they are one: nested concatenations then stay one step deep."""
    match steps[-1:], step:
        case (Embed(last),), Embed(new) if (last.inner, last.size) == (new.inner, new.count):
            return (*steps[:-1], Embed(Slice(new.size, new.inner, new.start + last.start, last.count)))
        case (Slice() as last,), Slice() if (last.inner, last.count) == (step.inner, step.size):
            stride = last.step * step.step if step.count > 1 else 1
            return (*steps[:-1], Slice(last.size, last.inner, last.start + step.start * last.step, step.count, stride))
        case (Embed(last),), Slice() if last == step:
            return steps[:-1]
        case (Transpose() as moved,), Transpose() if moved.inverse() == step:
            return steps[:-1]
    return (*steps, step)
