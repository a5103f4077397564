"""Where a session's tiles live."""

import os
import sys
from dataclasses import dataclass

from ipusim.errors import Error
from ipusim.runtime.backend import Backend
from ipusim.runtime.local import LocalBackend
from ipusim.runtime.ray.backend import RayBackend
from ipusim.support.arguments import check_types

# An actor is a process of about 90 MB.
_MAX_PRIVATE_ACTORS = 64
_MAX_THREADS = 64
# A step has only some dozens of items to share.
_MAX_DEFAULT_THREADS = 16


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, _MAX_DEFAULT_THREADS)


@dataclass(frozen=True)
class Home:
    backend: str
    actors: int | None
    address: str | None
    #: For the local backend. None is one for each core.
    threads: int | None = None

    def __post_init__(self) -> None:
        backend, actors, address = self.backend, self.actors, self.address
        check_types(backend=backend, address=address)
        if backend not in ("local", "ray"):
            raise Error(f"the backend must be local or ray, not {backend!r}")
        if backend == "local" and (actors is not None or address is not None):
            raise Error("actors and an address are for the ray backend; choose it with --backend ray")
        if self.threads is not None and backend != "local":
            raise Error("threads are for the local backend; each of Ray's actors has one")
        if self.threads is not None and (not isinstance(self.threads, int) or not 1 <= self.threads <= _MAX_THREADS):
            raise Error(f"threads must be a whole number from 1 to {_MAX_THREADS}, not {self.threads!r}")
        if actors is not None and (not isinstance(actors, int) or actors < 1):
            raise Error(f"actors must be a whole number, 1 or more, not {actors!r}")
        if actors and actors > _MAX_PRIVATE_ACTORS and address is None:
            raise Error(f"at most {_MAX_PRIVATE_ACTORS} actors run on one machine; for more, give a cluster's address")

    @property
    def can_fail(self) -> bool:
        """Whether the tiles can be lost while this process lives."""
        return self.backend == "ray"

    @property
    def is_here(self) -> bool:
        """Whether the tiles are sure to be on this machine. A program that has imported Ray may be on a cluster."""
        return self.backend == "local" or (self.address is None and "ray" not in sys.modules)

    def start(self, tiles: int, *, or_fewer: bool = False) -> Backend:
        """With `or_fewer`, a cluster that has no room for all the actors gets as many as fit."""
        if self.backend == "local":
            return LocalBackend(threads=self.threads or _cores())
        if self.actors and self.actors > tiles:
            raise Error(f"{self.actors} actors are more than the {tiles} tile(s); each actor needs at least one")
        return RayBackend(self.actors, tiles, self.address, or_fewer=or_fewer)
