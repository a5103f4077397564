"""Gets a Ray to run on: the calling program's own, a cluster that the user names, or a private one on loopback."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from ipusim.errors import Error
from ipusim.runtime.ray.cluster import check_is_current, joined, split_address
from ipusim.runtime.ray.private import private_ray


@contextlib.contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Have Ray connected inside the block.

    A Ray that this process is already connected to is used as it is. Otherwise `address` ("HOST:PORT" or "auto") names
    a cluster to join, and without one a private Ray is started. Blocks may nest and overlap: the last to end
    disconnects, and stops Ray only if it is the private one.

    Raises Error if `address` is malformed, gives no answer in 5 seconds or is not the Ray in use, and RunError if the
    private Ray fails to start.
    """
    _connection.acquire(address)
    try:
        yield
    finally:
        _connection.release()


class _Connection:
    """A process can be connected to only one Ray, so all open blocks share it."""

    def __init__(self) -> None:
        # Re-entrant, because garbage collection can end a forgotten block at any point.
        self._lock = threading.RLock()
        self._blocks = 0
        self._cleanup = contextlib.ExitStack()
        self._owner_pid = os.getpid()

    def acquire(self, address: str | None) -> None:
        if address not in (None, "auto"):
            split_address(str(address))
        with self._lock:
            self._blocks += 1
            try:
                self._open(address)
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._close()

    def _open(self, address: str | None) -> None:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            if address is not None:
                check_is_current(address)
            return
        if sys.platform == "win32":
            raise Error("ipusim cannot start or join a Ray on Windows; use the local backend, or run it under WSL")
        # Something is left to close only if the program called ray.shutdown() inside a block.
        self._close()
        self._owner_pid = os.getpid()
        self._cleanup.enter_context(private_ray() if address is None else joined(address))
        # Registered after Ray's own exit hook, so that it runs before it.
        atexit.register(self._close)

    def _close(self) -> None:
        # A forked child must leave its parent's Ray alone.
        if os.getpid() == self._owner_pid:
            atexit.unregister(self._close)
            self._cleanup.close()


_connection = _Connection()
