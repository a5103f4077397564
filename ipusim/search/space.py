"""The configurations that a search chooses from, as columns."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ipusim.dtypes import Array
from ipusim.options import MAX_CHIPS

#: Options by their names, the batch, and whatever else the caller varies.
Point = Mapping[str, Any]
#: A point gives its samples in one of two ways: those of a run, or those of one micro-batch of one replica.
BATCH, PART_BATCH = "(batch)", "(part's batch)"
#: What says how much work there is, and over how many chips it is spread.
SCALING = frozenset((BATCH, PART_BATCH, "micro_batches", "replicas", "ipus", "tensor_parallel"))


def batch_of(point: Point) -> int:
    return int(point[PART_BATCH] * parts_of(point) if PART_BATCH in point else point[BATCH])


def parts_of(point: Point) -> int:
    return int(point["micro_batches"] * point["replicas"])


def axis(name: str, values: Sequence[Any]) -> list[Point]:
    return [{name: value} for value in values]


class Space:
    """`base` with one change from each axis, wherever the parts divide the batch and there are chips enough."""

    def __init__(self, base: Point, *axes: Sequence[Point], most_chips: int = MAX_CHIPS) -> None:
        self.base, self._axes = base, axes
        self._positions = np.indices([1, *map(len, axes)], np.int32).reshape(1 + len(axes), -1)[1:]
        #: What varies, with the number of its axis.
        self.varied = {name: number for number, each in enumerate(axes) for change in each for name in change}
        self.other_keys = sorted({*base, *self.varied} - SCALING)
        parts = self.column("micro_batches") * self.column("replicas")
        is_valid = self.column("ipus") * self.column("tensor_parallel") * self.column("replicas") <= most_chips
        if PART_BATCH not in {**base, **self.varied}:
            is_valid &= self.column(BATCH) % parts == 0
        self._positions = self._positions[:, is_valid]
        self.ipus, self.ranks, self.micro_batches, self.replicas = map(
            self.column, ("ipus", "tensor_parallel", "micro_batches", "replicas")
        )

    def __len__(self) -> int:
        return int(self._positions.shape[1])

    def column(self, name: str, convert: Callable[[Any], float | bool] = float) -> Array:
        """A figure for each configuration, from its value of one key."""
        if name not in self.varied:
            return np.full(len(self), convert(self.base.get(name)))
        number = self.varied[name]
        table = np.array([convert(change.get(name, self.base.get(name))) for change in self._axes[number]])
        found: Array = table[self._positions[number]]
        return found

    def holds(self, name: str, test: Callable[[Any], bool]) -> Array | bool:
        return self.column(name, test) if name in self.varied else test(self.base.get(name))

    @cached_property
    def part_batch(self) -> Array:
        if PART_BATCH in {**self.base, **self.varied}:
            return self.column(PART_BATCH)
        found: Array = self.column(BATCH) / (self.micro_batches * self.replicas)
        return found

    @cached_property
    def batch(self) -> Array:
        found: Array = self.part_batch * self.micro_batches * self.replicas
        return found

    @cached_property
    def chips(self) -> Array:
        found: Array = self.ipus * self.ranks * self.replicas
        return found

    @cached_property
    def remoteness(self) -> Array:
        """How far along their axes its changes are."""
        found: Array = self._positions.sum(axis=0)
        return found

    @cached_property
    def preference(self) -> Array:
        """Ranks configurations that are as good: the smaller batch, then fewer chips, then earlier values."""
        return np.argsort(np.lexsort((self.remoteness, self.chips, self.batch)))

    def numbers_of(self, point: Point) -> list[int]:
        return list(map(int, np.flatnonzero(self.is_like(point) & (self.batch == point[BATCH]))))

    def is_like(self, point: Point) -> Array:
        """Which configurations are this one, at any batch."""
        is_same = np.ones(len(self), bool)
        for key in {*self.base, *self.varied} - {BATCH, PART_BATCH}:
            is_same &= self.holds(key, partial(operator.eq, point.get(key)))
        return is_same

    def point(self, number: int) -> dict[str, Any]:
        changes = (each[position] for each, position in zip(self._axes, self._positions[:, number], strict=True))
        point = {**self.base, **{name: value for change in changes for name, value in change.items()}}
        return {name: value for name, value in point.items() if name != PART_BATCH} | {BATCH: batch_of(point)}
