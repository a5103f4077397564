"""Pipelining. In each tick every stage works on another micro-batch, and then the chips pass their results on.

The stages visit the chips from first to last and, for a backward pass, back again.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from ipusim.errors import Error
from ipusim.graph.tile_graph import Task, outermost
from ipusim.layout.views import Variable
from ipusim.scheduler.liveness import Lifetime
from ipusim.scheduler.schedule import Schedule


def staged(body: list[Task], backward: Collection[Task], chips: int, state: Collection[Variable]) -> list[Task]:
    """Gives each step the first stage on its chip that is not before what it waits for, and sorts them so.

    Backward work, and work on weights alone, then moves on to the stage that needs it.
    """
    written: dict[Variable, int] = {}
    used: dict[Variable, int] = {}
    changing = {variable for task in body for variable in task.writes if variable in state}
    numbers: dict[Task, int] = {}
    for group in ([body[position] for position in positions] for positions in outermost(body)):
        reads, writes = [v for each in group for v in each.reads], [v for each in group for v in each.writes]
        name, chip = group[0].shares[-1][0].name, group[0].place.chip
        if any(each.place.chip != chip for each in group):
            raise Error(f"the loop around {name} lies on several chips, so it cannot be pipelined; pin it to one")
        awaited = [*(written.get(v, 0) for v in reads), *(used.get(v, 0) for v in writes)]
        earliest = max([(chips - 1) * (group[0] in backward), *awaited])
        number = next(number for number in itertools.count(earliest) if _chip_of(number, chips) == chip)
        if stale := [v for v in (*reads, *writes) if v in changing and used.get(v, number) != number]:
            raise Error(f"{stale[0].name} passes from one micro-batch to the next, so its users must share a chip")
        written.update(dict.fromkeys(writes, number))
        used.update({variable: max(used.get(variable, 0), number) for variable in (*reads, *writes)})
        numbers.update(dict.fromkeys(group, number))
    _postpone(body, {task for task in body if task in backward or all(v in state for v in task.reads)}, numbers)
    members: dict[int, list[Task]] = defaultdict(list)
    for task in body:
        members[numbers[task]].append(task)
    stages = enumerate(members[number] for number in sorted(members))
    return [replace(each, place=replace(each.place, stage=number)) for number, own in stages for each in own]


def _postpone(body: list[Task], movable: Collection[Task], numbers: dict[Task, int]) -> None:
    """Recomputing and transposing wait for no gradient, but their results would wait for it with every micro-batch.

    That happens where a pin leads back to an earlier chip, so that a chip has a stage before the one that needs them.
    """
    writes = Counter(variable for task in body for variable in task.writes)
    readers: dict[Variable, list[Task]] = defaultdict(list)
    written_later: set[Variable] = set()
    for task in reversed(body):
        later = [reader for variable in task.writes for reader in readers[variable]]
        is_free = not task.blocks and written_later.isdisjoint(task.reads) and all(writes[v] == 1 for v in task.writes)
        if task in movable and is_free and {reader.place.chip for reader in later} == {task.place.chip}:
            numbers[task] = min(numbers[reader] for reader in later)
        written_later.update(task.writes)
        for variable in task.reads:
            readers[variable].append(task)


def _chip_of(stage: int, chips: int) -> int:
    turn = chips - 1
    return turn - abs(turn - stage % (2 * turn)) if turn else 0


def pipelined(
    tasks: list[Task], lives: Mapping[Variable, Lifetime], shared: Collection[Variable], split: Collection[Variable]
) -> tuple[dict[Variable, Lifetime], frozenset[Variable]]:
    """The temporaries' lifetimes in a pipeline, and those of which each micro-batch has its own.

    What all share lives as long as the pipeline. The host hands over a micro-batch's inputs when the first stage that
    reads them begins, and takes its outputs when the last one ends.
    """
    body = [task for task in tasks if task.place.stage is not None]
    starts = {task.place.stage: position for position, task in reversed(list(enumerate(body)))}
    ends = {task.place.stage: position for position, task in enumerate(body)}
    first: dict[Variable, int] = {}
    last: dict[Variable, int] = {}
    for task in body:
        for variable in (*task.reads, *task.writes):
            first.setdefault(variable, starts[task.place.stage])
            last[variable] = ends[task.place.stage]
    found = dict(lives)
    for variable in first.keys() & lives.keys():
        life = lives[variable]
        if variable in shared:
            found[variable] = replace(life, first=min(life.first, 0), last=max(life.last, len(body) - 1), depth=0)
        else:
            begin = first[variable] if life.first < 0 else life.first
            found[variable] = replace(life, first=begin, last=min(life.last, last[variable]))
    return found, frozenset(v for v in lives if (v in first and v not in shared) or v in split)


class Pipeline:
    """The order in which a schedule's steps run, and what the micro-batches in other stages hold meanwhile."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._places = schedule, [step.place for step in schedule.steps]
        #: How many of the first steps each micro-batch runs.
        self.length = sum(place.stage is not None for place in self._places)
        #: For each stage its own work, and its copies to later stages.
        self._stages: dict[int, tuple[range, range]] = {}
        for stage, members in itertools.groupby(range(self.length), lambda step: self._places[step].stage or 0):
            steps = list(members)
            end = max((step + 1 for step in steps if self._places[step].sender is None), default=steps[0])
            self._stages[stage] = range(steps[0], end), range(end, steps[-1] + 1)
        self._others: dict[tuple[int, bool, tuple[int, ...]], Counter[Variable]] = {}

    @property
    def ticks(self) -> int:
        count = self._schedule.placement.micro_batches
        return count + max(self._stages, default=-count)

    @property
    def rest(self) -> range:
        """The steps that run once, after all micro-batches."""
        return range(self.length, len(self._places))

    def tick(self, tick: int) -> Iterator[tuple[range, int]]:
        """Runs of steps, each with its micro-batch."""
        count = self._schedule.placement.micro_batches
        active = [(*self._stages[stage], tick - stage) for stage in reversed(self._stages) if 0 <= tick - stage < count]
        yield from ((work, part) for work, _, part in active if work)
        # Every second pair of neighbours goes first, so that no copy waits for a whole chain of others.
        copies = [(range(step, step + 1), part) for _, steps, part in active for step in steps]
        yield from sorted(copies, key=lambda copy: min(self._places[copy[0].start].chips) % 2)

    def order(self) -> Iterator[tuple[range, int | None]]:
        for tick in range(self.ticks):
            yield from self.tick(tick)
        yield self.rest, None

    def held_by_others(self, step: int) -> Counter[Variable]:
        """How many other micro-batches hold each variable of a step's chips while one runs that step."""
        if not 0 <= step < self.length:
            return Counter()
        own, chips = self._places[step].stage or 0, self._places[step].chips
        is_copy = step in self._stages[own][1]
        if (own, is_copy, chips) not in self._others:
            # Each other micro-batch holds what is alive from before one step until another, or later.
            others = [(stage, *steps) for stage, steps in self._stages.items() if stage != own]
            if is_copy:
                befores, untils = [copies.stop for *_, copies in others], [copies.start for *_, copies in others]
            else:
                befores = untils = [work.stop if stage > own else work.start for stage, work, _ in others]
            most = self._schedule.placement.micro_batches - 1
            self._others[own, is_copy, chips] = +Counter(
                {
                    variable: min(most, bisect.bisect(untils, last) - bisect.bisect(befores, first))
                    for chip in chips
                    for variable, first, last in self._lasting[chip]
                }
            )
        return self._others[own, is_copy, chips]

    @cached_property
    def _lasting(self) -> dict[int, list[tuple[Variable, int, int]]]:
        """By chip, the micro-batches' variables that outlive the work of one stage, with their lifetimes."""
        found = defaultdict(list)
        for variable in self._schedule.placement.in_flight:
            first, last = self._schedule.lifetimes[variable]
            if first >= 0 and last >= self._stages[self._places[first].stage or 0][0].stop:
                found[self._schedule.placement.home(variable)].append((variable, first, last))
        return found
