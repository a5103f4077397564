"""Copies what a task reads from another chip, into a variable that is mapped alike on its own."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ipusim.graph.mappings import bytes_by_tile
from ipusim.graph.tile_graph import Block, Place, Task, TileGraph
from ipusim.ir.operators import Origin, Pass
from ipusim.kernels.elementwise import copy_vertices
from ipusim.kernels.vertices import Vertices
from ipusim.layout.regions import disjoint
from ipusim.layout.views import Part, Variable, View
from ipusim.scheduler.exchange import needs_of
from ipusim.scheduler.passes.twins import are_less, in_copy, piece_of, twin, with_parts
from ipusim.scheduler.schedule import Exchange


def link_exchange(vertices: Sequence[Vertices], tiles: int) -> Exchange:
    """Each tile of one chip sends its shards to the same tile of the other."""
    needs = needs_of(read for each in vertices for read in each.reads(each.boxes))
    none = np.zeros(tiles, np.int64)
    moved = sum((bytes_by_tile(disjoint(table), variable, tiles) for variable, table in needs.items()), none)
    return Exchange(needs, np.concatenate([none, moved]), np.concatenate([moved, none]), int(moved.sum()))


class Linker:
    """Adds the copies to `homes`. A constant is not sent: each chip that reads it holds a duplicate.

    Where a chip reads only some slices of a variable, just those cross.
    """

    def __init__(self, graph: TileGraph, chips: int, tasks: list[Task], homes: dict[Variable, int]) -> None:
        self._chips = chips
        self._graph, self._tasks, self._homes = graph, tasks, homes
        self.originals: dict[Variable, Variable] = {}
        self._changing = {variable for task in tasks for variable in task.writes}
        self._flags = {flag for task in tasks for flag in task.flags}
        self._duplicates: dict[tuple[Variable, int], Variable] = {}
        #: By the task that they go before, and where they run: pairs of what crosses and its copy.
        self._links: dict[int, dict[tuple[Place, tuple[Block, ...]], dict[View, Variable]]] = defaultdict(dict)
        #: The pass of the first task that each of those copies serves.
        self._passes: dict[tuple[int, Place], Pass] = {}
        self._positions: dict[object, list[int]] = defaultdict(list)
        for position, task in enumerate(tasks):
            self._positions[task.blocks].append(position)
            self._positions[task.place.stage].append(position)

    def linked(self) -> list[Task]:
        written: dict[Variable, int] = {}
        copies: dict[tuple[Hashable, View], Variable] = {}
        tasks, sliced = [], self._sliced()
        for position, task in enumerate(self._tasks):
            chip, parts = task.place.chip, {}
            wanted: dict[int, dict[View, Variable]] = defaultdict(dict)
            for variable, part in self._foreign_parts(task):
                if variable in self._graph.resident and variable not in self._changing:
                    parts[part] = Part(self._duplicate(variable, chip), part.steps)
                    continue
                key = _version(task, variable, written)
                piece = piece_of(part) if key in sliced else View.of(variable)
                if (key, piece) not in copies:
                    copies[key, piece] = wanted[self._homes[variable]][piece] = self._twin(piece, chip)
                parts[part] = in_copy(part, piece, copies[key, piece])
            for sender, pairs in wanted.items():
                ready = max(written.get(piece.variables[0], -1) for piece in pairs) + 1
                self._link(task, *self._moment(task, sender, ready)).update(pairs)
            tasks.append(with_parts(task, parts) if parts else task)
            written.update(dict.fromkeys(task.writes, position))
            for flag in self._flags & task.writes.keys():
                self._tell_all(flag, task, position + 1)
        return [
            each
            for position in range(len(tasks) + 1)
            for each in self._before(position) + tasks[position : position + 1]
        ]

    def _foreign_parts(self, task: Task) -> Iterator[tuple[Variable, Part]]:
        for part in (part for each in task.vertices for view in each.inputs for part in view.parts):
            source = part.source
            if isinstance(source, Variable) and self._homes[source] != task.place.chip and source not in self._flags:
                yield source, part

    def _sliced(self) -> set[Hashable]:
        """The versions of variables whose slices on a chip come to less than the whole."""
        written: dict[Variable, int] = {}
        pieces: dict[tuple[Hashable, Variable], set[View]] = defaultdict(set)
        for position, task in enumerate(self._tasks):
            for variable, part in self._foreign_parts(task):
                pieces[_version(task, variable, written), variable].add(piece_of(part))
            written.update(dict.fromkeys(task.writes, position))
        return {key for (key, variable), views in pieces.items() if are_less(views, variable)}

    def _moment(self, reader: Task, sender: int, ready: int) -> tuple[int, Place, tuple[Block, ...]]:
        """Both chips take part in a copy. The sooner it is done, the longer they can then work apart; but in a
        pipeline, which keeps both busy, it waits for the end of the stage before the reader's.
        """
        place = Place(reader.place.chip, sender, reader.place.stage)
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
                pairs = self._link(writer, position, Place(chip, writer.place.chip), writer.blocks)
                pairs[View.of(flag)] = self._duplicate(flag, chip)

    def _link(self, served: Task, position: int, place: Place, blocks: tuple[Block, ...]) -> dict[View, Variable]:
        self._passes.setdefault((position, place), served.shares[-1][0].pass_name)
        return self._links[position].setdefault((place, blocks), {})

    def _twin(self, piece: View, chip: int, *, is_offchip: bool = False) -> Variable:
        new = twin(self._graph, piece, is_offchip=is_offchip)
        self._homes[new] = chip
        return new

    def _duplicate(self, variable: Variable, chip: int) -> Variable:
        if (variable, chip) not in self._duplicates:
            self._duplicates[variable, chip] = new = self._twin(View.of(variable), chip, is_offchip=variable.is_offchip)
            self.originals[new] = variable
        return self._duplicates[variable, chip]

    def _before(self, position: int) -> list[Task]:
        tasks = []
        for (place, blocks), pairs in self._links.get(position, {}).items():
            name, pass_name = f"chip {place.sender} to {place.chip}", self._passes[position, place]
            origin = Origin(name, "LinkCopy", -1, pass_name=pass_name, owner="copies between chips")
            vertices = tuple(
                copy_vertices(old, View.of(new), self._graph.mappings.of(new)) for old, new in pairs.items()
            )
            writes = dict.fromkeys(pairs.values(), True)
            tasks.append(Task("link copy", ((origin, 1.0),), vertices, blocks, writes, place))
        return tasks


def _version(reader: Task, variable: Variable, written: Mapping[Variable, int]) -> Hashable:
    """Equal for the reads of a variable that one copy can serve."""
    return variable, written.get(variable), reader.place.chip, reader.blocks, reader.place.stage is None
