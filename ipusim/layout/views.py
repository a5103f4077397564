"""Variables, and views of them as plain data."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Shape, bytes_of
from ipusim.errors import Error
from ipusim.layout.boxes import Boxes
from ipusim.layout.indices import Indices
from ipusim.layout.memo import memo
from ipusim.layout.regions import stack
from ipusim.layout.shares import Share
from ipusim.layout.steps import Broadcast, Embed, Reverse, Slice, Step, Take, Transpose, chain

# Counts of elements and bytes stay exact in float64, and products of two stay far from int64's end.
MAX_ELEMENTS = 1 << 40
MAX_RANK = 24
# Every use of a view visits each of its parts, and joining a view to itself doubles them.
MAX_PARTS = 1 << 16

Role = Literal["weights", "optimizer", "cache", "activations", "gradients"]


def numbers_from(start: int) -> Iterator[int]:
    """Numbers for new variables. Unlike `itertools.count`, Python 3.14 can deep-copy this, and so a session."""
    return iter(range(start, sys.maxsize))


def check_size(shape: Shape, max_rank: int = MAX_RANK) -> None:
    if math.prod(filter(None, shape)) > MAX_ELEMENTS or len(shape) > max_rank:
        raise Error(f"shape {shape} is past the limit of {MAX_RANK} axes and {MAX_ELEMENTS:,} elements")


def check_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise Error(f"a tensor of {count:,} pieces is past the limit of {MAX_PARTS:,}")


@dataclass(frozen=True)
class Variable:
    """A value of the operator graph, and the elements that hold it in tile memory.

    `storage` is narrower than `dtype` when a model runs in half precision, unless the variable `is_wide`.
    """

    index: int
    name: str
    shape: Shape
    dtype: DType
    storage: DType
    is_wide: bool = False
    #: Whether it lies in off-chip memory. Its mapping then says which tiles it is streamed to.
    is_offchip: bool = False
    #: For a weight or a state that is a part of a larger one: the cuts that lead from that to it.
    shares: tuple[Share, ...] = ()
    #: What a state is for, if it is no weight. Profiles work out the roles of all other variables.
    role: Role | None = None

    def __hash__(self) -> int:
        return self.index

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole_shape(self) -> Shape:
        """The shape in which the host gives and takes it."""
        return self.shares[0].whole if self.shares else self.shape

    @property
    def likeness(self) -> Hashable:
        """What it has in common with the same weight or state in another program of one model."""
        return self.name, self.shape, self.storage, self.is_offchip, self.shares

    @property
    def chip_bytes(self) -> int:
        return bytes_of(self.size, self.storage)

    @property
    def host_bytes(self) -> int:
        """More than on the chip for 64-bit types."""
        return self.size * self.storage.itemsize


@dataclass(frozen=True)
class Fill:
    """One value everywhere, such as padding. No tile owns it: a tile that needs it makes it."""

    bits: bytes
    dtype: DType

    @property
    def value(self) -> Array:
        return np.frombuffer(self.bits, self.dtype).reshape(())


class Part(NamedTuple):
    """A source, and the steps that lead from it to (a part of) a view."""

    source: Variable | Fill
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True)
class View:
    """A tensor's elements in terms of its sources. Each element comes from exactly one part.

    The methods trust their arguments; `Tensor` checks what users pass.
    """

    shape: Shape
    dtype: DType
    parts: tuple[Part, ...]

    @staticmethod
    def of(variable: Variable) -> View:
        return View(variable.shape, variable.dtype, (Part(variable),) if variable.size else ())

    @staticmethod
    def full(shape: Shape, value: object, dtype: DType) -> View:
        fill = Fill(np.asarray(value).astype(dtype).tobytes(), dtype)
        return View((), dtype, (Part(fill),)).broadcast(shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def variables(self) -> tuple[Variable, ...]:
        if len(self.parts) != 1:
            return self._distinct_variables
        source = self.parts[0].source
        return (source,) if isinstance(source, Variable) else ()

    @cached_property
    def _distinct_variables(self) -> tuple[Variable, ...]:
        return tuple(dict.fromkeys(part.source for part in self.parts if isinstance(part.source, Variable)))

    @property
    def whole(self) -> Variable | None:
        """The variable, if the view is all of one in its own order."""
        source, steps = self.parts[0] if self.parts else (None, ())
        return source if isinstance(source, Variable) and not steps else None

    @property
    def repeats(self) -> bool:
        """Whether it has more elements than its variables, as a broadcast or padding gives it."""
        return self.size > sum(variable.size for variable in self.variables)

    @property
    def storage(self) -> DType:
        """The type that holds every element exactly."""
        types = {variable.storage for variable in self.variables}
        return types.pop() if len(types) == 1 else self.dtype

    def _then(self, step: Step | None, shape: Shape) -> View:
        if 0 in shape:
            return View(shape, self.dtype, ())
        if step is None:
            return View(shape, self.dtype, self.parts)
        return View(shape, self.dtype, tuple(Part(part.source, chain(part.steps, step)) for part in self.parts))

    def _resized(self, axis: int, size: int) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def _inner(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def reshape(self, shape: Shape) -> View:
        return self if shape == self.shape else View(shape, self.dtype, self.parts)

    def transpose(self, order: Shape) -> View:
        return self._then(Transpose.of(self.shape, order), tuple(self.shape[axis] for axis in order))

    def slice(self, axis: int, positions: range) -> View:
        size, count = self.shape[axis], len(positions)
        if count > 1 and positions.step < 0:
            return self.slice(axis, positions[::-1]).reverse(axis)
        step = Slice(size, self._inner(axis), positions.start, count, positions.step if count > 1 else 1)
        near = replace(self, parts=tuple(part for part in self.parts if not _lies_outside(part, step)))
        view = near._then(step if count < size else None, self._resized(axis, count))
        # Without this, a tensor that is sliced and concatenated again and again would keep all its old parts.
        return view._without_unused_parts() if len(view.parts) > 1 else view

    def take(self, axis: int, indices: Indices) -> View:
        view = self._then(Take(self.shape[axis], self._inner(axis), indices), self._resized(axis, len(indices)))
        return view._without_unused_parts() if len(view.parts) > 1 else view

    def reverse(self, axis: int) -> View:
        size = self.shape[axis]
        return self._then(Reverse(size, self._inner(axis)) if size > 1 else None, self.shape)

    def broadcast(self, shape: Shape) -> View:
        check_size(shape, len(shape))
        view = self.reshape((1,) * (len(shape) - len(self.shape)) + self.shape)
        count = 1
        for axis in reversed(range(len(shape))):
            count *= shape[axis] if view.shape[axis] == 1 else 1
            # Neighbouring axes that stretch are one step.
            if axis == 0 or view.shape[axis - 1] != 1:
                grown = (*view.shape[:axis], *shape[axis:])
                step = Broadcast(count, math.prod(shape[axis:]) // count) if count > 1 else None
                view, count = view._then(step, grown), 1
        return view

    def pad(self, widths: Sequence[tuple[int, int]], value: object) -> View:
        view = self
        for axis, sides in enumerate(widths):
            if any(sides):
                before, after = (View.full(view._resized(axis, width), value, self.dtype) for width in sides)
                view = concatenate([before, view, after], axis)
        return view

    def substitute(self, replacement: Callable[[Variable], View]) -> View:
        """The same view of other tensors."""
        parts: list[Part] = []
        for part in self.parts:
            inner = replacement(part.source).parts if isinstance(part.source, Variable) else (Part(part.source),)
            parts += [Part(new.source, new.steps + part.steps) for new in inner]
        return View(self.shape, self.dtype, tuple(parts))

    def swapped(self, names: Mapping[Any, Variable]) -> View:
        """As `renamed`, with one variable in place of each."""
        return View(self.shape, self.dtype, tuple([Part(names.get(p.source, p.source), p.steps) for p in self.parts]))

    def renamed(self, names: Mapping[Variable, View]) -> View:
        """The same view, with other tensors in place of some of its variables."""
        if names.keys().isdisjoint(self.variables):
            return self
        view = self.substitute(lambda variable: names.get(variable) or View.of(variable))
        return view._without_unused_parts() if len(view.parts) > len(self.parts) else view

    def _without_unused_parts(self) -> View:
        whole = Boxes.whole(self.shape)
        return View(self.shape, self.dtype, tuple(part for part in self.parts if len(_pull(part.steps, whole))))

    def pull(self, table: Boxes) -> Iterator[tuple[Variable | Fill, Boxes]]:
        """The elements of each source that a table of this view stands for."""
        for part in self.parts:
            if len(pulled := _pull(part.steps, table)):
                yield part.source, pulled

    def pull_variables(self, table: Boxes) -> Iterator[tuple[Variable, Boxes]]:
        """As `pull`, leaving out padding."""
        for part in self.parts:
            if isinstance(part.source, Variable) and len(pulled := _pull(part.steps, table)):
                yield part.source, pulled

    def push(self, mapping_of: Callable[[Variable], Boxes]) -> Boxes:
        """The tile of each element of the view. Padding is on no tile, and is left out."""
        parts = [(part.steps, mapping_of(part.source)) for part in self.parts if isinstance(part.source, Variable)]
        return _push(tuple(parts), self.size)


def _lies_outside(part: Part, step: Slice) -> bool:
    """A quick test, for slices of a long concatenation along its own axis, as when a Scan reads another's output."""
    last = part.steps[-1] if part.steps else None
    if not isinstance(last, Embed) or last.where.size != step.size or last.where.inner != step.inner:
        return False
    where = last.where
    return where.start + where.count <= step.start or where.start > step.start + (step.count - 1) * step.step


