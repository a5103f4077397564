"""For kernels that go by position, when a chip of tensor parallelism has only its share of the positions."""

from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array


class Dealing(NamedTuple):
    """The positions are dealt out to `ranks` chips, `run` at a time. This chip is the one with `rank`."""

    ranks: int = 1
    run: int = 1
    rank: int = 0

    def in_whole(self, own: Array) -> Array:
        return own if self.ranks == 1 else own + (own // self.run * (self.ranks - 1) + self.rank) * self.run

    def in_share(self, whole: Array) -> Array:
        """The inverse. It is -1 for the positions of other chips."""
        if self.ranks == 1:
            return whole
        turn = whole // self.run
        return np.where(turn % self.ranks == self.rank, turn // self.ranks * self.run + whole % self.run, -1)


#: For a chip that has all the positions.
UNDEALT = Dealing()
