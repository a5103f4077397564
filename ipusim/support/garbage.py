"""Importing and compiling make many small objects that stay, so that Python's search for cycles is mostly in vain."""

import contextlib
import gc
from collections.abc import Iterator

_YOUNG_OBJECTS = 100_003


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    thresholds = gc.get_threshold()
    try:
        if thresholds[0]:
            gc.set_threshold(max(thresholds[0], _YOUNG_OBJECTS))
        yield
    finally:
        if thresholds[0] != _YOUNG_OBJECTS:  # Or else another block, perhaps in another thread, has set it.
            gc.set_threshold(*thresholds)