def concatenate(views: Sequence[View], axis: int) -> View:
    first = views[0]
    size = sum(view.shape[axis] for view in views)
    shape = first._resized(axis, size)
    check_size(shape, len(shape))
    check_parts(sum(len(view.parts) for view in views))
    parts: list[Part] = []
    start = 0
    for view in views:
        count = view.shape[axis]
        step = Embed(Slice(size, first._inner(axis), start, count)) if count < size else None
        parts += view._then(step, shape).parts
        start += count
    return View(shape, first.dtype, tuple(parts))


@memo
def _pull(steps: tuple[Step, ...], table: Boxes) -> Boxes:
    for step in reversed(steps):
        table = step.pull(table) if len(table) else table
    return table


@memo
def _push(parts: tuple[tuple[tuple[Step, ...], Boxes], ...], size: int) -> Boxes:
    tables = []
    for steps, mapping in parts:
        table = mapping
        for step in steps:
            table = step.push(table) if len(table) else table
        tables += [table] if len(table) else []
    if len(tables) == 1:
        return tables[0]
    return stack(tables) if tables else Boxes.whole((size,)).take(np.arange(0))


def structure(views: Iterable[View]) -> tuple[Hashable, list[Variable]]:
    """What some views have in common with the same views of other variables, and their own variables in order."""
    numbers: dict[Variable, int] = {}
    found: list[Hashable] = []
    for view in views:
        found.append(view.shape)
        for part in view.parts:
            source = part.source
            found += numbers.setdefault(source, len(numbers)) if isinstance(source, Variable) else source, part.steps
        found.append(view.dtype.num if not view.parts else None)
    found += ((each.shape, each.dtype, each.storage, each.is_wide, each.is_offchip) for each in numbers)
    return tuple(found), list(numbers)
