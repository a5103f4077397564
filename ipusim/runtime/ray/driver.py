"""Attach this process to a running Ray, and undo what Ray does to the process that hosts it.

Ray changes the environment, signal handlers, the exception hook and logging, prints on stdout, and has no public
switches for most of it.
"""

import contextlib
import faulthandler
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping

from ipusim.runtime.ray import internals

_log = logging.getLogger("ipusim.ray")


def import_ray() -> None:
    with _interrupt_deferred(), _process_preserved():
        internals.import_all()


@contextlib.contextmanager
def attached(
    address: str, *, loopback: bool, environment: Mapping[str, str], worker_path: list[str] | None = None
) -> Iterator[None]:
    """Be a driver of the Ray at `address`. Ray reads its settings and token from `environment`."""
    import ray

    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.messages_sent_to(_log_message))
        stack.callback(internals.reload_settings)
        stack.callback(_detach)
        with (
            _interrupt_deferred(),
            _process_preserved(),
            internals.constants_for_joining(loopback=loopback),
            warnings.catch_warnings(action="ignore", category=FutureWarning),  # A tip on GPUs, in older releases.
        ):
            _set_environment(environment)
            internals.reload_settings()
            job = internals.job_config(worker_path)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, job_config=job)
        yield


def _log_message(text: str) -> None:
    """Only a death concerns the user. The rest is advice, such as that many workers have been started."""
    _log.log(logging.WARNING if re.search(r"\b(died|dead|killed)\b", text) else logging.DEBUG, "Ray: %s", text)


def _detach() -> None:
    import ray

    with _interrupt_deferred(), _process_preserved():
        ray.shutdown()


def _set_environment(environment: Mapping[str, str]) -> None:
    # Only the differences, since other threads may be reading.
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _process_preserved() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_set_environment, dict(os.environ))
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        if "ray" in sys.modules:
            logger = logging.getLogger("ray")
            stack.callback(logger.setLevel, logger.level)
        if not faulthandler.is_enabled():
            stack.callback(faulthandler.disable)
        if _in_main_thread() and (handler := signal.getsignal(signal.SIGTERM)) is not None:
            stack.callback(signal.signal, signal.SIGTERM, handler)
        yield


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold back one Ctrl-C, as a half-imported or half-connected Ray cannot be used again. A second gets through."""
    handler = signal.getsignal(signal.SIGINT)
    if not _in_main_thread() or not callable(handler):
        yield
        return
    interrupted = False

    def defer(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted:
            signal.raise_signal(signal.SIGINT)
