"""Streaming: a node gets copies on the tiles of what lies in off-chip memory, and what it writes goes back.

Lookups and updates of rows are left as they are. They move just their rows.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace

from ipusim.dtypes import device_bytes
from ipusim.graph.instructions import Branch, Loop
from ipusim.graph.tile_graph import Block, Place, Task, TileGraph
from ipusim.kernels.elementwise import copy_vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import blocked, ceil_div
from ipusim.layout.regions import covered, stack
from ipusim.layout.views import Part, Variable, View
from ipusim.scheduler.offchip import IoTiles, rows_moved
from ipusim.scheduler.passes.twins import are_less, in_copy, piece_of, twin, with_parts

#: Pairs of a source and its destination.
_Copies = list[tuple[View, View]]


class Streamer:
    """It adds the variables that it makes to `homes`."""

    def __init__(self, graph: TileGraph, tasks: list[Task], homes: dict[Variable, int], io: IoTiles) -> None:
        self._graph, self._tasks, self._homes, self._io = graph, list(tasks), homes, io
        self._before: dict[int, list[Task]] = defaultdict(list)
        self._after: dict[int, list[Task]] = defaultdict(list)
        #: For each chip, the place and position of its last loads; and for each variable, its last writer.
        self._loaded: dict[int, tuple[Hashable, int]] = {}
        self._written: dict[Variable, int] = {}

    def streamed(self) -> list[list[Task]]:
        """Each task, with the transfers that come just before and after it."""
        if any(variable.is_offchip for variable in self._graph.resident):
            for run, blocks in list(self._runs()):
                self._stream(run, blocks)
                self._written.update({variable: run[-1] for n in run for variable in self._tasks[n].writes})
        return [[*self._before[n], task, *self._after[n]] for n, task in enumerate(self._tasks)]

    def _runs(self) -> Iterator[tuple[list[int], tuple[Block, ...]]]:
        """The tasks of each node, with the blocks around them. A node's own loop does not count as one."""
        nodes: dict[Block, set[Hashable]] = defaultdict(set)
        keys: list[Hashable] = []
        for position, task in enumerate(self._tasks):
            is_alone = any(rows_moved(each) for each in task.vertices)
            keys.append((task.shares[-1][0].number, task.place.chips, task.place.stage, is_alone and position + 1))
            for block in task.blocks:
                nodes[block].add(keys[-1])

        def around(position: int) -> tuple[Block, ...]:
            blocks = self._tasks[position].blocks
            return tuple(itertools.takewhile(lambda b: len(nodes[b]) > 1 or not isinstance(b.nest, Loop), blocks))

        for (_, blocks), run in itertools.groupby(range(len(keys)), lambda n: (keys[n], around(n))):
            yield list(run), blocks

    def _stream(self, run: Sequence[int], blocks: tuple[Block, ...]) -> None:
        tasks = [self._tasks[position] for position in run]
        used: dict[Variable, dict[Part, None]] = defaultdict(dict)
        for part in (part for task in tasks for part in _offchip_parts(task)):
            assert isinstance(part.source, Variable)
            used[part.source][part] = None
        if not used:
            return
        copies: dict[View, Variable] = {}
        moved: dict[Part, Part] = {}
        changed = {variable for task in tasks for variable in task.writes}
        for variable, parts in used.items():
            pieces = set(map(piece_of, parts))
            is_sliced = are_less(pieces, variable) and (variable not in changed or _are_apart(pieces))
            for part in parts:
                if (piece := piece_of(part) if is_sliced else View.of(variable)) not in copies:
                    copies[piece] = twin(self._graph, piece)
                    self._homes[copies[piece]] = self._homes.get(variable, 0)
                moved[part] = in_copy(part, piece, copies[piece])
        tasks = [_on_copies(task, moved) for task in tasks]
        self._tasks[run[0] : run[-1] + 1] = tasks

        place = Place(self._homes[next(iter(copies.values()))], stage=tasks[0].place.stage)
        like = replace(tasks[0], shares=tasks[0].shares[-1:], blocks=blocks, place=place)
        if loads := [(piece, View.of(copy)) for piece, copy in copies.items() if _is_read(copy, tasks, len(blocks))]:
            self._load(run[0], like, loads)
        written = {variable for task in tasks for variable in task.writes}
        if stores := [(View.of(copy), piece) for piece, copy in copies.items() if copy in written]:
            self._after[run[-1]].append(self._transfer(like, "store", stores))
            self._written.update({piece.variables[0]: run[-1] for _, piece in stores})

    def _load(self, position: int, like: Task, loads: _Copies) -> None:
        """As much as the I/O tiles can hold is fetched while earlier nodes compute, and then handed over."""
        fetched, handed, direct = [], [], []
        free = self._io.fetch_bytes if all(isinstance(block.nest, Branch) for block in like.blocks) else 0
        for pair in loads:
            source, destination = (view.reshape(tuple(n for n in view.shape if n > 1) or (1,)) for view in pair)
            length, element_bytes = source.shape[0], device_bytes(source.storage)
            if rows := min(free // element_bytes * self._io.tiles // (source.size // length), length):
                buffer = self._buffer(ahead := source.slice(0, range(rows)))
                fetched.append((ahead, buffer))
                handed.append((buffer, destination.slice(0, range(rows))))
                free -= ceil_div(ahead.size, self._io.tiles) * element_bytes
            if rows < length:
                direct.append((source.slice(0, range(rows, length)), destination.slice(0, range(rows, length))))
        here = like.place, like.blocks
        last_place, last_position = self._loaded.get(like.place.chip, (None, position))
        if fetched:
            # It goes before the last node's stores, which would hold it up, unless it needs them.
            start = last_position if last_place == here else position
            is_stale = any(self._written.get(source.variables[0], -1) >= start for source, _ in fetched)
            background = replace(like, place=replace(like.place, is_background=True))
            self._before[position if is_stale else start].append(self._transfer(background, "fetch", fetched))
        self._loaded[like.place.chip] = here, position
        for name, copies in (("hand over", handed), ("load", direct)):
            self._before[position] += [self._transfer(like, name, copies)] if copies else []

    def _buffer(self, view: View) -> View:
        """A variable for a copy of the view, on the I/O tiles."""
        source = view.variables[0]
        buffer = replace(source, index=next(self._graph.numbers), shape=view.shape, is_offchip=False)
        table = blocked((view.size,), (ceil_div(view.size, self._io.tiles),))
        self._graph.mappings.fix(buffer, table.relabel(table.label + self._graph.target.tiles - self._io.tiles))
        self._homes[buffer] = self._homes.get(source, 0)
        return View.of(buffer)

    def _transfer(self, like: Task, name: str, copies: _Copies) -> Task:
        node, word = like.shares[0][0], "store" if name == "store" else "load"
        origin = node.further(f"{node.name}.{word}", f"Offchip{word.title()}")
        vertices = tuple(copy_vertices(old, new, self._graph.mappings.of_view(new)) for old, new in copies)
        # A copy that comes in two steps counts as whole from the first, since nothing reads it in between.
        writes = {new.variables[0]: name != "store" or new.whole is not None for _, new in copies}
        return replace(like, name=name, shares=((origin, 1.0),), vertices=vertices, writes=writes)


def _offchip_parts(task: Task) -> Iterator[Part]:
    for each in task.vertices:
        views = (*each.inputs, *each.outputs)
        if rows_moved(each):
            views = tuple(view for view in views if view != each.inputs[0])
        yield from (p for view in views for p in view.parts if isinstance(p.source, Variable) and p.source.is_offchip)


def _are_apart(pieces: Collection[View]) -> bool:
    """Whether these pieces of one variable have no element in common."""
    if len(pieces) == 1:
        return True
    tables = [table for piece in pieces for _, table in piece.pull_variables(Boxes.whole(piece.shape))]
    return covered(stack(tables)) == sum(piece.size for piece in pieces)


def _on_copies(task: Task, moved: dict[Part, Part]) -> Task:
    new, gone = with_parts(task, moved), {part.source for part in moved}
    writes = {variable: is_whole for variable, is_whole in task.writes.items() if variable not in gone}
    for view in (view for each in new.vertices for view in each.outputs):
        writes |= {variable: view.whole == variable for variable in view.variables if variable not in writes}
    return replace(new, writes=writes)


def _is_read(copy: Variable, tasks: Sequence[Task], depth: int) -> bool:
    """Whether any of its old elements count."""
    first = next(task for task in tasks if copy in task.writes or copy in task.reads)
    is_sure = all(isinstance(block.nest, Loop) for block in first.blocks[depth:])
    return copy in first.reads or not (first.writes[copy] and is_sure)
