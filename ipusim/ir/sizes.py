"""Values that the tiles compute and that decide shapes. Like an input that does, each is among the feeds."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array

# No name in a model starts so.
_MARK = "\0size "
#: Among the feeds, this asks for a program that only finds the sizes.
PROBE = f"{_MARK}probe"
#: Among the feeds, this has the host read where each window of a Slice starts, so that it can be cut short.
CLAMPING = f"{_MARK}clamping"


class Size(NamedTuple):
    node: str
    #: How many sizes of that name come before it, as in the trips of a loop.
    number: int
    value: Array = np.zeros(0)
    #: If the value is only a bound: an input that it follows from, and that was not given.
    missing: str | None = None

    @property
    def key(self) -> str:
        """Its name among the feeds."""
        return f"{_MARK}{self.number} {self.node}"

    def suits(self, feeds: Mapping[str, Array]) -> bool:
        """A bound is only for feeds that leave the size open. Other values are compared as deciding inputs are."""
        return not self.missing or not (self.key in feeds or self.missing in feeds)


def without_sizes(feeds: Mapping[str, Array]) -> dict[str, Array]:
    return {name: value for name, value in feeds.items() if not name.startswith(_MARK)}
