"""Values that the tiles compute and that decide shapes. Like an input that does, each is among the feeds."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from ipusim.dtypes import Array

# No name in a model starts so.
_MARK = "\0size "
#: With this among the feeds, a graph ends at the sizes that are not. Otherwise it takes their bounds.
PROBING: Mapping[str, Array] = {_MARK: np.array(True)}


class Size(NamedTuple):
    node: str
    #: How many sizes of that name come before it, as in the trips of a loop.
    number: int
    #: A size is "given" in the feeds, taken from a "bound", "assumed" to be as in the last trip, or still "open".
    source: Literal["given", "bound", "assumed", "open"] = "open"
    value: Array | None = None

    @property
    def key(self) -> str:
        """Its name among the feeds."""
        return f"{_MARK}{self.number} {self.node}"

    def suits(self, feeds: Mapping[str, Array]) -> bool:
        """Whether a graph for these feeds would get it in the same way. A given one's value is checked elsewhere."""
        return self.source == "given" or (self.key not in feeds and (_MARK in feeds) != (self.source == "bound"))


def is_probing(feeds: Mapping[str, Array]) -> bool:
    return _MARK in feeds


def without_sizes(feeds: Mapping[str, Array]) -> dict[str, Array]:
    return {name: value for name, value in feeds.items() if not name.startswith(_MARK)}
