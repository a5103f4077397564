"""Recomputation: the forward pass keeps a few checkpoints, and the backward pass computes the rest again from them."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ipusim.deployment import Deployment
from ipusim.graph.tile_graph import Task, TileGraph, outermost
from ipusim.kernels.elementwise import copy_vertices
from ipusim.kernels.generate import Generate
from ipusim.layout.views import Variable, View
from ipusim.scheduler.passes.twins import twin, with_twins


class Recomputer:
    """The first `forward` tasks are the forward pass. It adds the variables that it makes to `homes`."""

    def __init__(
        self, graph: TileGraph, deployment: Deployment, tasks: list[Task], forward: int, homes: dict[Variable, int]
    ) -> None:
        self._deployment = deployment
        self._graph, self._tasks, self._forward, self._homes = graph, tasks, forward, homes
        self._readers: dict[Variable, list[int]] = defaultdict(list)
        self._writers: dict[Variable, list[int]] = defaultdict(list)
        for position, task in enumerate(tasks):
            for variable in task.reads:
                self._readers[variable].append(position)
            for variable in task.writes:
                self._writers[variable].append(position)
        self._results = {variable for view in graph.outputs.values() for variable in view.variables}

    def tasks(self) -> tuple[list[Task], int]:
        """The tasks with the repeated ones among them, and how many the forward pass now has."""
        starts = {position: group[0] for group in outermost(self._tasks) for position in group}
        twins: dict[Variable, Variable] = {}
        before: dict[int, list[Task]] = defaultdict(list)
        snapshots: dict[int, list[Task]] = defaultdict(list)
        for segment in (segment for chip in range(self._deployment.chips) for segment in self._segments(chip)):
            if again := self._needed(segment):
                written = [variable for position in again for variable in self._tasks[position].writes]
                first_use = min(reader for v in written for reader in self._readers[v] if reader >= self._forward)
                twins |= {variable: self._twin(variable) for variable in written}
                for position in again:
                    task = self._tasks[position]
                    counts = {counter: self._twin(counter) for counter in _counters(task)}
                    snapshots[position] += [self._snapshot(task, *pair) for pair in counts.items()]
                    before[starts[first_use]].append(_named_again(with_twins(task, twins | counts)))
        rest = range(self._forward, len(self._tasks))
        backward = [each for position in rest for each in (*before[position], with_twins(self._tasks[position], twins))]
        forward = [each for position in range(self._forward) for each in (*snapshots[position], self._tasks[position])]
        return forward + backward, len(forward)

    def _twin(self, variable: Variable) -> Variable:
        new = twin(self._graph, variable)
        self._homes[new] = self._homes[variable]
        return new

    def _snapshot(self, draw: Task, counter: Variable, copy: Variable) -> Task:
        vertices = copy_vertices(View.of(counter), View.of(copy), self._graph.mappings.of(counter))
        return replace(draw, name="keep seed", shares=draw.shares[-1:], vertices=(vertices,), writes={copy: True})

    def _last_forward_reader(self, variable: Variable) -> int:
        return max((reader for reader in self._readers[variable] if reader < self._forward), default=-1)

    def _is_stashed(self, variable: Variable) -> bool:
        return any(reader >= self._forward for reader in self._readers[variable])

    def _segments(self, chip: int) -> Iterator[list[int]]:
        """Cuts a chip's forward pass where little crosses. The checkpoints and one segment then take about as much."""
        own = [position for position in range(self._forward) if self._tasks[position].place.chip == chip]
        stash_bytes, crossing_bytes = np.zeros((2, len(own) + 2))
        for number, position in enumerate(own):
            for variable in self._tasks[position].writes:
                size_bytes = variable.chip_bytes
                stash_bytes[number + 1] += size_bytes * self._is_stashed(variable)
                crossing_bytes[number + 1] += size_bytes
                crossing_bytes[max(bisect.bisect(own, self._last_forward_reader(variable)), number + 1)] -= size_bytes
        stash_bytes, crossing_bytes = np.cumsum(stash_bytes[:-1]), np.cumsum(crossing_bytes[:-1])
        if not stash_bytes[-1]:
            return
        waiting = self._deployment.waiting(chip)
        segment_bytes = math.sqrt(stash_bytes[-1] * np.quantile(crossing_bytes, 0.25) * waiting)
        start = 0
        while stash_bytes[-1] - stash_bytes[start] > 1.5 * segment_bytes:
            low, high = np.searchsorted(
                stash_bytes, stash_bytes[start] + np.array([0.5, 1.25]) * segment_bytes, "right"
            )
            # Of equally narrow places, the last.
            stop = int(high - crossing_bytes[low : high + 1][::-1].argmin())
            yield own[start:stop]
            start = stop
        # With nothing in between, the last segment would be computed again as soon as it had been.
        if waiting > 1:
            yield own[start:]

    def _needed(self, segment: list[int]) -> list[int]:
        """The tasks that compute again what the backward pass reads of a segment."""
        members = set(segment)
        uses = (
            reader
            for each in segment
            for v in self._tasks[each].writes
            for reader in self._readers[v]
            if reader >= self._forward
        )
        latest, wanted, found = max(uses, default=0), set(), []
        for position in reversed(segment):
            task = self._tasks[position]
            is_read = any(variable in wanted or self._is_stashed(variable) for variable in task.writes)
            if is_read and self._can_repeat(position, members, latest):
                found.append(position)
                wanted.update(task.reads)
        return found[::-1]

    def _can_repeat(self, position: int, segment: Collection[int], until: int) -> bool:
        """Its results must be no checkpoints, and what it reads must still be the same."""
        task = self._tasks[position]
        is_local = all(
            self._writers[v] == [position]
            and v not in self._graph.resident
            and v not in self._results
            and all(reader in segment or reader >= self._forward for reader in self._readers[v])
            for v in task.writes
        )
        reads = set(task.reads) - set(_counters(task))
        is_stable = not any(position <= writer <= until for v in reads for writer in self._writers[v])
        return is_local and is_stable and not task.blocks


def _counters(task: Task) -> list[Variable]:
    """What a draw of random numbers follows from. With a copy of that, the same numbers can be drawn again."""
    return task.reads if isinstance(task.vertices[0].kernel, Generate) else []


def _named_again(task: Task) -> Task:
    shares = ((o.renamed(".recompute", "Recompute", "recompute"), weight) for o, weight in task.shares)
    return replace(task, shares=tuple(shares))
