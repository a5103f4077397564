"""Estimates the points of a sweep or a search on Ray actors, each of which takes the next point when it is free."""

import contextlib
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ipusim.errors import Error, RunError
from ipusim.ops.registry import OPERATORS, Operator
from ipusim.runtime.ray.connection import connect
from ipusim.runtime.ray.nodes import START_SECONDS, actor_class, check_code, unreserved
from ipusim.support.progress import Progress

# Each holds a copy of the model, so a machine with many cores could run out of memory.
_MAX_DEFAULT_ACTORS = 8
_POLL_SECONDS = 0.25
# Such an actor waits until a CPU is free, while the others do the work.
_RESERVING = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}


class Work(Protocol):
    def outcome(self, point: Any, /) -> Any: ...

    def failure(self, message: str, /) -> Any:
        """The outcome of a point whose actor died."""


class _Parcel(NamedTuple):
    study: Work
    operators: Mapping[tuple[str, str], Operator]
    folder: Path


class SweepActor:
    def arrive(self) -> None:
        """Ends as soon as the actor has a place."""

    def start(self, parcel: _Parcel) -> None:
        OPERATORS.update(parcel.operators)
        # For file.py:function. Where a node lacks the folder, that point's row says which file is missing.
        with contextlib.suppress(OSError):
            os.chdir(parcel.folder)
        self._study = parcel.study

    def outcome(self, point: object) -> object:
        return self._study.outcome(point)


@contextlib.contextmanager
def ray_pool(study: Work, actors: int | None, address: str | None, most: int, progress: Progress) -> Iterator["Pool"]:
    """An actor that dies fails its point and is replaced. One that cannot start is a `RunError`."""
    progress("Starting Ray", 0, 0)
    with connect(address), contextlib.closing(Pool(study, address)) as pool:
        pool.size = min(actors or pool.default_size(), most)
        yield pool


class Pool:
    def __init__(self, study: Work, address: str | None) -> None:
        import ray  # only now: Ray reads its settings when it is imported

        self._ray = ray
        self._class = actor_class(SweepActor, address)
        self._address = address
        self._study, self.size = study, 0
        self._actors: list[Any] = []
        self._idle: list[Any] = []
        #: Each unfinished call's actor, and for one that works the number of its point.
        self._arriving: dict[Any, Any] = {}
        self._starting: dict[Any, Any] = {}
        self._working: dict[Any, tuple[Any, int]] = {}
        operators = {key: each for key, each in OPERATORS.items() if _is_users(each.lower)}
        try:
            self._parcel = ray.put(_Parcel(study, operators, Path.cwd()))
        except (TypeError, pickle.PicklingError) as error:
            cause = error.__cause__ or error
            raise Error(f"cannot send the model and its operators to Ray ({cause}); use the local backend") from error

    def default_size(self) -> int:
        cores = self._ray.cluster_resources().get("CPU", 1)
        return max(1, min(int(cores), _MAX_DEFAULT_ACTORS))

    def _add_actor(self) -> None:
        places = unreserved(self._address) or [_RESERVING]
        actor = self._class.options(**places[len(self._actors) % len(places)]).remote()
        self._actors.append(actor)
        self._arriving[actor.arrive.remote()] = actor

    def run(self, points: Sequence[object], progress: Progress) -> list[Any]:
        waiting, rows = deque(enumerate(points)), dict[int, Any]()
        last_busy = time.monotonic()
        while len(rows) < len(points):
            progress("Estimating", len(rows), len(points))
            while waiting and self._idle:
                (number, point), actor = waiting.popleft(), self._idle.pop()
                self._working[actor.outcome.remote(point)] = actor, number
            while waiting and len(self._arriving) + len(self._starting) + len(self._working) < self.size:
                self._add_actor()
            ready, _ = self._ray.wait([*self._arriving, *self._starting, *self._working], timeout=_POLL_SECONDS)
            if ready or self._working:
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > START_SECONDS:
                raise RunError(f"no Ray actor started in {START_SECONDS} seconds; see that the cluster has a free CPU")
            for call in ready:
                if call in self._arriving:
                    self._start(self._arriving.pop(call))
                    continue
                actor = self._started(call) if call in self._starting else self._finished(call, rows)
                self._idle += [] if actor is None else [actor]
        progress("Estimating", len(rows), len(points))
        return [rows[number] for number in range(len(points))]

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)

    def _start(self, actor: Any) -> None:
        """The code is checked first, since other code could misread the parcel."""
        with self._failing_to_start():
            check_code([actor])
        self._starting[actor.start.remote(self._parcel)] = actor

    def _started(self, call: Any) -> Any:
        with self._failing_to_start():
            self._ray.get(call)
        return self._starting.pop(call)

    @contextlib.contextmanager
    def _failing_to_start(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            raise RunError(f"a Ray actor failed to start: {self._cause(error)}") from error

    def _finished(self, call: Any, rows: dict[int, Any]) -> Any:
        """Records a point's row. Gives the actor, unless it is lost."""
        actor, number = self._working.pop(call)
        try:
            rows[number] = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            rows[number] = self._study.failure(f"its Ray actor failed: {self._cause(error)}")
            self._ray.kill(actor)
            return None
        return actor

    def _cause(self, error: Exception) -> str:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        return lines[-1] if isinstance(error, self._ray.exceptions.RayTaskError) else lines[0]


def _is_users(function: Callable[..., Any]) -> bool:
    return not str(getattr(function, "__module__", "")).startswith("ipusim.")
