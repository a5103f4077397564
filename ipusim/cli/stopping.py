"""Holds back Ctrl-C and SIGTERM until training can stop with its state and its count of steps in agreement."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import typer

# A shell reports a process that a signal ended with this plus the signal's number.
_SIGNAL_STATUS = 128


class Stop:
    """A request to stop. It takes effect at the next `check`, unless a second Ctrl-C forces it."""

    def __init__(self) -> None:
        #: The work was broken off at no known point.
        self.is_forced = False
        #: Only saving is left, which `check` lets finish.
        self.has_stopped = False
        self._received: list[int] = []

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """A signal in the block ends the command with its usual status, at the latest when the block ends."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        stack.callback(signal.signal, number, signal.signal(number, self._receive))
            try:
                yield
            except KeyboardInterrupt:
                if not self._received:
                    raise
        if self._received:
            raise typer.Exit(_SIGNAL_STATUS + self._received[0])

    def check(self) -> None:
        if self._received and not self.has_stopped:
            raise KeyboardInterrupt

    def _receive(self, number: int, _frame: object) -> None:
        # SIGTERM never forces: it often comes twice, from a scheduler and from a wrapper that passes it on.
        is_forcing = number == signal.SIGINT and bool(self._received)
        self._received.append(number)
        if is_forcing:
            self.is_forced = True
            raise KeyboardInterrupt
