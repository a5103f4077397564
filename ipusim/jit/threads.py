"""Shares a compiled call's items among threads. No bit depends on which thread takes which.

Waking a thread through Python takes longer than many a call, so the helpers wait in compiled code for as long as a run
lasts. They watch a board, on which the calling thread posts each call.
"""

import contextlib
import contextvars
import ctypes
import functools
import sys
import threading
from collections.abc import Iterator

import numpy as np

from ipusim.dtypes import BOOL, INT64
from ipusim.errors import RunError
from ipusim.jit.code import INT32, Code, Value, compiled
from ipusim.jit.llvm import Compiled

# The board's fields. The two counts of items have lines of the cache to themselves.
_FUNCTION, _TABLE, _ARRAYS, _LAST, _IS_OVER, _UNCLAIMED, _UNFINISHED, _FIELDS = 0, 1, 2, 3, 4, 16, 32, 48
# A thread that has found nothing to do so many times in a row goes on to sleep between its looks.
_QUICK_LOOKS = 1000
# The system's functions for that. The nap is in milliseconds on Windows, and in microseconds elsewhere.
_YIELD, _SLEEP, _NAP = ("SwitchToThread", "Sleep", 1) if sys.platform == "win32" else ("sched_yield", "usleep", 100)


class Team:
    """Its helpers start when they are first needed."""

    def __init__(self, threads: int) -> None:
        self._helpers: list[threading.Thread] = []
        self._count = threads - 1
        self._board = np.zeros(_FIELDS, np.int64)
        #: It keeps the board alive, also for a helper that Ctrl-C has stranded.
        self._address = self._board.ctypes.data_as(ctypes.c_void_p)

    @functools.cached_property
    def _leading(self) -> Compiled:
        return compiled((_lead,), False)

    @functools.cached_property
    def _helping(self) -> Compiled:
        return compiled((_help,), False)

    def share(self, function: Compiled, table: int, arrays: bytes, first: int, last: int) -> None:
        while len(self._helpers) < self._count:
            helper = threading.Thread(None, self._helping.function, "ipusim", (self._address, None, 0, 0), daemon=True)
            try:
                helper.start()
            except RuntimeError as error:
                raise RunError(
                    f"this machine cannot start another thread ({error}); ask for fewer with --threads"
                ) from error
            self._helpers.append(helper)
        self._board[_FUNCTION], self._board[_TABLE] = function.address, table
        self._leading.function(self._address, arrays, first, last)

    def close(self) -> None:
        self._board[_IS_OVER] = 1
        for helper in self._helpers:
            helper.join()


TEAM: contextvars.ContextVar[Team | None] = contextvars.ContextVar("team", default=None)


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Inside the block, large calls use so many threads."""
    with contextlib.closing(Team(count)) as team:
        token = TEAM.set(team if count > 1 else None)
        try:
            yield
        finally:
            TEAM.reset(token)


def _read(code: Code, field: int) -> Value:
    return code.value(f"load atomic i64, {code.table + field} seq_cst, align 8", INT64)


def _take_an_item(code: Code) -> Value:
    """Gives whether there was one. The board is read after the claim, since the call cannot end from then on."""
    board, left = code.table, _read(code, _UNCLAIMED)

    def work() -> None:
        function, table, arrays = (code.pointer(board[field], INT64) for field in (_FUNCTION, _TABLE, _ARRAYS))
        item = board[_LAST] - left
        code.write(f"call void {function.name}({table}, {arrays}, {item}, {item + 1})")
        code.named(f"atomicrmw sub {board + _UNFINISHED}, i64 1 seq_cst")

    def claim() -> None:
        exchange = code.named(f"cmpxchg {board + _UNCLAIMED}, {left}, {left - 1} seq_cst seq_cst")
        code.branch(code.value(f"extractvalue {{i64, i1}} {exchange}, 1", BOOL), work, lambda: None)

    return code.branch(left > 0, claim, lambda: None)


def _serve(code: Code, field: int, while_zero: bool) -> None:
    def rest(looks: Value) -> Value:
        sleep = functools.partial(code.call, _SLEEP, INT32, 1, code.constant(_NAP, INT32))
        code.branch(looks < _QUICK_LOOKS, lambda: code.call(_YIELD, INT32, 1), sleep)
        return looks + 1

    zero = code.index(0)
    with code.repeat(lambda _: _read(code, field).differs(0) ^ while_zero, zero, 0, zero) as trip:
        trip.carried = [code.branch(_take_an_item(code), lambda: zero, lambda: rest(trip.carried[0]))]


def _help(code: Code) -> None:
    _serve(code, _IS_OVER, while_zero=True)


def _lead(code: Code) -> None:
    board, items = code.table, code.last - code.first
    (board + _ARRAYS).store(code.value(f"ptrtoint {code.arrays} to i64", INT64))
    (board + _LAST).store(code.last)
    for field in (_UNFINISHED, _UNCLAIMED):
        code.write(f"store atomic {items}, {board + field} seq_cst, align 8")
    _serve(code, _UNFINISHED, while_zero=False)
