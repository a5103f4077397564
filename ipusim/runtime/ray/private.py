"""Starts a private Ray on loopback.

It lives under a child process (head.py), which this process joins as it would any cluster. So Ray
gets an environment of its own, and is cleaned up however this process ends, with no signal handler here.
"""

import contextlib
import os
import secrets
import select
import shutil
import signal
import site
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ipusim.errors import RunError
from ipusim.runtime.ray import driver
from ipusim.runtime.ray.processes import WORKER_VARIABLES, python_path, script

_START_SECONDS = 120
_STOP_SECONDS = 10
# A Unix socket's path holds 103 bytes on macOS and 107 on Linux, and ours add 27 to the temporary directory's.
_LONGEST_TEMP_DIRECTORY_BYTES = 76


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    # The user's settings are meant for another Ray, and some would send this one off the machine.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with contextlib.ExitStack() as stack:
        try:
            log = stack.enter_context(tempfile.TemporaryFile())
            head = stack.enter_context(_head(environment, log))
            # Overlaps with the head's start-up.
            driver.import_ray()
            stack.enter_context(driver.attached(_await_address(head, log), loopback=True, environment=environment))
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
            "PYTHONPATH": python_path(),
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
            script("head.py", folder, os.getpid()),
            env=environment | settings | WORKER_VARIABLES,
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
