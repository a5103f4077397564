"""The run loop: steps tile groups through a schedule's program, superstep by superstep."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from ipusim.errors import Error
from ipusim.graph.instructions import MAX_TRIPS, Branch, Instruction, Loop, Release, Run, While
from ipusim.layout.views import Variable
from ipusim.scheduler.schedule import Schedule
from ipusim.support.progress import Progress, silent


class Tiles(Protocol):
    """The tiles that one process holds."""

    def superstep(self, step: int) -> None: ...

    def release(self, variables: Iterable[Variable]) -> None: ...

    def flag(self, variable: Variable) -> bool: ...


def run_program(schedule: Schedule, tiles: Tiles, progress: Progress) -> Counter[int]:
    """Returns how often each step ran."""
    total = 0 if progress is silent else expected_trips(schedule.program, lambda _: 1).total()
    trips: Counter[int] = Counter()
    for done, step in enumerate(_walk(schedule.program, tiles)):
        progress("Running", done, max(total, done + 1))
        tiles.superstep(step)
        trips[step] += 1
        if trips[step] > MAX_TRIPS:
            name = schedule.steps[step].origin.name
            raise Error(f"the loops around {name} have not ended after their common limit of {MAX_TRIPS:,} trips")
    progress("Running", total, total)
    return trips


def _walk(program: Sequence[Instruction], tiles: Tiles) -> Iterator[int]:
    for instruction in program:
        match instruction:
            case Run(step):
                yield step
            case Release(variables):
                tiles.release(variables)
            case Loop(count, body):
                for _ in range(count):
                    yield from _walk(body, tiles)
            case Branch(flag, when, body) if tiles.flag(flag) == when:
                yield from _walk(body, tiles)
            case While(flag, name, _, limit, body):
                for _ in range(limit):
                    if not tiles.flag(flag):
                        break
                    yield from _walk(body, tiles)
                if tiles.flag(flag):
                    raise Error(f"the loop {name} has not ended after its limit of {limit:,} trips")


def expected_trips(program: Sequence[Instruction], cost: Callable[[int], int]) -> Counter[int]:
    """How often each step runs, if an If takes its costlier branch and a while loop its stated trips."""
    trips: Counter[int] = Counter()
    work = (instruction for instruction in program if not isinstance(instruction, Release))
    for are_branches, members in itertools.groupby(work, lambda instruction: isinstance(instruction, Branch)):
        counts = [_trips_of(member, cost) for member in members]
        if are_branches:
            counts = [max(counts, key=lambda count: sum(cost(step) * times for step, times in count.items()))]
        for step, times in (pair for count in counts for pair in count.items()):
            trips[step] += times
    return trips


def _trips_of(instruction: Run | Loop | Branch | While, cost: Callable[[int], int]) -> dict[int, int]:
    if isinstance(instruction, Run):
        return {instruction.step: 1}
    times = instruction.expected_trips if isinstance(instruction, While) else getattr(instruction, "count", 1)
    return {step: times * count for step, count in expected_trips(instruction.body, cost).items()}


def depends_on_data(program: Sequence[Instruction]) -> bool:
    return any(
        isinstance(each, Branch | While) or (isinstance(each, Loop) and depends_on_data(each.body)) for each in program
    )
