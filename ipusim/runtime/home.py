"""Where a session's tiles live."""

from dataclasses import dataclass

from ipusim.errors import Error
from ipusim.runtime.backend import Backend
from ipusim.runtime.local import LocalBackend
from ipusim.runtime.ray_backend import RayBackend

# An actor is a process of about 90 MB.
_MAX_PRIVATE_ACTORS = 64


@dataclass(frozen=True)
class Home:
    backend: str
    actors: int | None
    address: str | None

    def __post_init__(self) -> None:
        backend, actors, address = self.backend, self.actors, self.address
        if backend not in ("local", "ray"):
            raise Error(f"the backend must be local or ray, not {backend!r}")
        if backend == "local" and (actors is not None or address is not None):
            raise Error("actors and an address are for the ray backend; choose it with --backend ray")
        if actors is not None and (not isinstance(actors, int) or actors < 1):
            raise Error(f"actors must be a whole number, 1 or more, not {actors!r}")
        if actors and actors > _MAX_PRIVATE_ACTORS and address is None:
            raise Error(f"at most {_MAX_PRIVATE_ACTORS} actors run on one machine; for more, give a cluster's address")

    @property
    def can_fail(self) -> bool:
        """Whether the tiles can be lost while this process lives."""
        return self.backend == "ray"

    def start(self, tiles: int, *, or_fewer: bool = False) -> Backend:
        """With `or_fewer`, a cluster that has no room for all the actors gets as many as fit."""
        if self.backend == "local":
            return LocalBackend()
        if self.actors and self.actors > tiles:
            raise Error(f"{self.actors} actors are more than the {tiles} tile(s); each actor needs at least one")
        return RayBackend(self.actors, tiles, self.address, or_fewer=or_fewer)
