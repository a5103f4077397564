"""Lets threads share a session."""

import functools
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast

from ipusim.profiling.profile import Profile


class _Own(threading.local):
    #: That of this thread's last run, unless it has compiled another program since.
    profile: Profile | None = None


class Turns:
    """A session's lock, and what each thread keeps of its turn."""

    def __init__(self) -> None:
        # Re-entrant, since a progress function may call the session.
        self.lock = threading.RLock()
        self.own = _Own()

    def __reduce__(self) -> tuple[type["Turns"], tuple[()]]:
        """A copy of a session has a lock of its own."""
        return Turns, ()


class _Shared(Protocol):
    _turns: Turns


S = TypeVar("S", bound=_Shared)
P = ParamSpec("P")
R = TypeVar("R")


def in_turn(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """For each method that compiles or touches the tiles: it waits until no other thread is in such a method."""

    @functools.wraps(method)
    def locked(session: S, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        with session._turns.lock:
            return method(session, *arguments, **keywords)

    return cast("Callable[Concatenate[S, P], R]", locked)
