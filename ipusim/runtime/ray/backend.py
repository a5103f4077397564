"""The Ray backend: one tile group in each actor. The driver sends inputs and collects outputs, and nothing between."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ipusim.dtypes import Array
from ipusim.errors import Error, RunError
from ipusim.layout.views import Variable
from ipusim.runtime.backend import BATCH_BYTES, Course, Expendable, Kept, TilesLostError
from ipusim.runtime.meters import of_all_groups
from ipusim.runtime.ray.actor import GroupActor
from ipusim.runtime.ray.connection import connect
from ipusim.runtime.ray.mailbox import Peer
from ipusim.runtime.ray.nodes import DEFAULT_ACTORS, START_SECONDS, actor_class, check_code, reserved, unreserved
from ipusim.runtime.routes import Bounds, Message
from ipusim.scheduler.schedule import Schedule
from ipusim.support.progress import Progress, silent

_POLL_SECONDS = 0.25
# Ray notices a process or a node that dies, but not a process that is frozen.
_SILENT_SECONDS = 120


class RayBackend:
    def __init__(self, actors: int | None, tiles: int, address: str | None, *, or_fewer: bool) -> None:
        self._runs = itertools.count()
        self._unfinished: int | None = None
        self._batch: list[dict[Variable, Array]] = []
        self._batch_bytes = 0
        #: The schedules that the actors are sure to have, the latest first.
        self._schedules: list[Schedule] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(connect(address))
            import ray  # only now: Ray reads its settings when it is imported

            self._ray = ray
            with self._failures():
                if homes := unreserved(address):
                    places = list(itertools.islice(itertools.cycle(homes), actors or min(DEFAULT_ACTORS, tiles)))
                else:
                    places = stack.enter_context(reserved(actors, tiles, or_fewer=or_fewer))
                # With task events, Ray would keep a record of each message.
                actor, options = actor_class(GroupActor, address), {"max_concurrency": 3, "enable_task_events": False}
                self.actors: list[Any] = [actor.options(**options, **place).remote() for place in places]
                self.groups = len(self.actors)
                stack.callback(self._kill)
                check_code(self.actors)
                peers = list(map(Peer, self.actors, self._results([actor.node.remote() for actor in self.actors])))
                self._results([actor.meet.remote(rank, peers) for rank, actor in enumerate(self.actors)])
            self._stack = stack.pop_all()

    def load(self, schedule: Schedule, bounds: Bounds, kept: Kept, expendable: Expendable) -> None:
        self._undo_unfinished()
        if kept:
            self._flush()
        self._batch, self._batch_bytes = [{} for _ in self.actors], 0
        known, self._schedules = self._schedules if kept else [], []
        with self._failures():
            shared = None if len(known) == 2 and known[1] is schedule else self._ray.put(schedule)
            self._results([actor.load.remote(shared, bounds, kept, expendable) for actor in self.actors])
        self._schedules = [schedule, *known[:1]]

    def store(self, shards: Sequence[Message]) -> None:
        for batch, message in zip(self._batch, shards, strict=True):
            batch.update(message)
            self._batch_bytes += sum(shard.nbytes for shard in message.values())
        if self._batch_bytes >= BATCH_BYTES:
            self._flush()

    def fetch(self, variables: Sequence[Variable]) -> list[Message]:
        self._undo_unfinished()
        self._flush()
        with self._failures():
            return self._results([actor.fetch.remote(variables) for actor in self.actors])

    def run(self, inputs: Sequence[Message], progress: Progress) -> tuple[list[Message], Course]:
        self._undo_unfinished()
        self._flush()
        self._unfinished = run = next(self._runs)
        try:
            with self._failures():
                calls = [actor.run.remote(run, message) for actor, message in zip(self.actors, inputs, strict=True)]
                results = self._results(calls, progress)
        except TilesLostError:
            raise
        except BaseException:
            with contextlib.suppress(RunError):  # The first failure says more.
                self._undo_unfinished()
            raise
        self._unfinished = None
        counts = of_all_groups(course.counts for _, course in results)
        return [outputs for outputs, _ in results], Course(results[0][1].trips, counts)

    def seconds(self) -> list[dict[str, float]]:
        """How each actor spent the last run."""
        with self._failures():
            return self._results([actor.seconds.remote() for actor in self.actors])

    def close(self) -> None:
        self._stack.close()

    def _undo_unfinished(self) -> None:
        """Every call starts with this, since a second Ctrl-C can break off the undoing too."""
        if self._unfinished is not None:
            with self._failures():
                self._results([actor.cancel.remote(self._unfinished) for actor in self.actors])
            self._unfinished = None

    def _results(self, calls: list[Any], progress: Progress = silent) -> list[Any]:
        """Waits for every call, or for the first failure."""
        results: dict[Any, Any] = {}
        # Counted in polls, since a clock goes on while this process is suspended.
        waiting, questions, silent_polls = calls, list[Any](), 0
        while waiting:
            done, waiting = self._ray.wait(waiting, timeout=_POLL_SECONDS)
            for call in done:
                results[call] = self._ray.get(call)
                if isinstance(results[call], Error):
                    raise results[call]
            if not done:
                questions = questions or [actor.progress.remote() for actor in self.actors]
                if self._ray.wait(questions, num_returns=len(questions), timeout=0)[1]:
                    silent_polls += 1
                else:
                    progress(*min(self._ray.get(questions)))
                    questions, silent_polls = [], 0
                if silent_polls * _POLL_SECONDS >= _SILENT_SECONDS:
                    raise TilesLostError(f"a Ray actor gave no answer for {_SILENT_SECONDS} seconds")
        if progress is not silent:
            progress(*self._ray.get(self.actors[0].progress.remote(), timeout=_SILENT_SECONDS))
        return [results[call] for call in calls]

    def _flush(self) -> None:
        if any(self._batch):
            with self._failures():
                self._results(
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
            kinds = self._ray.exceptions
            # An actor's call can fail because of what befell a peer.
            cause = error.cause if isinstance(error, kinds.RayTaskError) else error
            if isinstance(cause, kinds.GetTimeoutError):
                raise RunError(f"the Ray actors gave no answer in {START_SECONDS} seconds") from error
            lost = (kinds.RayActorError, kinds.ObjectLostError, kinds.WorkerCrashedError, kinds.NodeDiedError)
            if isinstance(cause, kinds.OutOfMemoryError):
                raise TilesLostError("Ray stopped an actor on a node that was short of memory") from error
            if isinstance(cause, (*lost, kinds.ActorUnschedulableError, kinds.TaskUnschedulableError)):
                raise TilesLostError("a Ray actor or its node died") from error
            lines = str(error).strip().splitlines() or [type(error).__name__]
            raise RunError(f"a Ray actor failed: {lines[0 if cause is error else -1]}") from error
