"""Get a Ray to run on: the calling program's own, a cluster that the user names, or a private one on loopback.

The private Ray lives under a child process (ray_head.py), which this process joins as it would any cluster. So Ray
gets an environment of its own, and is cleaned up however this process ends, with no signal handler here.
"""

import atexit
import contextlib
import ipaddress
import os
import re
import secrets
import select
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ipusim.errors import Error, RunError
from ipusim.runtime import ray_driver

__all__ = ["connect"]

_ANSWER_SECONDS = 5
_START_SECONDS = 120
_STOP_SECONDS = 10
# A Unix socket's path holds 103 bytes on macOS and 107 on Linux, and ours add 27 to the temporary directory's.
_LONGEST_TEMP_DIRECTORY_BYTES = 76
_BLAS_THREADS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_WORKER_VARIABLES = {
    **dict.fromkeys(_BLAS_THREADS, "1"),
    # A message of up to so many bytes travels inside its call. The way through the object store takes several more.
    "RAY_max_direct_call_object_size": str(4 << 20),
}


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
            _split(str(address))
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
                _check_is_current(address)
            return
        # Something is left to close only if the program called ray.shutdown() inside a block.
        self._close()
        self._owner_pid = os.getpid()
        self._cleanup.enter_context(_private() if address is None else _joined(address))
        # Registered after Ray's own exit hook, so that it runs before it.
        atexit.register(self._close)

    def _close(self) -> None:
        # A forked child must leave its parent's Ray alone.
        if os.getpid() == self._owner_pid:
            atexit.unregister(self._close)
            self._cleanup.close()


_connection = _Connection()


@contextlib.contextmanager
def _private() -> Iterator[None]:
    # The user's settings are meant for another Ray, and some would send this one off the machine.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with contextlib.ExitStack() as stack:
        try:
            log = stack.enter_context(tempfile.TemporaryFile())
            head = stack.enter_context(_head(environment, log))
            # Overlaps with the head's start-up.
            ray_driver.import_ray()
            stack.enter_context(ray_driver.attached(_await_address(head, log), loopback=True, environment=environment))
        except Exception as error:
            raise RunError(f"Ray failed to start: {error}") from error
        yield


@contextlib.contextmanager
def _head(environment: dict[str, str], log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_DIRECTORY_BYTES
    # Not a TemporaryDirectory, whose finalizer would remove the folder at exit while Ray still runs.
    folder = tempfile.mkdtemp(prefix="ipusim-", dir=None if fits else "/tmp")
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # With this file in its home, Ray does not ask metadata addresses which cloud it is in.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
        settings = {
            "HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": _python_path(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            # Otherwise Ray starts a worker for each core, however few actors are wanted.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
            # Ray lowers its workers' priority, so that beside any other busy program they would all but stop.
            "RAY_worker_niceness": "0",
            # Otherwise weights that have been delivered stay in shared memory for a second, and more is taken.
            "RAY_free_objects_period_milliseconds": "0",
        }
        head = subprocess.Popen(
            _script("ray_head.py", folder, os.getpid()),
            env=environment | settings | _WORKER_VARIABLES,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            # Out of reach of signals sent to our process group, which it has to survive to clean up.
            start_new_session=True,
        )
        stack.callback(_stop, head)
        yield head


def _await_address(head: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    assert head.stdout is not None
    poll = select.poll()
    poll.register(head.stdout, select.POLLIN)
    if not poll.poll(_START_SECONDS * 1000):
        raise TimeoutError(f"it was not ready after {_START_SECONDS} seconds")
    if address := head.stdout.readline().decode().strip():
        return address
    status = head.wait()
    log.seek(0)
    last_lines = log.read().decode(errors="replace").strip().splitlines()[-8:]
    raise RuntimeError("\n".join(last_lines) or f"its process ended with status {status}")


def _stop(head: subprocess.Popen[bytes]) -> None:
    with head:
        head.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            head.wait(_STOP_SECONDS)
        if head.returncode != 0:
            # It is stuck or was killed, so it has not cleaned up.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(head.pid, signal.SIGKILL)


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            found = _probe(address)
            ray_driver.import_ray()
            stack.enter_context(
                ray_driver.attached(
                    found,
                    loopback=_is_loopback(_split(found)[0]),
                    # The token may have been set, or changed, since Ray last read it.
                    environment=dict(os.environ),
                    # Serves nodes that share our files; the others need ipusim installed.
                    worker_path=[str(Path(__file__).parents[2])],
                    worker_variables=_WORKER_VARIABLES,
                )
            )
        except Exception as error:
            raise Error(f"cannot join the Ray cluster at {address}: {error}") from error
        yield


def _probe(address: str) -> str:
    """Return the HOST:PORT of the cluster at `address`, once it has answered."""
    probe = subprocess.run(
        _script("ray_probe.py", address, _ANSWER_SECONDS),
        env={**os.environ, "PYTHONPATH": _python_path()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if probe.returncode == -signal.SIGALRM:
        raise TimeoutError(f"no answer from Ray in {_ANSWER_SECONDS} seconds")
    last_line = (probe.stdout or probe.stderr).strip().rpartition("\n")[2]
    if probe.returncode:
        raise ConnectionError(last_line)
    return last_line


def _check_is_current(address: str) -> None:
    import ray

    if address == "auto":
        return
    current = ray.get_runtime_context().gcs_address
    (host, port), (current_host, current_port) = _split(address), _split(current)
    # To Ray, a loopback address also means this node's network address.
    hosts = _resolve(host)
    if _is_loopback(host):
        hosts.add(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
    if port != current_port or not hosts & _resolve(current_host):
        raise Error(f"cannot join the Ray cluster at {address}: this process already uses the one at {current}")


def _split(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 2**16:
        raise Error(f"bad Ray address {address!r}: expected HOST:PORT of the head node, as in 10.0.0.1:6379, or auto")
    return match[1].strip("[]"), int(match[2])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _resolve(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return {host}


def _script(name: str, *arguments: object) -> list[str]:
    # -P keeps this folder's modules from hiding others of the same name.
    return [sys.executable, "-P", str(Path(__file__).with_name(name)), *map(str, arguments)]


def _python_path() -> str:
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
