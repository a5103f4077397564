"""Moves elements between flat buffers, by the addresses that two tables give them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Ints, Shape
from ipusim.layout.boxes import Boxes
from ipusim.layout.memo import memo
from ipusim.layout.regions import elements, meet

# Past this many blocks, one pass with an index array is quicker than a call for each, unless the blocks are large.
_MAX_BLOCKS = 100
_LARGE_BLOCK_ELEMENTS = 1024
# Index arrays take 16 bytes for each element. Past so many elements, a block is large if it takes less than they would.
_MANY_ELEMENTS, _COMPACT_BLOCK_ELEMENTS = 1 << 22, 64


class Strided(NamedTuple):
    """A block of a flat buffer. The offset and strides are in elements."""

    shape: Shape
    offset: int
    strides: Shape

    def of(self, buffer: Array) -> Array:
        size = buffer.itemsize
        return np.ndarray(self.shape, buffer.dtype, buffer, self.offset * size, [step * size for step in self.strides])


@dataclass(frozen=True, eq=False)
class Copies:
    """Pairs places in a window with places in a store: as strided blocks or, on the slow path, as index arrays."""

    count: int
    blocks: tuple[tuple[Strided, Strided], ...] = ()
    indices: tuple[Ints, Ints] | None = None

    def read(self, window: Array, store: Array) -> None:
        if self.indices:
            window[self.indices[0]] = store[self.indices[1]]
        for in_window, in_store in self.blocks:
            in_window.of(window)[...] = in_store.of(store)

    def write(self, window: Array, store: Array) -> None:
        if self.indices:
            store[self.indices[1]] = window[self.indices[0]]
        for in_window, in_store in self.blocks:
            in_store.of(store)[...] = in_window.of(window)

    def places(self) -> Ints:
        """The place in the store of each element of a window that these copies fill."""
        window = np.empty(self.count, np.int64)
        if self.indices:
            window[self.indices[0]] = self.indices[1]
        for in_window, (shape, offset, strides) in self.blocks:
            steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(shape, strides, strict=True)))
            in_window.of(window)[...] = sum(steps, offset)
        return window


@memo
def copies_between(wanted: Boxes, stored: Boxes) -> dict[int, Copies]:
    """The copies between a window that holds `wanted` and the buffer of each label of `stored`."""
    wanted, stored = meet(wanted, stored)
    assert wanted.address
    assert stored.address
    lengths = np.concatenate([wanted.stop - wanted.start, wanted.address.repeats])
    strides = np.stack(
        [
            np.concatenate([wanted.address.strides, wanted.address.repeat_strides]),
            np.concatenate([stored.address.strides, np.zeros_like(wanted.address.repeats)]),
        ]
    )
    corners = (wanted.start * strides[:, : len(wanted.dims)]).sum(axis=1)
    offsets = np.stack([wanted.address.base, stored.address.base]) + corners
    return {
        label: _copies(*(array[..., stored.label == label] for array in (lengths, offsets, strides)))
        for label in sorted(set(stored.label.tolist()))
    }


def _copies(lengths: Ints, offsets: Ints, strides: Ints) -> Copies:
    """`offsets` and `strides` have the window's first and the store's second."""
    while (before := lengths.shape[1]) > 1:
        lengths, offsets, strides = _stacked(lengths, offsets, strides)
        if 2 * lengths.shape[1] > before:
            break
    blocks, count = lengths.shape[1], int(lengths.prod(axis=0).sum())
    large = _COMPACT_BLOCK_ELEMENTS if count > _MANY_ELEMENTS else _LARGE_BLOCK_ELEMENTS
    if blocks > _MAX_BLOCKS and count < blocks * large:
        in_window, in_store = (elements(lengths, offsets[side], strides[side])[1] for side in (0, 1))
        return Copies(count, indices=(in_window, in_store))
    rows = zip(lengths.T.tolist(), offsets.T.tolist(), strides.T.tolist(), strict=True)
    return Copies(count, tuple(_block(*row) for row in rows))


def _stacked(lengths: Ints, offsets: Ints, strides: Ints) -> tuple[Ints, Ints, Ints]:
    """Joins equal blocks at equal distances along a new axis. A table has to list the rows of a strided view apart."""
    strides = strides * (lengths > 1)
    form = np.concatenate([lengths, *strides])
    order = np.lexsort((offsets[0], *form))
    form, offsets = form[:, order], offsets[:, order]
    distances = np.diff(offsets, append=0)
    is_like_next = np.append((form[:, 1:] == form[:, :-1]).all(axis=0), False)
    first_of_form = np.maximum.accumulate(np.arange(len(order)) * ~np.roll(is_like_next, 1))
    joins_next = is_like_next & (distances == distances[:, first_of_form]).all(axis=0)
    firsts = np.flatnonzero(~np.roll(joins_next, 1))
    return (
        np.concatenate([lengths[:, order[firsts]], np.diff(firsts, append=len(order))[None]]),
        offsets[:, firsts],
        np.concatenate([strides[..., order[firsts]], distances[:, None, firsts]], axis=1),
    )


def _block(lengths: list[int], offsets: list[int], strides: list[list[int]]) -> tuple[Strided, Strided]:
    """Orders a block's axes as the window has them, so that a block that fills the window can stand in for it."""
    axes = []
    for length, steps in zip(lengths, strides, strict=True):
        if length > 1:
            sign = 1 if steps[0] > 0 else -1
            if sign < 0:
                offsets = [offset + (length - 1) * step for offset, step in zip(offsets, steps, strict=True)]
            axes.append((sign * steps[0], sign * steps[1], length))
    axes.sort(reverse=True)
    shape = tuple(axis[2] for axis in axes)
    in_window, in_store = (Strided(shape, offsets[side], tuple(axis[side] for axis in axes)) for side in (0, 1))
    return in_window, in_store
