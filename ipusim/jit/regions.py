"""Strided arrays whose memory is not known yet. Launches are worked out on these, and then replayed on real buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape
from ipusim.layout.boxes import strides_of


class Region(NamedTuple):
    """Elements of a routine's flat buffer of this number. The offset and the strides are in elements."""

    buffer: int
    dtype: DType
    shape: Shape
    offset: int
    strides: Shape

    @staticmethod
    def dense(buffer: int, dtype: DType, shape: Shape) -> Region:
        return Region(buffer, dtype, shape, 0, strides_of(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reach_bytes(self) -> int:
        """How large its buffer must be."""
        if not self.size:
            return 0
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        if self.offset + sum(end for end in ends if end < 0) < 0:
            raise AssertionError(f"{self} starts before its buffer")
        return (self.offset + sum(end for end in ends if end > 0) + 1) * self.dtype.itemsize

    def of(self, buffer: Array) -> Array:
        size = self.dtype.itemsize
        return np.ndarray(self.shape, self.dtype, buffer, self.offset * size, [step * size for step in self.strides])

    def with_axes(self, axes: Iterable[tuple[int, int]]) -> Region:
        """Each is a size and a stride."""
        pairs = list(axes)
        return self._replace(shape=tuple(size for size, _ in pairs), strides=tuple(stride for _, stride in pairs))

    def axis(self, number: int) -> tuple[int, int]:
        return self.shape[number], self.strides[number]

    def only(self, *axes: int) -> Region:
        """These axes in this order, at the start of the others."""
        return self.with_axes(map(self.axis, axes))

    def reshaped(self, shape: Shape) -> Region | None:
        """None if that would take a copy."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size > 1:
                runs.append((size, stride))
        strides, (left, stride) = [], (1, 0)
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def offsets(self, axes: slice) -> Ints:
        """For each position along some axes in order, how far it lies from the first."""
        found = np.zeros(1, np.int64)
        for size, stride in zip(self.shape[axes], self.strides[axes], strict=True):
            found = (found[:, None] + np.arange(size) * stride).reshape(-1)
        return found
