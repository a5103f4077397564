"""How a tensor of the whole batch is cut into the parts that micro-batches and replicas take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Shape
from ipusim.layout.views import View, concatenate


class Cut(NamedTuple):
    """The tensor's elements, in order, go to the parts in turn, in equal runs. That happens `rounds` times."""

    shape: Shape
    #: 1 if the batch is the first axis. For [time, batch, ...], or that flattened, it is the number of time steps.
    rounds: int = 1

    def split(self, whole: Array, parts: int) -> list[Array]:
        """Each part's elements, in one row."""
        runs = whole.reshape(self.rounds, parts, whole.size // (self.rounds * parts))
        return [runs[:, part].reshape(-1) for part in range(parts)]

    def join(self, parts: Sequence[View]) -> View:
        runs = [part.reshape((self.rounds, part.size // self.rounds)) for part in parts]
        return concatenate(runs, 1).reshape(self.shape)

    def join_arrays(self, parts: Sequence[Array]) -> Array:
        runs = [part.reshape(self.rounds, part.size // self.rounds) for part in parts]
        return np.concatenate(runs, 1).reshape(self.shape)
