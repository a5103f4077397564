"""Guards for work that takes much of the host's memory."""

import contextlib
from collections.abc import Iterator

from ipusim.errors import RunError
from ipusim.layout.memo import forget


@contextlib.contextmanager
def host_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise RunError(f"this machine ran out of memory: {error}") from error


@contextlib.contextmanager
def planning() -> Iterator[None]:
    try:
        with host_memory():
            yield
    finally:
        forget()
