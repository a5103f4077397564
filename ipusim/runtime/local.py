"""The default backend: tile groups in this process."""

from collections.abc import Iterable, Sequence
from functools import partial

from ipusim.jit.threads import using_threads
from ipusim.layout.views import Variable
from ipusim.runtime.backend import Course, Expendable, Kept
from ipusim.runtime.blas import one_blas_thread
from ipusim.runtime.group import TileGroup, successor
from ipusim.runtime.meters import of_all_groups
from ipusim.runtime.routes import Bounds, Message
from ipusim.scheduler.loop import run_program
from ipusim.scheduler.schedule import Schedule
from ipusim.support.progress import Progress


class LocalBackend:
    def __init__(self, groups: int = 1, threads: int = 1) -> None:
        self.groups, self._threads = groups, threads
        self._groups: list[TileGroup] = []

    def load(self, schedule: Schedule, bounds: Bounds, kept: Kept, expendable: Expendable) -> None:
        self._schedule, before = schedule, self._groups if kept else [None] * self.groups
        self._groups = [
            successor(last, schedule, kept, partial(TileGroup, schedule, bounds, rank, expendable, may_double=True))
            for rank, last in enumerate(before)
        ]

    def store(self, shards: Sequence[Message]) -> None:
        for group, message in zip(self._groups, shards, strict=True):
            group.store(message)

    def fetch(self, variables: Sequence[Variable]) -> list[Message]:
        return [group.fetch(variables) for group in self._groups]

    def run(self, inputs: Sequence[Message], progress: Progress) -> tuple[list[Message], Course]:
        snapshots = [group.snapshot() for group in self._groups]
        try:
            for group, message in zip(self._groups, inputs, strict=True):
                group.start_run(message)
            with one_blas_thread(), using_threads(self._threads):
                trips = run_program(self._schedule, self, progress)
            counts = of_all_groups(group.counts() for group in self._groups)
            return [group.outputs() for group in self._groups], Course(trips, counts)
        except BaseException:
            for group, snapshot in zip(self._groups, snapshots, strict=True):
                group.restore(snapshot)
            raise
        finally:
            self.release(self._schedule.lifetimes)

    def close(self) -> None:
        self._groups = []

    def exchange(self, step: int) -> list[dict[int, Message]]:
        """Each group's inbox for a step."""
        inboxes: list[dict[int, Message]] = [{} for _ in self._groups]
        for group in self._groups:
            for receiver, message in group.send(step).items():
                inboxes[receiver][group.rank] = message
        return inboxes

    def superstep(self, step: int) -> None:
        for group, inbox in zip(self._groups, self.exchange(step), strict=True):
            group.compute(step, inbox)

    def flag(self, variable: Variable) -> bool:
        return self._groups[0].flag(variable)

    def release(self, variables: Iterable[Variable]) -> None:
        for group in self._groups:
            group.release(variables)
