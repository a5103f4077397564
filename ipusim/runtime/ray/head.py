"""A script that runs a one-node Ray for as long as its parent wants it: `python -P head.py FOLDER PARENT_PID`.

It prints the address once Ray is up. On SIGTERM, on failure or when the parent is gone, it kills Ray's processes and
removes FOLDER. It imports next to nothing of ipusim, so that it starts quickly.
"""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType

import psutil

from ipusim.runtime.ray.internals import remove_semaphores, start_head

_POLL_SECONDS = 0.02
_KILL_SECONDS = 5


def _explain(error: Exception, folder: Path) -> str:
    """When one of Ray's servers dies, Ray raises only a time-out; the cause is in the server's log."""
    lines = [f"{type(error).__name__}: {error}"]
    for server in ("gcs_server", "raylet"):
        for log in folder.glob(f"ray/session_latest/logs/{server}.err"):
            lines += [line for line in log.read_text(errors="replace").splitlines() if line.strip()][:2]
    return "\n".join(lines)


def _kill_descendants() -> None:
    """Kill outright: nothing is worth saving, and Ray's own shutdown takes seconds and does not wait for workers."""
    # Stopped first, so that the raylet cannot start a worker that the list below would miss.
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            child.suspend()
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _KILL_SECONDS
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 10)
    remove_semaphores(process.pid for process in descendants)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _watch(parent_pid: int) -> None:
    # Waiting for a pipe to close would not do: the parent's forked children would hold it open.
    while os.getppid() == parent_pid:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def main(folder: Path, parent_pid: int) -> None:
    def stop(signum: int = 0, frame: FrameType | None = None) -> None:
        # Exits from inside the handler, since Ray's start-up code could swallow an exception.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            _kill_descendants()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=_watch, args=(parent_pid,), daemon=True).start()
    # Only the address may reach the parent's pipe.
    report = os.dup(1)
    os.dup2(2, 1)
    try:
        # One level down, since Ray makes its folders writable by everyone.
        head = start_head(folder / "ray")
        os.write(report, f"{head.gcs_address}\n".encode())
        while True:
            time.sleep(_POLL_SECONDS)
    except Exception as error:  # noqa: BLE001
        print(_explain(error, folder), file=sys.stderr, flush=True)
    finally:
        stop()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
