"""Tables of boxes: sets of a tensor's elements, each with a label such as its tile.

A table describes elements by their flat (row-major) index and keeps its own factorisation of that index, `dims`.
A reshape therefore leaves a table as it is. A *cut* is the stride at which two axes meet: dims (4, 5, 6) have the
cuts 6 and 30. An operation asks for the cuts that it needs, and axes are split or merged only then.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ipusim.dtypes import Array, Ints, Shape
from ipusim.errors import Error

# A table of so many boxes takes gigabytes, and compiling holds several.
MAX_BOXES = 1 << 25


def strides_of(shape: Sequence[int]) -> Shape:
    """Row-major strides, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def column(values: Iterable[int]) -> Ints:
    """One value for each axis, shaped to broadcast over the boxes of a table."""
    return np.array(list(values), np.int64).reshape(-1, 1)


def ranges(start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Lists every range's members. Returns the range that each belongs to, and its value."""
    counts = stop - start
    if (total := counts.sum()) > MAX_BOXES:
        raise Error(f"a view scatters its tensor into {total:,} pieces on the tiles; the limit is {MAX_BOXES:,}")
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (stop - np.cumsum(counts))[owner]


@dataclass(frozen=True)
class Address:
    """Where the elements of each box lie in a flat buffer: at `base + sum(coordinate * stride)`.

    Behind a broadcast one element has many addresses; `repeats` and `repeat_strides` are the axes that list them.
    """

    base: Ints
    strides: Ints
    repeats: Ints
    repeat_strides: Ints

    def arrays(self) -> tuple[Ints, ...]:
        return self.base, self.strides, self.repeats, self.repeat_strides


@dataclass(frozen=True, eq=False)
class Boxes:
    """Box `i` is `start[:, i]` up to `stop[:, i]`. No box is empty and no axis has size 1; boxes may overlap."""

    dims: Shape
    label: Ints
    start: Ints
    stop: Ints
    address: Address | None = None

    @staticmethod
    def of(shape: Sequence[int], label: Ints, start: Ints, stop: Ints) -> Boxes:
        """Makes a table from corners in a tensor's own shape, dropping empty boxes."""
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        table = Boxes(tuple(shape[axis] for axis in axes), label, start[axes], stop[axes])
        filled = np.asarray((stop > start).all(axis=0))
        return table if filled.all() else table.take(filled)

    @staticmethod
    def whole(shape: Sequence[int]) -> Boxes:
        """One box with label 0 that holds every element."""
        return Boxes.of(shape, np.zeros(1, np.int64), column(0 for _ in shape), column(shape))

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha1(repr(self.dims).encode(), usedforsecurity=False)
        for array in (self.label, self.start, self.stop, *(self.address.arrays() if self.address else ())):
            digest.update(array.tobytes())
        return digest.digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Boxes) and self.digest == other.digest

    def __len__(self) -> int:
        return len(self.label)

    @property
    def size(self) -> int:
        """Elements of the tensor that the table describes."""
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        """What its corners take on the host."""
        return self.label.nbytes + self.start.nbytes + self.stop.nbytes

    @property
    def cuts(self) -> Shape:
        return strides_of(self.dims)[:-1]

    @cached_property
    def volumes(self) -> Ints:
        volumes: Ints = (self.stop - self.start).prod(axis=0)
        return volumes

    def count(self, labels: int) -> Ints:
        """Elements under each label, counting overlaps twice."""
        return np.bincount(self.label, self.volumes, labels).astype(np.int64)

    def take(self, rows: Array) -> Boxes:
        """The boxes that an index array or a mask selects."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        address = self.address and Address(*(array.take(rows, axis=-1) for array in self.address.arrays()))
        return Boxes(self.dims, self.label[rows], self.start.take(rows, axis=1), self.stop.take(rows, axis=1), address)

    def relabel(self, label: Ints | int) -> Boxes:
        labels = np.full(len(self), label, np.int64) if isinstance(label, int) else label
        return Boxes(self.dims, labels, self.start, self.stop, self.address)

    def axes_between(self, high: int, low: int) -> slice:
        """The axes between two of the table's cuts."""
        strides = strides_of(self.dims)
        return slice(sum(stride >= high for stride in strides), sum(stride >= low for stride in strides))

    def splice(
        self,
        axes: slice,
        dims: Shape,
        start: Sequence[Ints | int],
        stop: Sequence[Ints | int],
        *,
        origin: Ints | int = 0,
        scales: Shape = (),
    ) -> Boxes:
        """Replaces some axes with new ones.

        Addresses follow if the last old coordinate is `origin + sum(scale * new coordinate)` and the others are fixed.
        """
        kept = [axis for axis, size in enumerate(dims) if size != 1]

        def spliced(old: Ints, new: Sequence[Ints | int]) -> Ints:
            rows = np.empty((axes.start + len(kept) + len(old) - axes.stop, len(self)), np.int64)
            rows[: axes.start], rows[axes.start + len(kept) :] = old[: axes.start], old[axes.stop :]
            for offset, axis in enumerate(kept):
                rows[axes.start + offset] = new[axis]
            return rows

        address = self.address
        if address:
            old = address.strides[axes]
            last = old[-1] if len(old) else 0
            base = address.base + origin * last + (self.start[axes] * old)[:-1].sum(axis=0)
            strides = spliced(address.strides, [scale * last for scale in scales or (0,) * len(dims)])
            address = Address(base, strides, address.repeats, address.repeat_strides)
        new_dims = (*self.dims[: axes.start], *(dims[axis] for axis in kept), *self.dims[axes.stop :])
        return Boxes(new_dims, self.label, spliced(self.start, start), spliced(self.stop, stop), address)

    def permute(self, order: list[int]) -> Boxes:
        old = self.address
        address = old and Address(old.base, old.strides[order], old.repeats, old.repeat_strides)
        return Boxes(tuple(self.dims[axis] for axis in order), self.label, self.start[order], self.stop[order], address)

    def collapse(self, axes: slice) -> Boxes:
        """Drops axes along which a broadcast repeats its elements."""
        table = self
        if old := self.address:
            repeats = np.concatenate([old.repeats, (self.stop - self.start)[axes]])
            address = Address(old.base, old.strides, repeats, np.concatenate([old.repeat_strides, old.strides[axes]]))
            table = Boxes(self.dims, self.label, self.start, self.stop, address)
        return table.splice(axes, (), (), (), origin=self.start[axes.stop - 1])

    def unroll(self, axis: int, where: Array | bool = True) -> Boxes:
        """Cuts boxes into slices of length 1 along an axis."""
        start, stop = self.start[axis], self.stop[axis]
        rows, position = ranges(start, np.where(where, stop, start + 1))
        table = self.take(rows)
        table.start[axis] = position
        table.stop[axis] = np.where(np.broadcast_to(where, len(self))[rows], position + 1, table.stop[axis])
        return table

    def _split(self, cut: int) -> Boxes:
        """Adds a cut. An interval becomes a head, a body of whole rows and a tail."""
        axis = self.axes_between(cut, 1).start
        row = cut // strides_of(self.dims)[axis]
        start, stop = self.start[axis], self.stop[axis]
        head = np.minimum(stop, -(-start // row) * row)
        tail = np.maximum(head, stop // row * row)
        start, stop = np.concatenate([start, head, tail]), np.concatenate([head, tail, stop])
        filled = np.flatnonzero(stop > start)
        start, stop = start[filled], stop[filled]
        first, last = start // row, (stop - 1) // row
        return self.take(filled % max(len(self), 1)).splice(
            slice(axis, axis + 1),
            (self.dims[axis] // row, row),
            (first, start - first * row),
            (last + 1, stop - last * row),
            scales=(row, 1),
        )

    def _is_interval(self, inner: int) -> Array:
        """Whether each box stays one box when axis `inner` is merged into the one before it."""
        full = self.stop[inner] - self.start[inner] == self.dims[inner]
        if self.address:
            full &= self.address.strides[inner - 1] == self.address.strides[inner] * self.dims[inner]
        result: Array = full | (self.stop[inner - 1] - self.start[inner - 1] == 1)
        return result

    def _merge(self, cut: int) -> Boxes:
        """Removes a cut. This is the slow path: a box of partial rows becomes one box for each row."""
        inner = self.axes_between(cut, 1).start
        outer, row = inner - 1, self.dims[inner]
        whole = self._is_interval(inner)
        table = self if whole.all() else self.unroll(outer, ~whole)
        origin = table.start[outer] * row
        start, stop = origin + table.start[inner], (table.stop[outer] - 1) * row + table.stop[inner]
        axes = slice(outer, inner + 1)
        return table.splice(axes, (self.dims[outer] * row,), (start,), (stop,), origin=-origin, scales=(1,))

    def refine(self, cuts: Sequence[int]) -> Boxes:
        """The same elements with these cuts, and with those of its own that can stand beside them."""
        table = self
        for own in reversed(self.cuts):
            if any(own % cut and cut % own for cut in cuts):
                table = table._merge(own)
        for cut in cuts:
            if 1 < cut < self.size and cut not in table.cuts:
                table = table._split(cut)
        return table

    def flatten(self, high: int, low: int) -> Boxes:
        """The same elements with at most one axis between two cuts."""
        table = self.refine((high, low))
        for cut in reversed(table.cuts):
            if low < cut < high:
                table = table._merge(cut)
        return table

    def simplify(self) -> Boxes:
        """Removes each cut that no box needs."""
        table = self
        for cut in reversed(self.cuts):
            if table._is_interval(table.axes_between(cut, 1).start).all():
                table = table._merge(cut)
        return table

    def reshape(self, shape: Sequence[int]) -> Boxes:
        """The same elements with exactly the cuts of a shape."""
        table, cuts = self, strides_of(shape)
        for cut in reversed(self.cuts):
            if cut not in cuts:
                table = table._merge(cut)
        return table.refine(cuts)

    def corners(self, shape: Sequence[int]) -> tuple[Ints, Ints, Ints]:
        """Labels, starts and stops in a tensor's own shape: the inverse of `of`."""
        table = self.reshape(shape) if len(self) else self
        start, stop = np.zeros((len(shape), len(table)), np.int64), np.ones((len(shape), len(table)), np.int64)
        if len(table):
            axes = [axis for axis, size in enumerate(shape) if size != 1]
            start[axes], stop[axes] = table.start, table.stop
        return table.label, start, stop

    def prefix(self, shape: Shape) -> Boxes:
        """Extends each box over the whole of some new leading axes."""
        return self.splice(slice(0, 0), shape, [0] * len(shape), shape) if shape else self

    def packed(self, lead: Shape = ()) -> Boxes:
        """Gives addresses that lay each label's boxes end to end, in a buffer for each label.

        With `lead`, the boxes are extended as by `prefix` and the buffer has those leading axes too.
        """
        lengths = self.stop - self.start
        strides = np.cumprod(lengths[::-1], axis=0)[::-1] // lengths
        order = np.argsort(self.label, kind="stable")
        totals = self.count(0)
        offset = np.empty(len(self), np.int64)
        offset[order] = np.cumsum(self.volumes[order]) - self.volumes[order]
        offset -= (np.cumsum(totals) - totals)[self.label]
        base = offset - (self.start * strides).sum(axis=0)
        leading = column(strides_of([size for size in lead if size != 1])) * totals[self.label]
        none = np.empty((0, len(self)), np.int64)
        table = self.prefix(lead)
        address = Address(base, np.concatenate([leading, strides]), none, none)
        return Boxes(table.dims, table.label, table.start, table.stop, address)
