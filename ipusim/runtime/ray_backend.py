"""The Ray backend: one tile group in each actor. The driver sends inputs and collects outputs, and nothing between."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ipusim.dtypes import Array
from ipusim.errors import Error, RunError
from ipusim.layout.views import Variable
from ipusim.progress import Progress, silent
from ipusim.runtime.actor import GroupActor
from ipusim.runtime.backend import Trips
from ipusim.runtime.private_ray import connect
from ipusim.runtime.routes import Bounds, Message
from ipusim.scheduler.schedule import Schedule

_POLL_SECONDS = 0.25
_START_SECONDS = 120
# Weights travel in batches of about this size: a call for each would be slow, and one for all would hold them all.
_BATCH_BYTES = 32 << 20


class RayBackend:
    def __init__(self, groups: int, address: str | None = None) -> None:
        self.groups = groups
        self._runs = itertools.count()
        self._unfinished: int | None = None
        self._batch: list[dict[Variable, Array]] = [{} for _ in range(groups)]
        self._batch_bytes = 0
        with contextlib.ExitStack() as stack:
            stack.enter_context(connect(address))
            import ray  # only now: Ray reads its settings when it is imported

            self._ray = ray
            actor = ray.remote(GroupActor).options(num_cpus=0, max_concurrency=3)
            self.actors: list[Any] = [actor.remote() for _ in range(groups)]
            stack.callback(self._kill)
            with self._failures():
                ray.get([actor.progress.remote() for actor in self.actors], timeout=_START_SECONDS)
            self._stack = stack.pop_all()

    def load(self, schedule: Schedule, bounds: Bounds) -> None:
        self._undo_unfinished()
        self._batch, self._batch_bytes = [{} for _ in self.actors], 0
        with self._failures():
            shared = self._ray.put(schedule)
            self._ray.get([a.load.remote(shared, bounds, rank, self.actors) for rank, a in enumerate(self.actors)])

    def store(self, shards: Sequence[Message]) -> None:
        for batch, message in zip(self._batch, shards, strict=True):
            batch.update(message)
            self._batch_bytes += sum(shard.nbytes for shard in message.values())
        if self._batch_bytes >= _BATCH_BYTES:
            self._flush()

    def fetch(self, variables: Sequence[Variable]) -> list[Message]:
        self._undo_unfinished()
        self._flush()
        with self._failures():
            return list(self._ray.get([actor.fetch.remote(variables) for actor in self.actors]))

    def run(self, inputs: Sequence[Message], progress: Progress) -> tuple[list[Message], Trips]:
        self._undo_unfinished()
        self._flush()
        self._unfinished = run = next(self._runs)
        try:
            with self._failures():
                calls = [actor.run.remote(run, message) for actor, message in zip(self.actors, inputs, strict=True)]
                self._wait(calls, progress)
                results = self._ray.get(calls)
        except BaseException:
            with contextlib.suppress(RunError):  # The first failure says more.
                self._undo_unfinished()
            raise
        self._unfinished = None
        return [outputs for outputs, _ in results], results[0][1]

    def close(self) -> None:
        self._stack.close()

    def _undo_unfinished(self) -> None:
        """Every call starts with this, since a second Ctrl-C can break off the undoing too."""
        if self._unfinished is not None:
            with self._failures():
                self._ray.get([actor.cancel.remote(self._unfinished) for actor in self.actors], timeout=_START_SECONDS)
            self._unfinished = None

    def _wait(self, calls: list[Any], progress: Progress) -> None:
        """Waits for every call, or for the first failure."""
        while calls:
            done, calls = self._ray.wait(calls, timeout=_POLL_SECONDS)
            for result in self._ray.get(done):
                if isinstance(result, Error):
                    raise result
            if progress is not silent:
                progress(*self._ray.get(self.actors[0].progress.remote()))

    def _flush(self) -> None:
        if any(self._batch):
            with self._failures():
                self._ray.get(
                    [actor.store.remote(batch) for actor, batch in zip(self.actors, self._batch, strict=True)]
                )
            self._batch, self._batch_bytes = [{} for _ in self.actors], 0

    def _kill(self) -> None:
        if self._ray.is_initialized():
            for actor in self.actors:
                self._ray.kill(actor)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            cause = lines[-1] if isinstance(error, self._ray.exceptions.RayTaskError) else lines[0]
            raise RunError(f"a Ray actor failed: {cause}") from error
