"""Sums up how far a node's results are from float32's."""

import math
from dataclasses import dataclass, field

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT64, Array, largest
from ipusim.ir.operators import Origin
from ipusim.numerics.findings import NodeError

_CHUNK_ELEMENTS = 1 << 16


@dataclass
class _Distance:
    squared_error: float = 0.0
    squared_size: float = 0.0

    def add(self, actual: Array, expected: Array) -> None:
        errors = actual - expected
        if not (usable := np.isfinite(errors)).all():
            is_matched = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            self.squared_error += 0 if (usable | is_matched).all() else math.inf
            errors, expected = errors[usable], expected[usable]
        self.squared_error += float(errors @ errors)
        self.squared_size += float(expected @ expected)

    @property
    def relative(self) -> float:
        if not self.squared_error or self.squared_error == math.inf:
            return self.squared_error
        return math.sqrt(self.squared_error / self.squared_size) if self.squared_size else math.inf


@dataclass
class Tally:
    """Of all of a node's results, in every trip."""

    own: _Distance = field(default_factory=_Distance)
    total: _Distance = field(default_factory=_Distance)
    largest: float = 0.0
    flushed: int = 0
    count: int = 0

    def add(self, actual: Array, alone: Array, reference: Array, *, has_masks: bool) -> None:
        """`alone` is from the node's own operands. With `has_masks`, the lowest values all mean the same."""
        self.count += actual.size
        for start in range(0, actual.size, _CHUNK_ELEMENTS):
            ours, near, far = (x[start : start + _CHUNK_ELEMENTS].astype(FLOAT64) for x in (actual, alone, reference))
            self.largest = max(self.largest, float(np.abs(near).max(initial=0, where=np.isfinite(near))))
            self.flushed += int(np.count_nonzero((ours == 0) & (near != 0)))
            if has_masks and (masked := ours <= -largest(FLOAT16)).any() and actual.dtype == FLOAT16:
                ours, near, far = ours[~masked], near[~masked], far[~masked]
            self.own.add(ours, near)
            self.total.add(ours, far)

    def row(self, node: Origin) -> NodeError:
        errors = self.own.relative, self.total.relative
        return NodeError(node.name, node.type, *errors, self.largest, self.flushed / self.count)
