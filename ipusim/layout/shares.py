"""Weights and state that several chips hold a part of each. The host cuts them when it loads, and joins them again."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ipusim.dtypes import Array, Shape

#: The groups of chips that run one program on different data. Each is named as the option that gives its size.
Group = Literal["replicas", "tensor_parallel"]


class Share(NamedTuple):
    """A tensor of the shape `whole` is seen as three axes. This part has `length` positions of the middle one.

    They begin at `start`, `step` apart. Those past the end are zeros.
    """

    whole: Shape
    seen: tuple[int, int, int]
    length: int
    start: int = 0
    step: int = 1
    #: The group whose first chip has this part. The next chip's starts one position later.
    group: Group | None = None

    @property
    def positions(self) -> slice:
        return slice(self.start, self.start + self.length * self.step, self.step)


def cut(whole: Array, shares: Sequence[Share]) -> Array:
    """The elements of a part of a part, and so on."""
    for share in shares:
        whole = whole.reshape(share.seen)[:, share.positions]
        if missing := share.length - whole.shape[1]:
            whole = np.pad(whole, [(0, 0), (0, missing), (0, 0)])
    return whole


def joined(parts: Sequence[tuple[Sequence[Share], Array]]) -> Array:
    """The inverse of `cut`, given all the parts."""
    shares, first = parts[0]
    if not shares:
        return first
    by_share = defaultdict(list)
    for (share, *others), values in parts:
        by_share[share].append((others, values))
    whole = np.empty(shares[0].seen, first.dtype)
    for share, own in by_share.items():
        place = whole[:, share.positions]
        place[...] = joined(own).reshape(len(whole), share.length, -1)[:, : place.shape[1]]
    return whole.reshape(shares[0].whole)
