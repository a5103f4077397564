"""A cache for pure functions of tables, so that equal layouts are worked out once."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar, cast

from ipusim.support.host_memory import host_memory

P = ParamSpec("P")
R = TypeVar("R")

_YOUNG_OBJECTS = 100_003
_clears: list[Callable[[], None]] = []


def memo(function: Callable[P, R], size: int = 2048) -> Callable[P, R]:
    cached = functools.lru_cache(maxsize=size)(function)
    _clears.append(cached.cache_clear)
    return cast("Callable[P, R]", cached)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Frees every cached table when the block ends.

    Compiling makes many small objects that stay, so Python's search for cycles among them runs less often meanwhile.
    """
    thresholds = gc.get_threshold()
    try:
        if thresholds[0]:
            gc.set_threshold(max(thresholds[0], _YOUNG_OBJECTS))
        with host_memory():
            yield
    finally:
        if thresholds[0] != _YOUNG_OBJECTS:  # Or else another block, perhaps in another thread, has set it.
            gc.set_threshold(*thresholds)
        for clear in _clears:
            clear()
