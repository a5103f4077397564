"""A tile group in a Ray actor. It runs the whole program, exchanging messages with its peers directly."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from ipusim.errors import Error, RunError
from ipusim.layout.memo import forget
from ipusim.layout.views import Variable
from ipusim.runtime.backend import Trips, one_blas_thread
from ipusim.runtime.group import TileGroup
from ipusim.runtime.routes import Bounds, Message
from ipusim.scheduler.loop import run_program
from ipusim.scheduler.schedule import Schedule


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

    def load(self, schedule: Schedule, bounds: Bounds, rank: int, peers: Sequence[Any]) -> None:
        self._schedule, self._peers, self._snapshot = schedule, peers, {}
        self._group = TileGroup(schedule, bounds, rank)
        forget()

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
            self._run, self._superstep, self._snapshot = run, 0, {}
            try:
                self._snapshot = self._group.snapshot()
                self._group.store(inputs)
                with one_blas_thread():
                    trips = run_program(self._schedule, self, self._note_progress)
                return self._group.outputs(), trips
            except Error as error:
                return error
            finally:
                self.release(self._schedule.lifetimes)

    def superstep(self, step: int) -> None:
        self._superstep += 1
        for receiver, message in self._group.send(step).items():
            self._peers[receiver].deliver.remote((self._run, self._superstep, self._group.rank), message)
        keys = [(self._run, self._superstep, sender) for sender in self._group.senders(step)]
        with self._arrived:
            self._arrived.wait_for(lambda: self._run <= self._cancelled_up_to or all(k in self._mail for k in keys))
            if self._run <= self._cancelled_up_to:
                raise CancelledError
            inbox = {key[2]: self._mail.pop(key) for key in keys}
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

    def _note_progress(self, task: str, done: int, total: int) -> None:
        self._progress = task, done, total
