"""Copies what a task reads from another chip, into a variable that is mapped alike on its own."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ipusim.graph.mappings import bytes_by_tile
from ipusim.graph.tile_graph import Block, Place, Task, TileGraph
from ipusim.ir.operators import Origin
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import Formula
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.views import Variable, View
from ipusim.scheduler.passes.twins import twin, with_twins
from ipusim.scheduler.schedule import Exchange


def copy_vertices(source: Variable, destination: Variable, boxes: Boxes) -> Vertices:
    kernel = Map(Formula.trace(lambda x: x, source.dtype))
    return Vertices(kernel, source.shape, boxes, (View.of(source),), (View.of(destination),))


def link_exchange(vertices: Sequence[Vertices], tiles: int) -> Exchange:
    """Each tile of one chip sends its shards to the same tile of the other."""
    needs = {each.inputs[0].variables[0]: each.boxes for each in vertices}
    none = np.zeros(tiles, np.int64)
    moved = sum((bytes_by_tile(table, variable, tiles) for variable, table in needs.items()), none)
    return Exchange(needs, np.concatenate([none, moved]), np.concatenate([moved, none]))


class Linker:
    """Adds the copies to `homes`. A constant is not sent: each chip that reads it holds a duplicate."""

    def __init__(self, graph: TileGraph, chips: int, tasks: list[Task], homes: dict[Variable, int]) -> None:
        self._chips = chips
        self._graph, self._tasks, self._homes = graph, tasks, homes
        self.originals: dict[Variable, Variable] = {}
        self._changing = {variable for task in tasks for variable in task.writes}
        self._flags = {flag for task in tasks for flag in task.flags}
        self._duplicates: dict[tuple[Variable, int], Variable] = {}
        #: By the task that they go before, and where they run: pairs of a variable and its copy.
        self._links: dict[int, dict[tuple[Place, tuple[Block, ...]], dict[Variable, Variable]]] = defaultdict(dict)
        self._positions: dict[object, list[int]] = defaultdict(list)
        for position, task in enumerate(tasks):
            self._positions[task.blocks].append(position)
            self._positions[task.place.stage].append(position)

    def linked(self) -> list[Task]:
        written: dict[Variable, int] = {}
        copies: dict[object, Variable] = {}
        tasks = []
        for position, task in enumerate(self._tasks):
            chip, twins, wanted = task.place.chip, {}, defaultdict(list)
            for variable in dict.fromkeys(task.reads):
                if self._homes[variable] == chip or variable in self._flags:
                    continue
                if variable in self._graph.resident and variable not in self._changing:
                    twins[variable] = self._duplicate(variable, chip)
                    continue
                key = variable, written.get(variable), chip, task.blocks, task.place.stage is None
                if key not in copies:
                    copies[key] = self._twin(variable, chip)
                    wanted[self._homes[variable]].append(variable)
                twins[variable] = copies[key]
            for sender, variables in wanted.items():
                ready = max(written.get(variable, -1) for variable in variables) + 1
                self._link(*self._moment(task, sender, ready)).update({v: twins[v] for v in variables})
            tasks.append(with_twins(task, twins))
            written.update(dict.fromkeys(task.writes, position))
            for flag in self._flags & task.writes.keys():
                self._tell_all(flag, task, position + 1)
        return [
            each
            for position in range(len(tasks) + 1)
            for each in self._before(position) + tasks[position : position + 1]
        ]

    def _moment(self, reader: Task, sender: int, ready: int) -> tuple[int, Place, tuple[Block, ...]]:
        """Both chips take part in a copy. The sooner it is done, the longer they can then work apart; but in a
        pipeline, which keeps both busy, it waits for the end of the stage before the reader's.
        """
        place = replace(reader.place, sender=sender)
        if place.stage:
            return self._positions[place.stage][0], replace(place, stage=place.stage - 1), ()
        peers = self._positions[reader.blocks]
        if place.stage is None:
            ready = max(ready, self._positions[None][0])
        return peers[bisect.bisect_left(peers, ready)], place, reader.blocks

    def _tell_all(self, flag: Variable, writer: Task, position: int) -> None:
        """Every tile must take the same path."""
        for chip in range(self._chips):
            if chip != writer.place.chip:
                self._link(position, Place(chip, writer.place.chip), writer.blocks)[flag] = self._duplicate(flag, chip)

    def _link(self, position: int, place: Place, blocks: tuple[Block, ...]) -> dict[Variable, Variable]:
        return self._links[position].setdefault((place, blocks), {})

    def _twin(self, variable: Variable, chip: int) -> Variable:
        new = twin(self._graph, variable)
        self._homes[new] = chip
        return new

    def _duplicate(self, variable: Variable, chip: int) -> Variable:
        if (variable, chip) not in self._duplicates:
            self._duplicates[variable, chip] = new = self._twin(variable, chip)
            self.originals[new] = variable
        return self._duplicates[variable, chip]

    def _before(self, position: int) -> list[Task]:
        tasks = []
        for (place, blocks), pairs in self._links.get(position, {}).items():
            origin = Origin(f"chip {place.sender} to {place.chip}", "LinkCopy", -1)
            vertices = tuple(copy_vertices(old, new, self._graph.mappings.of(old)) for old, new in pairs.items())
            writes = dict.fromkeys(pairs.values(), True)
            tasks.append(Task("link copy", ((origin, 1.0),), vertices, blocks, writes, place))
        return tasks
