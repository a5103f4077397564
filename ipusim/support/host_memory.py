"""Guards for work that takes much of the host's memory."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import psutil

from ipusim.errors import Error, RunError

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def require_host_memory(size_bytes: int, what: str) -> None:
    """Refuses what cannot fit. Linux grants memory that it does not have, and kills the process when that is used."""
    limits = {**_machine_limits(), "ulimit -v allows": _address_space_bytes()}
    source = min(limits, key=limits.__getitem__)
    if size_bytes > limits[source]:
        raise Error(
            f"{what} needs at least {size_bytes / 1e9:,.2f} GB of the host's memory, "
            f"but {source} {limits[source] / 1e9:,.2f} GB"
        )


def can_spare(size_bytes: int) -> bool:
    """For what only saves time: whether a quarter of the machine's memory, and half of each limit, would stay free."""
    machine, own = psutil.virtual_memory(), psutil.Process().memory_info()
    rooms = min(_machine_limits().values()) / 2 - own.rss, _address_space_bytes() / 2 - own.vms
    return bool(size_bytes < min(*rooms, machine.available - machine.total / 4))


def _address_space_bytes() -> int:
    soft = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else None
    return 1 << 64 if soft is None or soft == psutil.RLIM_INFINITY else int(soft)


@functools.cache
def _machine_limits() -> dict[str, int]:
    limits = {"this machine has": psutil.virtual_memory().total}
    if found := list(_cgroup_limits()):
        limits["this process's cgroup allows"] = min(found)
    return limits


def _cgroup_limits() -> Iterator[int]:
    """Those of the process's group and of the groups above it. Version 2 of cgroups names no controller."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            path = Path(group.lstrip("/"))
            for folder in (path, *path.parents):
                with contextlib.suppress(OSError, ValueError):  # A container hides some groups; "max" is no limit.
                    yield int((_CGROUPS / controller / folder / name).read_text())


@contextlib.contextmanager
def host_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise RunError(f"this machine ran out of memory: {error}") from error
