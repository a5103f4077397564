"""Holds BLAS to one thread, since it rounds differently with more. Determinants and users' own vertices may call it."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import OpenBLASController, ThreadpoolController

_lock = threading.Lock()
#: A token for each open block, in any thread.
_blocks: set[object] = set()
#: Undoes the limit that the first of those blocks set.
_undo = contextlib.ExitStack()


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """NumPy's BLAS has one limit for the whole process, so only the last of overlapping blocks lifts it."""
    block = object()
    try:
        with _lock, _in_control():
            limit = _thread_pools().limit(limits=1, user_api="blas")
            if not _blocks:
                _undo.callback(limit.restore_original_limits)
            _blocks.add(block)
        yield
    finally:
        with _lock, _in_control():
            _blocks.discard(block)
            if not _blocks:
                _undo.close()


@contextlib.contextmanager
def _in_control() -> Iterator[None]:
    """threadpoolctl silently ignores all threads but the one that first set OpenBLAS's limit."""
    OpenBLASController.clear_controlling_thread(force=True)
    try:
        yield
    finally:
        OpenBLASController.clear_controlling_thread(force=True)
