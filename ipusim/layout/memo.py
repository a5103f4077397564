"""A cache for pure functions of tables, so that equal layouts are worked out once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar, cast

from ipusim.support.garbage import seldom_collecting
from ipusim.support.host_memory import host_memory

P = ParamSpec("P")
R = TypeVar("R")

# On a million tiles one result takes tens of megabytes, so the caches start afresh once they have been given this much.
_MAX_BYTES = 1 << 29
_given_bytes = [0]
_clears: list[Callable[[], None]] = []
# An item for each block that is open, in any thread. Lists change atomically.
_open: list[None] = []


def memo(function: Callable[P, R], size: int | None = None) -> Callable[P, R]:
    """With a `size` it keeps so many results, however large. The others share a budget of bytes."""

    @functools.wraps(function)
    def counted(*arguments: P.args, **keywords: P.kwargs) -> R:
        result = function(*arguments, **keywords)
        _given_bytes[0] += _size_bytes(result)
        if _given_bytes[0] > _MAX_BYTES:
            _clear()
        return result

    cached = functools.lru_cache(maxsize=size or 2048)(function if size else counted)
    _clears.append(cached.cache_clear)
    return cast("Callable[P, R]", cached)


def _size_bytes(result: object) -> int:
    return sum(map(_size_bytes, result)) if isinstance(result, tuple) else getattr(result, "nbytes", 0)


def _clear() -> None:
    _given_bytes[0] = 0
    for clear in _clears:
        clear()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Frees every cached table when the outermost such block ends. So the estimates of a search share their plans."""
    _open.append(None)
    try:
        with seldom_collecting(), host_memory():
            yield
    finally:
        _open.pop()
        if not _open:
            _clear()
