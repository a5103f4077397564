"""What a mesh can be expected to carry for a plan that has no tables yet. Planners shortlist by it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Ints


class Flow(NamedTuple):
    """Each of `span` consecutive tiles receives a block of `size_bytes`. The arrays have a figure for each plan."""

    size_bytes: Array
    span: Ints
    #: So many tiles receive the same block, and their numbers are `stride` apart.
    sharers: Ints | int = 1
    stride: Ints | int = 1
    #: The blocks lie evenly on so many tiles, from the span's first on. By default those are the span's own.
    owners: Ints | int | None = None


def expected_traffic(flows: Iterable[Flow], width: int) -> tuple[Array, Array]:
    """The bytes on the busiest wire, and the longest route."""
    row_bytes, column_bytes, hops = np.zeros((3, 1))
    for size_bytes, span, sharers, stride, owners in flows:
        sending = span if owners is None else np.maximum(owners, 1)
        extent = np.maximum(span, sending)
        rows, columns = np.ceil(extent / width), np.minimum(sharers, width // np.gcd(stride, width))
        distinct_bytes = size_bytes * span / sharers
        # A row spreads its own blocks to their columns, and a column then carries each of its blocks once.
        row_bytes = row_bytes + distinct_bytes / np.ceil(sending / width) * _crossing(columns)
        in_column_bytes = distinct_bytes * columns / np.minimum(span, width)
        column_bytes = column_bytes + (rows > 1) * in_column_bytes * _crossing(sharers / columns)
        hops = np.maximum(hops, (size_bytes > 0) * (np.minimum(extent, width) + rows - 2))
    return np.maximum(row_bytes, column_bytes), hops


def _crossing(receivers: Array) -> Array:
    """The share of a line's blocks on its busiest wire, if each goes from a random place to so many others.

    At x along the line, that is x (1 - x ** receivers), and this is its maximum.
    """
    share: Array = receivers / (receivers + 1) ** (1 + 1 / receivers)
    return share
