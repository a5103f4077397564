"""A cache for pure functions of tables, so that equal layouts are worked out once."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")

_clears: list[Callable[[], None]] = []


def memo(function: Callable[P, R]) -> Callable[P, R]:
    cached = functools.lru_cache(maxsize=2048)(function)
    _clears.append(cached.cache_clear)
    return cast("Callable[P, R]", cached)


def forget() -> None:
    """Frees every cached table. Called when a compilation ends."""
    for clear in _clears:
        clear()
