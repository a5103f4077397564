"""Memory that is kept between launches: freed buffers, since each fresh page costs a fault, and packed constants."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ipusim.dtypes import Array, DType
from ipusim.support.host_memory import can_spare

# The C library does well enough with smaller ones.
_LEAST_BYTES = 1 << 17
_MAX_IDLE_BYTES = 1 << 28
_LINE_BYTES = 64


def aligned(size: int, dtype: DType) -> Array:
    """As `np.empty`, but it starts with a line of the cache, so that no vector lies in two."""
    block = np.empty(size * dtype.itemsize + _LINE_BYTES, np.uint8)
    return np.ndarray(size, dtype, block, -block.ctypes.data % _LINE_BYTES)


class Spares:
    def __init__(self) -> None:
        self._idle: dict[int, list[Array]] = defaultdict(list)
        self._idle_bytes = 0
        #: By identity, since a group also holds arrays that are the host's.
        self._lent: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def take(self, size: int, dtype: DType) -> Array:
        """As `np.empty`. Lengths are rounded up to a power of two, of which the part never touched takes no memory."""
        wanted_bytes = size * dtype.itemsize
        if not _LEAST_BYTES <= wanted_bytes <= _MAX_IDLE_BYTES:
            return np.empty(size, dtype) if wanted_bytes < _LEAST_BYTES else aligned(size, dtype)
        length = (1 << (wanted_bytes - 1).bit_length()) + _LINE_BYTES
        if self._idle[length]:
            self._idle_bytes -= length
        block = self._idle[length].pop() if self._idle[length] else np.empty(length, np.uint8)
        self._lent[id(block)] = block
        return np.ndarray(size, dtype, block, -block.ctypes.data % _LINE_BYTES)

    def give_back(self, array: Array) -> None:
        """Nothing may use the array afterwards. One that `take` did not give is left alone."""
        block = self._lent.pop(id(array.base), None) if array.nbytes >= _LEAST_BYTES else None
        if block is not None and self._idle_bytes + len(block) <= _MAX_IDLE_BYTES:
            self._idle[len(block)].append(block)
            self._idle_bytes += len(block)


class Shelf:
    """Keeps what was worked out from constant arrays for as long as those very arrays live, if the host has room."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Hashable, ...], tuple[list[Array], list[weakref.ref[Array]]]] = {}

    def find(self, recipe: Hashable, sources: Sequence[Array]) -> list[Array] | None:
        entry = self._entries.get((recipe, *map(id, sources)))
        return entry[0] if entry else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shelf":
        """The copy goes by the copies of the sources."""
        shelf = Shelf()
        for (recipe, *_), (results, sources) in list(self._entries.items()):
            copies: list[Any] = [copy.deepcopy(source(), memo) for source in sources]
            shelf.keep(recipe, copies, results)
        return shelf

    @property
    def held_bytes(self) -> int:
        return sum(result.nbytes for results, _ in self._entries.values() for result in results)

    def has_room(self, size_bytes: int) -> bool:
        return size_bytes < _LEAST_BYTES or can_spare(size_bytes)

    def keep(self, recipe: Hashable, sources: Sequence[Array], results: list[Array]) -> None:
        key, entries = (recipe, *map(id, sources)), self._entries
        entries[key] = results, [weakref.ref(source, lambda _: entries.pop(key, None)) for source in sources]
