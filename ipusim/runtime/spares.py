"""Buffers that are kept for use again: fresh memory costs the host a page fault, and a clearing, for each page."""

from collections import defaultdict
from weakref import WeakValueDictionary

import numpy as np

from ipusim.dtypes import Array, DType

# The C library does well enough with smaller ones.
_LEAST_BYTES = 1 << 17
_MAX_IDLE_BYTES = 1 << 28


class Spares:
    def __init__(self) -> None:
        self._idle: dict[int, list[Array]] = defaultdict(list)
        self._idle_bytes = 0
        #: By identity, since a group also holds arrays that are the host's.
        self._lent: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def take(self, size: int, dtype: DType) -> Array:
        """As `np.empty`. Lengths are rounded up to a power of two, of which the part never touched takes no memory."""
        wanted_bytes = size * dtype.itemsize
        if not _LEAST_BYTES <= wanted_bytes <= _MAX_IDLE_BYTES:
            return np.empty(size, dtype)
        length = 1 << (wanted_bytes - 1).bit_length()
        if self._idle[length]:
            self._idle_bytes -= length
        block = self._idle[length].pop() if self._idle[length] else np.empty(length, np.uint8)
        self._lent[id(block)] = block
        return block[:wanted_bytes].view(dtype)

    def give_back(self, array: Array) -> None:
        """Nothing may use the array afterwards. One that `take` did not give is left alone."""
        block = self._lent.pop(id(array.base), None)
        if block is not None and self._idle_bytes + len(block) <= _MAX_IDLE_BYTES:
            self._idle[len(block)].append(block)
            self._idle_bytes += len(block)
