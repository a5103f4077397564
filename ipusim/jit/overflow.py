"""Tells whether the host's own arithmetic overflowed, from the flag that its processor sets."""

import contextlib
import contextvars
import ctypes
import functools
import sys
from collections.abc import Iterator

import numpy as np

# On every host, the flag of overflow is one of these.
_FLAGS = 0x1F
_SEEN: contextvars.ContextVar[list[object] | None] = contextvars.ContextVar("overflows", default=None)


@contextlib.contextmanager
def watching_for_overflow() -> Iterator[list[object]]:
    """Gives a list, which is not empty after the block if a kernel of this thread overflowed in it."""
    seen: list[object] = []
    _library()[0].feclearexcept(_FLAGS)
    token = _SEEN.set(seen)
    try:
        yield seen
        _look(seen)
    finally:
        _SEEN.reset(token)


def numpy_errors() -> contextlib.AbstractContextManager[object]:
    """Silences NumPy in a kernel. It clears the flag, and so has to report its overflows itself."""
    if (seen := _SEEN.get()) is None:
        return np.errstate(all="ignore")
    _look(seen)
    return np.errstate(all="ignore", over="call", call=lambda kind, _: seen.append(kind))


def _look(seen: list[object]) -> None:
    library, flag = _library()
    if library.fetestexcept(flag):
        seen.append("overflow")


@functools.cache
def _library() -> tuple[ctypes.CDLL, int]:
    """The C library, and its flag. That differs between processors: it is the one that rounding alone does not set."""
    library, flags = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None), []
    for factor in (0.1, 10):
        library.feclearexcept(_FLAGS)
        _ = sys.float_info.max * factor
        flags.append(library.fetestexcept(_FLAGS))
    return library, flags[1] & ~flags[0]
