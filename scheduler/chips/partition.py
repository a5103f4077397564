"""Cuts the row of units into one run for each chip: the most even in cycles, of those that fit."""

import functools
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from ipusim.deployment import Deployment
from ipusim.dtypes import Array, Ints
from ipusim.graph.tile_graph import Task, TileGraph
from ipusim.layout.views import Variable
from ipusim.scheduler.chips.units import Units, owners
from ipusim.scheduler.costs.memory import own_code, shared_code_bytes, tile_bytes
from ipusim.scheduler.costs.pricing import step_cycles
from ipusim.scheduler.schedule import Schedule

_MAX_CUTS = 1024
# Summing this power of the chips' cycles comes close to taking their maximum, and still evens out the others.
_POWER = 6
_FIRST_RAISE, _LIMIT_RESOLUTION = 0.03, 1.01


@dataclass(frozen=True)
class _Load:
    """What the units between two possible cuts ask of a chip. The arrays have a figure for each tile."""

    #: Weights and code, which a chip holds once however many of its units use them.
    shared: dict[Variable | int, Array]
    #: What stays to the end of the run.
    fixed_bytes: Ints
    #: What waits for the backward pass.
    stash_bytes: Ints


class Partitioner:
    """Works from the schedule that the program has on one chip, before in-placing.

    `streamed` has each of the tasks with its transfers to and from off-chip memory. The schedule is of those.
    """

    def __init__(
        self,
        graph: TileGraph,
        deployment: Deployment,
        tasks: list[Task],
        streamed: list[list[Task]],
        units: Units,
        schedule: Schedule,
    ) -> None:
        self._deployment = deployment
        self._chips, self._has_backward = deployment.chips, units.forward < len(tasks)
        found, homes = owners(tasks, units.of_task, len(units.pins) - 1, graph)
        sources = [position for position, own in enumerate(streamed) for _ in own]
        unit_of, tasks = [found[position][0] for position in sources], [task for own in streamed for task in own]
        units = Units(bisect_left(sources, units.forward), tuple(units.of_task[n] for n in sources), units.pins)
        self._graph, self._units, self._schedule = graph, units, schedule
        crossing_bytes = self._crossing_bytes(tasks)
        self._cuts = self._possible_cuts(crossing_bytes, homes)
        run_of = (np.searchsorted(self._cuts, range(len(units.pins)), side="right") - 1).tolist()

        target = graph.target
        link_cycles = (crossing_bytes / target.link.bytes_per_second + target.link.latency_seconds) * target.clock_hz
        self._link_cycles = (link_cycles + target.link.sync_cycles)[self._cuts] * (1 + self._has_backward)
        self._link_cycles[[0, -1]] = 0
        runs = [run_of[unit] for unit in unit_of]
        self._backward_end = max(position for position, unit in enumerate(units.of_task) if unit is not None)
        cycles = np.array(step_cycles(schedule), float)
        cycles[self._backward_end + 1 :] /= deployment.micro_batches  # What follows runs once for all of them.
        self._cycles_before = np.cumsum([0, *np.bincount(runs, cycles, len(self._cuts) - 1)])
        self._loads, self._passing_bytes = self._memory(tasks, runs, {v: run_of[at] for v, at in homes.items()})

    def chips_of_units(self, limit_bytes: float) -> tuple[list[int], float]:
        """Each unit's chip, and the limit that they keep: the one given, or else about the lowest that can be kept."""
        found = self._best(limit_bytes)
        low, high = limit_bytes, limit_bytes if found else np.inf
        while found is None or high > low * _LIMIT_RESOLUTION:
            middle = min(low + 2 * (low - limit_bytes) + _FIRST_RAISE * limit_bytes, (low + high) / 2)
            if better := self._best(middle):
                found, high = better, middle
            else:
                low = middle
        self._ends = found
        chips = np.repeat(range(self._chips), np.diff(self._cuts[found])).tolist()
        return [chip if pin is None else pin for chip, pin in zip(chips, self._units.pins, strict=True)], high

    def correct(self, peak_bytes: Ints) -> None:
        """Takes what each chip proved to need. Where that is too much, its units are taken to need more from now on."""
        for chip in np.flatnonzero(peak_bytes > self._schedule.target.tile_memory_bytes).tolist():
            runs = slice(self._ends[chip], self._ends[chip + 1])
            if loads := self._loads[runs]:
                shared = {item: size_bytes for load in loads for item, size_bytes in load.shared.items()}
                own = (load.fixed_bytes + self._stashes(chip) * load.stash_bytes for load in loads)
                estimated_bytes = np.max(sum([*own, *shared.values()], self._passing_bytes[runs].max(axis=0)))
                self._passing_bytes[runs] += max(int(peak_bytes[chip] - estimated_bytes), 0)

    def _crossing_bytes(self, tasks: list[Task]) -> Array:
        """For each border between units, what the forward pass carries over it."""
        first: dict[Variable, int] = {}
        last: dict[Variable, int] = {}
        forward = tasks[: self._units.forward]
        changing = {variable for task in forward for variable in task.writes}
        for task, unit in zip(forward, self._units.of_task, strict=False):
            for variable in (*task.reads, *task.writes):
                if variable in self._schedule.lifetimes or variable in changing:
                    first.setdefault(variable, unit or 0)
                    last[variable] = unit or 0
        changes = np.zeros(len(self._units.pins) + 1)
        for variable, unit in first.items():
            changes[unit + 1] += variable.chip_bytes
            changes[last[variable] + 1] -= variable.chip_bytes
        return np.cumsum(changes)

    def _possible_cuts(self, crossing_bytes: Array, homes: dict[Variable, int]) -> Ints:
        """Every border or, in a long row, the narrowest of each stretch and those around large weights and pins."""
        pins, target = self._units.pins, self._graph.target
        stretches = np.array_split(np.arange(len(pins)), min(_MAX_CUTS, len(pins)))
        cuts = {0, len(pins), *(int(each[crossing_bytes[each].argmin()]) for each in stretches)}
        large_bytes = target.memory_bytes / 32
        large = {unit for variable, unit in homes.items() if variable.chip_bytes > large_bytes}
        pinned = {unit for unit in range(1, len(pins)) if pins[unit] != pins[unit - 1]}
        return np.array(sorted(cuts | pinned | large | {unit + 1 for unit in large}))

    def _memory(self, tasks: list[Task], runs: list[int], homes: dict[Variable, int]) -> tuple[list[_Load], Ints]:
        """Each run's load, and the most that its steps hold besides."""
        schedule, count, forward = self._schedule, len(self._cuts) - 1, self._units.forward
        parts = self._deployment.micro_batches
        fixed, stash, passing = np.zeros((3, count, schedule.target.tiles), np.int64)
        backward_end, starting, ending = self._backward_end, defaultdict(list), defaultdict(list)
        for variable, (first, last) in schedule.lifetimes.items():
            if first <= backward_end < last or first < forward <= last:
                (fixed if last > backward_end else stash)[homes.get(variable, 0)] += tile_bytes(schedule, variable)
            else:
                starting[max(first, 0)].append(variable)
                ending[last].append(variable)
        live, steps = np.zeros(schedule.target.tiles, np.int64), defaultdict(list)
        shared: dict[int, dict[Variable | int, Array]] = defaultdict(dict)
        for position, (task, step, run) in enumerate(zip(tasks, schedule.steps, runs, strict=True)):
            live += sum(tile_bytes(schedule, variable) for variable in starting[position])
            np.maximum(passing[run], live + step.buffer_bytes, out=passing[run])
            live -= sum(tile_bytes(schedule, variable) for variable in ending[position])
            resident = (v for v in (*task.reads, *task.writes) if v not in schedule.lifetimes)
            shared[run].update(
                {v: tile_bytes(schedule, v) * (parts if v in self._graph.per_part else 1) for v in resident}
            )
            steps[run].append(step)
        for run, own in steps.items():
            shared[run].update(own_code(schedule.target, own).items())
        passing += shared_code_bytes(schedule.target, schedule.steps).astype(np.int64)
        return [_Load(shared[run], fixed[run], stash[run]) for run in range(count)], passing

    def _stashes(self, chip: int) -> float:
        return self._deployment.stashes(chip) if self._has_backward else 1

    def _reach(self, limit_bytes: float, stashes: float) -> Ints:
        """For each cut, the furthest one up to which the units fit on a chip."""
        held, users = np.zeros(self._schedule.target.tiles), Counter[Variable | int]()
        most_passing = self._passing_bytes.max(axis=1)

        def change(run: int, sign: int) -> None:
            load = self._loads[run]
            held[:] += sign * (load.fixed_bytes + stashes * load.stash_bytes)
            for item, size_bytes in load.shared.items():
                if users[item] == (sign < 0):
                    held[:] += sign * size_bytes
                users[item] += sign

        def fits(start: int, stop: int) -> bool:
            doubtful = start + np.flatnonzero(most_passing[start:stop] > limit_bytes - held.max())
            return not len(doubtful) or bool((held + self._passing_bytes[doubtful].max(axis=0)).max() <= limit_bytes)

        reach, start = np.full(len(self._cuts), len(self._loads)), 0
        for run in range(len(self._loads)):
            change(run, 1)
            while start <= run and not fits(start, run + 1):
                reach[start] = run
                change(start, -1)
                start += 1
        return reach

    def _best(self, limit_bytes: float) -> list[int] | None:
        """Where each chip's run starts, and where the last ends, as positions among the cuts."""
        reach = functools.cache(functools.partial(self._reach, limit_bytes))
        reaches, cuts = [reach(self._stashes(chip)) for chip in range(self._chips)], np.arange(len(self._cuts))
        # A row for each stop, with the starts from which a run can get there.
        stop, longest = cuts[:, None], max(int((each - cuts).max()) for each in reaches)
        start = np.maximum(stop + np.arange(-longest, 1), 0)
        until, since = self._link_cycles + self._cycles_before, self._link_cycles - self._cycles_before
        # Leaving a chip idle costs as much as giving one all the work.
        costs = np.where(start == stop, 1, (until[stop] + since[start]) / (until.max() + since.max() + 1)) ** _POWER
        lowest, highest = self._pinned_ends()
        best, choices = np.where(cuts == 0, 0.0, np.inf), []
        for chip in range(self._chips):
            totals = np.where(stop <= reaches[chip][start], best[start] + costs, np.inf)
            chosen = totals.argmin(axis=1)
            best = np.where((lowest[chip] <= cuts) & (cuts <= highest[chip]), totals[cuts, chosen], np.inf)
            choices.append(start[cuts, chosen])
        if best[-1] == np.inf:
            return None
        ends = [len(self._cuts) - 1]
        for choice in reversed(choices):
            ends.append(int(choice[ends[-1]]))
        return ends[::-1]

    def _pinned_ends(self) -> tuple[Ints, Ints]:
        """The earliest and the latest cut at which each chip's run may end. A pin that leads back is only a detour."""
        lowest, highest = np.zeros(self._chips, np.int64), np.full(self._chips, len(self._loads))
        latest = 0
        for run, unit in enumerate(self._cuts[:-1]):
            if (pin := self._units.pins[unit]) is not None and pin >= latest:
                latest, lowest[pin:] = pin, run + 1
                highest[:pin] = np.minimum(highest[:pin], run)
        return lowest, highest
