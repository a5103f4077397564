"""Every private name of Ray that ipusim uses, so the one file to check against another release of Ray.

Each function imports Ray for itself, since Ray reads its settings when it is first imported.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

# A channel has two named semaphores, which Ray calls after its node's raylet. Only a process that exits removes them.
_SEMAPHORES = Path("/dev/shm")
_SEMAPHORE = re.compile(r"sem\.(?:hdr|obj)(?P<raylet>\d+)-\d+")

# In a driver


def import_all() -> None:
    # ray.shutdown() needs this submodule; importing it now takes no time from a driver that is waiting anyway.
    import ray.dag.compiled_dag_node  # noqa: F401


def reload_settings() -> None:
    """Ray reads its settings and its token once in a process, but each Ray that we meet has its own."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def constants_for_joining(*, loopback: bool) -> contextlib.AbstractContextManager[None]:
    """Ray copies these from the environment when it is imported, which the calling program may have done long ago."""
    from ray._private import ray_constants

    return _replaced(
        ray_constants,
        # If true, Ray swaps a loopback address for the machine's network address.
        ENABLE_RAY_CLUSTER=ray_constants.ENABLE_RAY_CLUSTER and not loopback,
        # Under `uv run`, Ray would upload the working directory and build an environment for each worker.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV=False,
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True,
    )


def job_config(worker_path: list[str] | None) -> Any:
    """Any other kind of job puts the working directory first on the workers' path, ahead of our ipusim."""
    from ray.job_config import JobConfig

    return JobConfig(_client_job=True, _py_driver_sys_path=worker_path)


def messages_sent_to(receive: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Ray prints the raylets' messages on standard output, whatever `log_to_driver` says."""
    from ray._private import worker

    return _replaced(worker, print_to_stdstream=lambda data, **_: receive("\n".join(data["lines"])))


def call_on(actor: Any, function: Callable[[object], object]) -> Any:
    """Starts a call, in an actor, of a function that is not one of its methods."""
    return actor.__ray_call__.remote(function)


@contextlib.contextmanager
def _replaced(module: object, **values: object) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(originals)


# In an actor


class ChannelReader:
    """A new mutable object of Ray's store, as its compiled graphs use. Another actor of this node gets the `writer`.

    Ray's own `Channel` class makes the same calls, but a large value makes it grow, and leak its old object.
    """

    def __init__(self, size_bytes: int) -> None:
        from ray._private.worker import global_worker
        from ray.exceptions import RayChannelTimeoutError

        self._core, self._timeout = _core_worker(), RayChannelTimeoutError
        self._object = global_worker.put_object(bytes(size_bytes), _is_experimental_channel=True)
        self._core.experimental_channel_register_reader(self._object)
        self.writer = ChannelWriter(self._object, size_bytes)

    def take(self, spin_ms: int) -> bytes | None:
        """A copy of the value, which frees the slot, or None if there is none in time."""
        try:
            data: bytes = self._core.get_objects([self._object], spin_ms)[0][0].to_pybytes()
        except self._timeout:
            return None
        return data


class ChannelWriter:
    def __init__(self, mutable_object: Any, size_bytes: int) -> None:
        self._object, self._size_bytes = mutable_object, size_bytes

    def open(self) -> None:
        from ray._raylet import RawSerializedObject  # type: ignore[attr-defined]
        from ray.exceptions import RayChannelTimeoutError

        self._core, self._raw, self._timeout = _core_worker(), RawSerializedObject, RayChannelTimeoutError
        self._core.experimental_channel_register_writer(self._object, {})
        # Both ends have the semaphores now, so their names can go, and a kill leaves nothing. The end that made them
        # has them mapped under a temporary name, so this finds none whose writer is yet to come.
        for match in _SEMAPHORE.finditer(Path("/proc/self/maps").read_text(errors="replace")):
            (_SEMAPHORES / match[0]).unlink(missing_ok=True)

    def offer(self, data: bytes) -> bool:
        """Writes the value if it fits and the slot is free."""
        if len(data) > self._size_bytes:
            return False
        try:
            self._core.experimental_channel_put_serialized(self._raw(data), self._object, 1, 0)
        except self._timeout:
            return False
        return True


def _core_worker() -> Any:
    from ray._private.worker import global_worker

    return global_worker.core_worker  # type: ignore[attr-defined]


# In the probe of a cluster


def address_of_auto() -> str:
    from ray._private import services

    return str(services.canonicalize_bootstrap_address("auto"))


def cluster_client(address: str) -> Any:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    return GcsClient(address=address)


def find_own_node(client: Any, seconds: int) -> None:
    """Raises RuntimeError if no node of the cluster runs on this machine."""
    from ray._private import services

    services.get_node_to_connect_for_driver(client, timeout_seconds=seconds)


# In the process of a private Ray


def start_head(temp: Path) -> Any:
    """A one-node Ray on loopback, with its files in `temp`. It has a `gcs_address`."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.utils import get_num_cpus

    class Head(Node):
        def start_api_server(self, *args: Any, **kwargs: Any) -> None:
            """Start nothing: with the dashboard off, this process takes seconds and serves only usage reports."""

    parameters = RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=str(temp),
        # The default names are 60 bytes longer, and a socket's path has room for about 100.
        plasma_store_socket_name=str(temp / "store"),
        raylet_socket_name=str(temp / "raylet"),
        # Ray rounds a container's half a core down, and a node without CPUs gets no actors.
        num_cpus=max(1, int(get_num_cpus())),
        # Stated counts skip detection, which asks a cloud metadata address when it finds a TPU.
        num_gpus=0,
        resources={"TPU": 0},
        # With ray[default] installed, the agent would take a fixed port that another Ray may need.
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
    )
    # The reaper takes Ray down if this process is itself killed.
    return Head(parameters, head=True, shutdown_at_exit=False, spawn_reaper=True)


def remove_semaphores(killed: Iterable[int]) -> None:
    """Those of the channels that were just being opened when the processes with these ids were killed."""
    pids = set(killed)
    for path in _SEMAPHORES.glob("sem.*"):
        if (match := _SEMAPHORE.fullmatch(path.name)) and int(match["raylet"]) in pids:
            path.unlink(missing_ok=True)
