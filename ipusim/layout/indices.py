"""Arrays of whole numbers that are part of a program, such as the indices of a view."""

import hashlib
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Ints


class Runs(NamedTuple):
    """Stretches of consecutive numbers: from position `start` up to `stop`, each is its position plus `shift`."""

    start: Ints
    stop: Ints
    shift: Ints


class Indices:
    """A flat copy that never changes, and that is compared and hashed by its contents."""

    def __init__(self, values: Array) -> None:
        self.array: Ints = np.array(values, np.int64, order="C").reshape(-1)
        self.array.flags.writeable = False
        self.digest = hashlib.sha1(self.array.data, usedforsecurity=False).digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indices) and self.digest == other.digest

    def __len__(self) -> int:
        return len(self.array)

    def __repr__(self) -> str:
        return f"<{len(self):,} indices {self.digest.hex()}>"

    @cached_property
    def runs(self) -> Runs:
        edges = np.concatenate([[0], np.flatnonzero(np.diff(self.array) != 1) + 1, [len(self)]])
        return Runs(edges[:-1], edges[1:], self.array[edges[:-1]] - edges[:-1])

    @cached_property
    def are_distinct(self) -> bool:
        return bool(np.diff(np.sort(self.array)).all())
