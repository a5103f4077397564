"""The run loop: steps tile groups through a schedule's program, superstep by superstep."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from ipusim.layout.views import Variable
from ipusim.progress import Progress
from ipusim.scheduler.schedule import Instruction, Loop, Run, Schedule


class Tiles(Protocol):
    """The tiles that one process holds."""

    def superstep(self, step: int) -> None: ...

    def release(self, variables: Iterable[Variable]) -> None: ...


def run_program(schedule: Schedule, tiles: Tiles, progress: Progress) -> None:
    total = sum(trip_counts(schedule.program).values())
    for done, step in enumerate(_walk(schedule.program, tiles)):
        progress("Running", done, total)
        tiles.superstep(step)
    progress("Running", total, total)


def _walk(program: Sequence[Instruction], tiles: Tiles) -> Iterator[int]:
    for instruction in program:
        if isinstance(instruction, Run):
            yield instruction.step
        elif isinstance(instruction, Loop):
            for _ in range(instruction.count):
                yield from _walk(instruction.body, tiles)
        else:
            tiles.release(instruction.variables)


def trip_counts(program: Sequence[Instruction], trips: int = 1) -> Counter[int]:
    """How often each step runs."""
    counts: Counter[int] = Counter()
    for instruction in program:
        if isinstance(instruction, Run):
            counts[instruction.step] = trips
        elif isinstance(instruction, Loop):
            counts.update(trip_counts(instruction.body, trips * instruction.count))
    return counts
