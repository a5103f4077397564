"""Sums up how far a node's results are from float32's."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT64, Array, is_float, largest
from ipusim.ir.operators import Origin
from ipusim.numerics.findings import NodeError

# Halfway from the largest float16 to the next power of two, and from zero to the smallest.
HALF_OVERFLOW, _HALF_UNDERFLOW = 65520, 2.0**-25
_CHUNK_ELEMENTS = 1 << 16


@dataclass
class Distance:
    squared_error: float = 0.0
    squared_size: float = 0.0

    @classmethod
    def between(cls, actual: Array, expected: Array, *, has_masks: bool = False) -> Self:
        """Between integers or booleans, the relative distance is the share of them that differ."""
        if not is_float(actual.dtype):
            return cls(int(np.count_nonzero(actual != expected)) ** 2, actual.size**2)
        distance = cls()
        for chunks in _chunks(actual, expected):
            distance.add(*(_unmasked(*chunks) if has_masks and actual.dtype == FLOAT16 else chunks))
        return distance

    def add(self, actual: Array, expected: Array) -> None:
        errors = actual - expected
        if not (usable := np.isfinite(errors)).all():
            is_matched = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            self.squared_error += 0 if (usable | is_matched).all() else math.inf
            errors, expected = errors[usable], expected[usable]
        self.squared_error += float(errors @ errors)
        self.squared_size += float(expected @ expected)

    def include(self, other: Self) -> None:
        self.squared_error += other.squared_error
        self.squared_size += other.squared_size

    @property
    def relative(self) -> float:
        if not self.squared_error or self.squared_error == math.inf:
            return self.squared_error
        return math.sqrt(self.squared_error / self.squared_size) if self.squared_size else math.inf


@dataclass
class Tally:
    """Of all of a node's results, in every trip."""

    #: From float32 on the node's own operands; of that from float32 throughout; and the two together.
    own: Distance = field(default_factory=Distance)
    passed: Distance = field(default_factory=Distance)
    total: Distance = field(default_factory=Distance)
    #: Of what it reads, by the nodes that gave it.
    operands: dict[Origin, Distance] = field(default_factory=lambda: defaultdict(Distance))
    largest: float = 0.0
    flushed: int = 0
    #: How many of its results are floats.
    count: int = 0
    #: Whether it stores any float32 value as float16.
    is_narrowed: bool = False
    #: Whether the model in float32 has values that this node would store as infinity, minus infinity or zero.
    is_too_high: bool = False
    is_too_low: bool = False
    is_too_small: bool = False

    def add(self, actual: Array, alone: Array, reference: Array, *, has_masks: bool) -> Distance:
        """Returns the total distance of these results. `alone` is from the node's own operands."""
        if is_float(actual.dtype):
            total = Distance()
            self.count += actual.size
            for chunks in _chunks(actual, alone, reference):
                ours, near, far = chunks
                self.largest = max(self.largest, float(np.abs(near).max(initial=0, where=np.isfinite(near))))
                self.flushed += int(np.count_nonzero((ours == 0) & (near != 0)))
                if has_masks and actual.dtype == FLOAT16:
                    ours, near, far = _unmasked(*chunks)
                self.own.add(ours, near)
                self.passed.add(near, far)
                total.add(ours, far)
        else:
            total = Distance.between(actual, reference)
            self.own.include(Distance.between(actual, alone))
            self.passed.include(Distance.between(alone, reference))
        self.total.include(total)
        return total

    def note_range(self, reference: Array) -> None:
        """For any float32 value that the node stores as float16, also one that no other node reads."""
        self.is_narrowed = True
        self.is_too_high |= bool(((reference >= HALF_OVERFLOW) & (reference < math.inf)).any())
        self.is_too_low |= bool(((reference <= -HALF_OVERFLOW) & (reference > -math.inf)).any())
        self.is_too_small |= bool(((np.abs(reference) <= _HALF_UNDERFLOW) & (reference != 0)).any())

    @property
    def inherited(self) -> float:
        return max((each.relative for each in self.operands.values()), default=0.0)

    def row(self, node: Origin) -> NodeError:
        errors, inherited = (self.own.relative, self.total.relative), self.inherited
        amplification = self.passed.relative / inherited if 0 < inherited < math.inf else 0.0
        source = max(self.operands, key=lambda each: self.operands[each].relative).name if inherited else None
        flushed = self.flushed / self.count
        return NodeError(node.name, node.type, *errors, self.largest, flushed, inherited, source, amplification)


def _chunks(*arrays: Array) -> Iterator[list[Array]]:
    for start in range(0, arrays[0].size, _CHUNK_ELEMENTS):
        yield [each.reshape(-1)[start : start + _CHUNK_ELEMENTS].astype(FLOAT64) for each in arrays]


def _unmasked(ours: Array, *others: Array) -> list[Array]:
    """The lowest float16 and all that lies below it mean the same in a mask, so they are left out."""
    is_masked = ours <= -largest(FLOAT16)
    return [each[~is_masked] for each in (ours, *others)] if is_masked.any() else [ours, *others]
