"""Cuts a data set into batches."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.frontend.inputs import Input
from ipusim.layout.mappings import ceil_div, round_up

_DEFAULT_SIZE = 32


@dataclass(frozen=True)
class Batches:
    arrays: Mapping[str, Array]
    samples: int
    size: int
    #: The samples of an epoch. The last in its order are left out if they would make a batch that cannot run.
    used: int

    @staticmethod
    def of(
        arrays: Mapping[str, Array], inputs: Mapping[str, Input], dims: Mapping[str, int], size: int | None, parts: int
    ) -> "Batches":
        """A model with a fixed batch size sets `size`, and gets no short last batch. Each batch is cut into `parts`."""
        lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items()) or "there are none"
            raise Error(f"the data set's arrays must have the same number of samples along their first axis: {shapes}")
        samples = max(lengths.values())
        firsts = (spec.shape[0] for name, spec in inputs.items() if name in arrays and spec.shape)
        fixed = next(filter(None, (dims.get(first) if isinstance(first, str) else first for first in firsts)), None)
        if fixed is None:
            if (size or 0) % parts or samples < parts:
                what = f"--batch-size {size}" if samples >= parts else f"a data set of {samples} sample(s)"
                raise Error(f"{what} cannot be shared evenly among {parts} micro-batches of all replicas together")
            used = samples - samples % parts
            size = min(size or round_up(_DEFAULT_SIZE, parts), used)
            has_state = any(spec.is_state for spec in inputs.values())  # which keeps the shape of a whole batch
            return Batches(arrays, samples, size, used - used % size if has_state else used)
        if size not in (None, fixed):
            raise Error(f"--batch-size is {size}, but the model's batch size is fixed at {fixed}")
        if samples < fixed:
            raise Error(f"the model takes batches of {fixed}, but the data set has only {samples} sample(s)")
        return Batches(arrays, samples, fixed, samples - samples % fixed)

    @property
    def per_epoch(self) -> int:
        return ceil_div(self.used, self.size)

    def endless(self, seed: int | None, start: int = 0) -> Iterator[dict[str, Array]]:
        """Epoch after epoch, each in a new order unless the seed is None. An order depends on no earlier one.

        The first `start` batches are left out.
        """
        for epoch in itertools.count(start // self.per_epoch):
            order = np.arange(self.samples)
            if seed is not None:
                np.random.default_rng([seed, epoch]).shuffle(order)
            for batch in range(max(0, start - epoch * self.per_epoch), self.per_epoch):
                chosen = order[: self.used][batch * self.size : (batch + 1) * self.size]
                yield {name: array[chosen] for name, array in self.arrays.items()}
