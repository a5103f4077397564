"""Estimates the points of a sweep on Ray actors, each of which takes the next point when it is free."""

import contextlib
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ipusim.errors import Error, RunError
from ipusim.ops.registry import OPERATORS, Operator
from ipusim.runtime.ray.connection import connect
from ipusim.support.progress import Progress
from ipusim.sweeps.grid import Point
from ipusim.sweeps.study import FAILED, Row, Study, without_figures

# Each holds a copy of the model, so a machine with many cores could run out of memory.
_MAX_DEFAULT_ACTORS = 8
_POLL_SECONDS = 0.25
_START_SECONDS = 120


class _Parcel(NamedTuple):
    study: Study
    operators: Mapping[tuple[str, str], Operator]
    folder: Path


class SweepActor:
    def start(self, parcel: _Parcel) -> None:
        OPERATORS.update(parcel.operators)
        # For file.py:function. Where a node lacks the folder, that point's row says which file is missing.
        with contextlib.suppress(OSError):
            os.chdir(parcel.folder)
        self._study = parcel.study

    def outcome(self, point: Point) -> Row:
        return self._study.outcome(point)


def outcomes_on_ray(
    study: Study, points: Sequence[Point], actors: int | None, address: str | None, progress: Progress
) -> list[Row]:
    """An actor that dies fails its point and is replaced. One that cannot start is a `RunError`."""
    progress("Starting Ray", 0, 0)
    with connect(address), contextlib.closing(_Pool(study)) as pool:
        for _ in range(min(actors or pool.default_size(), len(points))):
            pool.add_actor()
        return pool.run(points, progress)


class _Pool:
    def __init__(self, study: Study) -> None:
        import ray  # only now: Ray reads its settings when it is imported

        self._ray = ray
        self._class = ray.remote(SweepActor).options(num_cpus=0, scheduling_strategy="SPREAD")
        self._actors: list[Any] = []
        #: Each unfinished call's actor, with the time by which it must have started or the number of its point.
        self._starting: dict[Any, tuple[Any, float]] = {}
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

    def add_actor(self) -> None:
        actor: Any = self._class.remote()
        self._actors.append(actor)
        self._starting[actor.start.remote(self._parcel)] = actor, time.monotonic() + _START_SECONDS

    def run(self, points: Sequence[Point], progress: Progress) -> list[Row]:
        waiting, rows = deque(enumerate(points)), dict[int, Row]()
        while len(rows) < len(points):
            progress("Estimating", len(rows), len(points))
            ready, _ = self._ray.wait([*self._starting, *self._working], timeout=_POLL_SECONDS)
            if not ready and any(deadline < time.monotonic() for _, deadline in self._starting.values()):
                raise RunError(f"a Ray actor did not start in {_START_SECONDS} seconds")
            for call in ready:
                actor = self._started(call) if call in self._starting else self._finished(call, rows)
                if waiting and actor is None:
                    self.add_actor()
                elif waiting:
                    number, point = waiting.popleft()
                    self._working[actor.outcome.remote(point)] = actor, number
        progress("Estimating", len(rows), len(points))
        return [rows[number] for number in range(len(points))]

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)

    def _started(self, call: Any) -> Any:
        try:
            self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            raise RunError(f"a Ray actor failed to start: {self._cause(error)}") from error
        return self._starting.pop(call)[0]

    def _finished(self, call: Any, rows: dict[int, Row]) -> Any:
        """Records a point's row. Gives the actor, unless it is lost."""
        actor, number = self._working.pop(call)
        try:
            rows[number] = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            rows[number] = without_figures(FAILED, f"its Ray actor failed: {self._cause(error)}")
            self._ray.kill(actor)
            return None
        return actor

    def _cause(self, error: Exception) -> str:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        return lines[-1] if isinstance(error, self._ray.exceptions.RayTaskError) else lines[0]


def _is_users(function: Callable[..., Any]) -> bool:
    return not str(getattr(function, "__module__", "")).startswith("ipusim.")
