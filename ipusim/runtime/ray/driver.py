"""Attach this process to a running Ray, and undo what Ray does to the process that hosts it.

Ray changes the environment, signal handlers, the exception hook and logging, prints on stdout, and has no public
switches for most of it. Every private name of Ray that the calling process touches is in this file.
"""

import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any


def import_ray() -> None:
    with _interrupt_deferred(), _process_preserved():
        # ray.shutdown() needs this submodule; importing it now takes no time from a driver that is waiting anyway.
        import ray.dag.compiled_dag_node  # noqa: F401


@contextlib.contextmanager
def attached(
    address: str,
    *,
    loopback: bool,
    environment: Mapping[str, str] | None = None,
    worker_path: list[str] | None = None,
    worker_variables: dict[str, str] | None = None,
) -> Iterator[None]:
    """Be a driver of the Ray at `address`. Ray reads its settings and token from `environment`, if one is given."""
    import ray
    from ray._private import ray_constants, worker
    from ray.job_config import JobConfig

    print_message = worker.print_to_stdstream

    def print_on_stderr(data: dict[str, Any], ignore_prefix: bool) -> None:
        print_message({**data, "is_err": True}, ignore_prefix)

    with contextlib.ExitStack() as stack:
        # Ray reports a dead worker on stdout, whatever `log_to_driver` says.
        stack.enter_context(_replaced(worker, print_to_stdstream=print_on_stderr))
        if environment is not None:
            stack.callback(_reload_settings)
        stack.callback(_detach)
        # Ray copies these from the environment when it is imported, which the calling program may have done long ago.
        constants = _replaced(
            ray_constants,
            # If true, Ray swaps a loopback address for the machine's network address.
            ENABLE_RAY_CLUSTER=ray_constants.ENABLE_RAY_CLUSTER and not loopback,
            # Under `uv run`, Ray would upload the working directory and build an environment for each worker.
            RAY_ENABLE_UV_RUN_RUNTIME_ENV=False,
            RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True,
        )
        with _interrupt_deferred(), _process_preserved(), constants:
            if environment is not None:
                _set_environment(environment)
                _reload_settings()
            ray.init(
                address,
                logging_level=logging.ERROR,
                log_to_driver=False,
                runtime_env={"env_vars": worker_variables} if worker_variables else None,
                # Any other kind of job puts the working directory first on the workers' path, ahead of our ipusim.
                job_config=JobConfig(_client_job=True, _py_driver_sys_path=worker_path),
            )
        yield


def _detach() -> None:
    import ray

    with _interrupt_deferred(), _process_preserved():
        ray.shutdown()


def _reload_settings() -> None:
    """Ray reads its settings and its token once in a process, but each Ray that we meet has its own."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _set_environment(environment: Mapping[str, str]) -> None:
    # Only the differences, since other threads may be reading.
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _replaced(module: object, **values: object) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(originals)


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
