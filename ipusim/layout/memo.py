"""A cache for pure functions of tables, so that equal layouts are worked out once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar, cast

from ipusim.support.garbage import seldom_collecting
from ipusim.support.host_memory import host_memory

P = ParamSpec("P")
R = TypeVar("R")

_clears: list[Callable[[], None]] = []
# An item for each block that is open, in any thread. Lists change atomically.
_open: list[None] = []


def memo(function: Callable[P, R], size: int = 2048) -> Callable[P, R]:
    cached = functools.lru_cache(maxsize=size)(function)
    _clears.append(cached.cache_clear)
    return cast("Callable[P, R]", cached)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Frees every cached table when the outermost such block ends. So the estimates of a search share their plans."""
    _open.append(None)
    try:
        with seldom_collecting(), host_memory():
            yield
    finally:
        _open.pop()
        for clear in () if _open else _clears:
            clear()
