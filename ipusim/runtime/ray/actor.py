"""A tile group in a Ray actor. It runs the whole program, exchanging messages with its peers directly."""

import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial

from ipusim.errors import Error
from ipusim.layout.memo import compiling
from ipusim.layout.views import Variable
from ipusim.runtime.backend import Course, Expendable, Kept
from ipusim.runtime.blas import one_blas_thread
from ipusim.runtime.group import TileGroup, successor
from ipusim.runtime.ray.internals import ChannelWriter
from ipusim.runtime.ray.mailbox import CancelledError, Mailbox, Peer
from ipusim.runtime.ray.messages import Codec
from ipusim.runtime.routes import Bounds, Message
from ipusim.scheduler.loop import run_program
from ipusim.scheduler.schedule import Schedule

_TASKS = ("packing", "sending", "waiting", "computing")


class GroupActor:
    """`run` takes one of the actor's threads; the others take messages and answer the driver meanwhile."""

    def __init__(self) -> None:
        #: The latest first.
        self._schedules: list[Schedule] = []
        self._run = -1
        self._progress = ("Running", 0, 0)
        #: Held by a run or a load. After a Ctrl-C, the next call may come before the last has ended.
        self._busy = threading.Lock()
        #: From before the last run. It is kept after the run, which may yet fail on another actor.
        self._snapshot: Message = {}
        self._seconds = dict.fromkeys(_TASKS, 0.0)
        self._lap_start = 0.0

    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def meet(self, rank: int, peers: Sequence[Peer]) -> None:
        self._rank, self._mailbox = rank, Mailbox(rank, peers)

    def load(self, schedule: Schedule | None, bounds: Bounds, kept: Kept, expendable: Expendable) -> None:
        """No schedule means the one before the last, whose routes the group has kept."""
        with self._busy, compiling():
            schedule = schedule or self._schedules[1]
            self._schedules = [schedule, *(self._schedules[:1] if kept else [])]
            self._codec, self._snapshot = Codec(schedule.mappings), {}
            new = partial(TileGroup, schedule, bounds, self._rank, expendable)
            self._group: TileGroup = successor(self._group if kept else None, schedule, kept, new)
            self._mailbox.listen_to(each for step in range(len(schedule.steps)) for each in self._group.senders(step))

    def store(self, shards: Message) -> None:
        # Arrays from Ray are views of its object store, which they would pin.
        self._group.store({variable: shard.copy() for variable, shard in shards.items()})

    def fetch(self, variables: Sequence[Variable]) -> Message:
        return self._group.fetch(variables)

    def run(self, run: int, inputs: Message) -> tuple[Message, Course] | Error:
        """An expected failure is returned, since Ray would wrap it in a traceback."""
        with self._busy:
            if self._mailbox.is_cancelled(run):
                return CancelledError()
            self._run, self._snapshot = run, {}
            self._mailbox.begin(run)
            self._seconds, self._lap_start = dict.fromkeys(_TASKS, 0.0), time.perf_counter()
            try:
                self._snapshot = self._group.snapshot()
                self._group.start_run(inputs)
                with one_blas_thread():
                    trips = run_program(self._schedules[0], self, self._note_progress)
                self._mailbox.check_calls(None)
                return self._group.outputs(), Course(trips, self._group.counts())
            except Error as error:
                return error
            finally:
                self.release(self._schedules[0].lifetimes)

    def superstep(self, step: int) -> None:
        self._mailbox.check_cancelled()
        inbox = {}
        if messages := self._group.send(step):
            self._lap("packing")
            for receiver, message in messages.items():
                self._mailbox.send(receiver, self._codec.encode(message))
            self._lap("sending")
        if senders := self._group.senders(step):
            inbox = {sender: self._codec.decode(self._mailbox.receive(sender)) for sender in senders}
            self._lap("waiting")
        self._group.compute(step, inbox)
        self._lap("computing")

    def flag(self, variable: Variable) -> bool:
        return self._group.flag(variable)

    def release(self, variables: Iterable[Variable]) -> None:
        self._group.release(variables)

    def connect(self, receiver: int, writers: list[ChannelWriter]) -> None:
        self._mailbox.connect(receiver, writers)

    def deliver(self, sender: int, data: bytes) -> None:
        self._mailbox.deliver(sender, data)

    def cancel(self, run: int) -> None:
        """Stops a run and undoes it, whether it has begun, is waiting for a message or has ended."""
        self._mailbox.cancel(run)
        with self._busy:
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

    def _lap(self, task: str) -> None:
        """Counts the time since the last lap towards a task."""
        start, self._lap_start = self._lap_start, time.perf_counter()
        self._seconds[task] += self._lap_start - start

    def _note_progress(self, task: str, done: int, total: int) -> None:
        self._progress = task, done, total
