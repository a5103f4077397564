"""Makes the steps' per-tile arrays small enough for a page."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints

# Figures that follow no pattern compress to about 3 bytes each, so this bounds them to about 4 MB of the page.
_MAX_FIGURES = 1_000_000


class Pool(NamedTuple):
    """`arrays` are distinct, and `positions` says which stands for each that was given."""

    arrays: list[list[int]]
    positions: list[int]
    tiles_per_bin: int


def pool_arrays(given: Sequence[Ints], tiles: int) -> Pool:
    """Keeps equal arrays once. If they are still too much, neighbouring tiles of a chip share their largest figure."""
    found: dict[bytes, int] = {}
    positions = [found.setdefault(np.asarray(array, np.int64).tobytes(), len(found)) for array in given]
    distinct = [np.frombuffer(data, np.int64).reshape(-1, tiles) for data in found]
    bins = max(1, _MAX_FIGURES // max(1, sum(map(len, distinct))))
    tiles_per_bin = -(-tiles // bins)
    starts = np.arange(0, tiles, tiles_per_bin)
    arrays = [np.maximum.reduceat(array, starts, axis=1).ravel().tolist() for array in distinct]
    return Pool(arrays, positions, tiles_per_bin)
