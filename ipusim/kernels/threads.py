"""Cuts a kernel's work into chunks that fit the host's cache, and shares them among threads.

The chunks do not depend on the number of threads, so no bit does.
"""

import collections
import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from ipusim.dtypes import Shape
from ipusim.errors import RunError

T = TypeVar("T")
Chunk = tuple[slice, ...]

# A formula's temporaries for this many elements stay in the host's caches, and outweigh the cost of NumPy's calls.
CHUNK_ELEMENTS = 1 << 17

#: The threads that may help this one, and their number.
_HELPERS: contextvars.ContextVar[tuple[ThreadPoolExecutor, int] | None] = contextvars.ContextVar("", default=None)


def chunks(shape: Shape, limit: int = CHUNK_ELEMENTS) -> Iterator[Chunk]:
    """Indices that cut an array into even runs of at most `limit` elements, or of one, keeping its rank."""
    axis = next((axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit), len(shape) - 1)
    count = -(-shape[axis] // max(1, limit // math.prod(shape[axis + 1 :])))
    edges = (shape[axis] * number // count for number in range(count + 1))
    outer = [[slice(i, i + 1) for i in range(size)] for size in shape[:axis]]
    return itertools.product(*outer, itertools.starmap(slice, itertools.pairwise(edges)))


@contextlib.contextmanager
def using_threads(count: int, prepare: Callable[[], object]) -> Iterator[None]:
    """Inside the block, `share` uses so many threads. Each starts when it is first needed, by calling `prepare`."""
    with ThreadPoolExecutor(max(count - 1, 1), "ipusim", prepare) as pool:
        token = _HELPERS.set((pool, count - 1) if count > 1 else None)
        try:
            yield
        finally:
            _HELPERS.reset(token)


def share(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Calls `work` on each item, in any order. No call is still going when this ends, in whatever way."""
    helpers, pending = _HELPERS.get(), collections.deque(items)
    if not helpers or len(pending) < 2:
        for item in pending:
            work(item)
        return

    def serve() -> None:
        _HELPERS.set(None)
        try:
            while True:
                try:
                    item = pending.popleft()
                except IndexError:
                    return
                work(item)
        finally:
            pending.clear()

    pool, count = helpers
    # Each thread gets the caller's context, in which NumPy keeps its handling of floating-point errors.
    try:
        futures = [pool.submit(contextvars.copy_context().run, serve) for _ in range(min(count, len(pending) - 1))]
    except RuntimeError as error:
        pending.clear()
        raise RunError(f"this machine cannot start another thread ({error}); ask for fewer with --threads") from error
    try:
        contextvars.copy_context().run(serve)
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
