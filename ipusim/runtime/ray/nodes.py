"""Finds room for actors on a cluster's nodes, and checks that those nodes run the same code as the driver."""

import contextlib
import hashlib
import importlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ipusim.errors import Error
from ipusim.runtime.ray.internals import call_on
from ipusim.runtime.ray.processes import WORKER_VARIABLES

DEFAULT_ACTORS = 2
_ROOM_SECONDS = 20
# Ray's count of free CPUs lags, and after a loss it still has our own old actors as busy.
_SETTLING_SECONDS = 5
START_SECONDS = 120


def actor_class(plain: type, address: str | None) -> Any:
    """On a cluster that the user names, each actor sets our variables. Set for the job, they would clash with its own.

    A private Ray has them already, and would take seconds to start the agent that sets them.
    """
    import ray

    return ray.remote(plain) if address is None else ray.remote(runtime_env={"env_vars": WORKER_VARIABLES})(plain)


def unreserved(address: str | None) -> list[dict[str, Any]]:
    """For each node that has CPUs, the options of an actor that is there and reserves nothing.

    There are none where actors must reserve a CPU: on a cluster that the user names, or if no node has CPUs yet.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = ray.nodes() if address is None else []  # type: ignore[no-untyped-call]
    return [
        {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}
        for node in nodes
        if node["Alive"] and node["Resources"].get("CPU")
    ]


@contextlib.contextmanager
def reserved(wanted: int | None, tiles: int, *, or_fewer: bool) -> Iterator[list[dict[str, Any]]]:
    """Reserves a CPU for each actor, on as many nodes as possible, and gives each actor's options for Ray.

    By default each node gets an actor. That number, or `wanted` with `or_fewer`, shrinks to what there is room for.
    """
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    start, group = time.monotonic(), None
    with contextlib.ExitStack() as stack:
        # Nodes come and go meanwhile, and one that has just died is still listed for some seconds.
        while group is None or not group.wait(1):
            waited = time.monotonic() - start
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            cpus = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
            free = int(ray.available_resources().get("CPU", 0))
            count = wanted or min(max(DEFAULT_ACTORS, sum(map(bool, cpus))), tiles)
            if or_fewer or not wanted:
                count = max(1, min(count, sum(cpus) if waited < _SETTLING_SECONDS else free))
            if group is None or group.bundle_count != count:
                stack.close()
                group = ray.util.placement_group([{"CPU": 1}] * count, strategy="SPREAD")
                stack.callback(_remove, group)
            elif waited >= _ROOM_SECONDS:
                raise Error(
                    f"{count} actor(s) need a CPU each, but after {_ROOM_SECONDS} seconds the Ray cluster has {free} "
                    f"free, of {sum(cpus)} on {len(cpus)} node(s); add nodes{' or use fewer actors' if free else ''}"
                )
        # In the order of their nodes, so that neighbouring tiles share one.
        homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        yield [
            {"num_cpus": 1, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}
            for bundle in sorted(homes, key=homes.get)
        ]


def _remove(group: Any) -> None:
    import ray

    if ray.is_initialized():
        ray.util.remove_placement_group(group)


def check_code(actors: list[Any]) -> None:
    """Waits for new actors, and refuses other code, which would misread the schedule or round differently.

    Ray itself compares its own version and Python's.
    """
    import ray

    describe = _describer()
    _, ours = describe(None)
    remedy = "install the same versions of ipusim and NumPy on every node"
    try:
        answers = ray.get([call_on(actor, describe) for actor in actors], timeout=START_SECONDS)
    except ray.exceptions.RayActorError as error:
        if not error.actor_init_failed:
            raise
        text = str(error).strip()
        node = "".join(re.findall(r"ip=([^,)]+)", text)[:1])
        raise Error(f"the Ray node {node} cannot import ipusim ({text.splitlines()[-1]}); {remedy}") from error
    for node, theirs in answers:
        if theirs != ours:
            raise Error(f"the Ray node {node} has {theirs}, but this process has {ours}; {remedy}")


def _describer() -> Callable[[object], tuple[str, str]]:
    # Ray sends a nested function by value, so it runs on a node whose ipusim is too old to have it.
    def describe(_actor: object) -> tuple[str, str]:
        import ray

        # The sources themselves, since two checkouts may share a version number.
        digest, root = hashlib.sha256(), Path(importlib.import_module("ipusim").__path__[0])
        # In a checkout, ops/ and scheduler/ are links, which a recursive glob would not follow.
        folders = sorted(Path(folder) for folder, _, _ in os.walk(root, followlinks=True))
        for file in (file for folder in folders for file in sorted(folder.glob("[!.]*.py"))):
            digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
        code = f"ipusim {digest.hexdigest()[:12]} (a digest of its sources) and NumPy {np.__version__}"
        return ray.util.get_node_ip_address(), code  # type: ignore[no-untyped-call]

    return describe
