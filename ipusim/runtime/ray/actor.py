"""A tile group in a Ray actor. It runs the whole program, exchanging messages with its peers directly."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ipusim.errors import Error, RunError
from ipusim.layout.memo import compiling
from ipusim.layout.views import Variable
from ipusim.runtime.backend import Kept, Trips
from ipusim.runtime.blas import one_blas_thread
from ipusim.runtime.group import TileGroup, successor
from ipusim.runtime.routes import Bounds, Message
from ipusim.scheduler.loop import run_program
from ipusim.scheduler.schedule import Schedule

_CHECK_SECONDS = 1
_MAX_UNCHECKED = 1024


class CancelledError(RunError):
    """A run was stopped because of a failure elsewhere."""


class GroupActor:
    """`run` takes one of the actor's threads; the others take messages and answer the driver meanwhile."""

    def __init__(self) -> None:
        self._arrived = threading.Condition()
        #: Messages by run, superstep of that run and sender. A peer may be any number of supersteps ahead.
        self._mail: dict[tuple[int, int, int], Message] = {}
        self._cancelled_up_to = -1
        self._run = self._superstep = 0
        self._progress = ("Running", 0, 0)
        self._running = threading.Lock()
        #: From before the last run. It is kept after the run, which may yet fail on another actor.
        self._snapshot: Message = {}
        #: The calls that carry this run's messages, until they are known to have arrived.
        self._sent: list[Any] = []
        self._seconds: dict[str, float] = {}

    def load(self, schedule: Schedule, bounds: Bounds, rank: int, peers: Sequence[Any], kept: Kept) -> None:
        self._schedule, self._peers, self._snapshot = schedule, peers, {}
        with compiling():
            self._group: TileGroup = successor(self._group if kept else None, schedule, bounds, rank, kept)

    def store(self, shards: Message) -> None:
        # Arrays from Ray are views of its object store, which they would pin.
        self._group.store({variable: shard.copy() for variable, shard in shards.items()})

    def fetch(self, variables: Sequence[Variable]) -> Message:
        return self._group.fetch(variables)

    def run(self, run: int, inputs: Message) -> tuple[Message, Trips] | Error:
        """An expected failure is returned, since Ray would wrap it in a traceback."""
        with self._running:
            if run <= self._cancelled_up_to:
                return CancelledError()
            self._run, self._superstep, self._snapshot, self._sent = run, 0, {}, []
            self._seconds = {}
            try:
                self._snapshot = self._group.snapshot()
                self._group.store(inputs)
                with one_blas_thread():
                    trips = run_program(self._schedule, self, self._note_progress)
                self._check_sent(None)
                return self._group.outputs(), trips
            except Error as error:
                return error
            finally:
                self.release(self._schedule.lifetimes)

    def superstep(self, step: int) -> None:
        self._superstep += 1
        with self._timed("packing"):
            messages = self._group.send(step)
        with self._timed("sending"):
            for receiver, message in messages.items():
                key = self._run, self._superstep, self._group.rank
                self._sent.append(self._peers[receiver].deliver.remote(key, message))
            if len(self._sent) >= _MAX_UNCHECKED:
                self._check_sent(0)
        keys = [(self._run, self._superstep, sender) for sender in self._group.senders(step)]
        with self._timed("waiting"):
            while (inbox := self._receive(keys)) is None:
                self._check_sent(0)
        with self._timed("computing"):
            self._group.compute(step, inbox)

    def flag(self, variable: Variable) -> bool:
        return self._group.flag(variable)

    def release(self, variables: Iterable[Variable]) -> None:
        self._group.release(variables)

    def deliver(self, key: tuple[int, int, int], message: Message) -> None:
        with self._arrived:
            if key[0] > self._cancelled_up_to:
                self._mail[key] = message
                self._arrived.notify()

    def cancel(self, run: int) -> None:
        """Stops a run and undoes it, whether it has begun, is waiting for a message or has ended."""
        with self._arrived:
            self._cancelled_up_to = max(run, self._cancelled_up_to)
            self._mail = {key: message for key, message in self._mail.items() if key[0] > run}
            self._arrived.notify()
        with self._running:
            if self._run == run:
                self._group.restore(self._snapshot)
                self._snapshot = {}

    def progress(self) -> tuple[str, int, int]:
        return self._progress

    def held_bytes(self) -> int:
        return self._group.held_bytes

    def seconds(self) -> dict[str, float]:
        """How the last run's time was spent."""
        return self._seconds

    @contextlib.contextmanager
    def _timed(self, task: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[task] = self._seconds.get(task, 0) + time.perf_counter() - start

    def _receive(self, keys: Sequence[tuple[int, int, int]]) -> dict[int, Message] | None:
        """None if the messages take a while."""
        with self._arrived:
            if not self._arrived.wait_for(
                lambda: self._run <= self._cancelled_up_to or all(key in self._mail for key in keys), _CHECK_SECONDS
            ):
                return None
            if self._run <= self._cancelled_up_to:
                raise CancelledError
            return {key[2]: self._mail.pop(key) for key in keys}

    def _check_sent(self, seconds: float | None) -> None:
        """Raises if a message was lost on its way, since its receiver would wait for ever."""
        import ray

        arrived, self._sent = ray.wait(self._sent, num_returns=len(self._sent), timeout=seconds)
        ray.get(arrived)

    def _note_progress(self, task: str, done: int, total: int) -> None:
        self._progress = task, done, total
