"""Counts the cycles of the steps whose vertices say what they took."""

import array
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ipusim.dtypes import Array
from ipusim.kernels.vertices import Load, Vertices, by_worker, load_of, phase_cycles
from ipusim.layout.boxes import Boxes, ranges
from ipusim.layout.views import Variable
from ipusim.scheduler.costs.counts import Count
from ipusim.targets import Target

_FLOAT64 = np.dtype(np.float64)


def counter(vertices: Vertices, number: int) -> Variable:
    """Where the `number`th vertices of a step leave their cycles. It is the simulator's, and takes no tile's memory.

    Its name tells it from the counters of other steps, of which a group may hold more or fewer elements.
    """
    return Variable(-3 - number, f"(cycles of {vertices.boxes.digest.hex()})", vertices.shape, _FLOAT64, _FLOAT64)


def counter_layout(vertices: Vertices, tiles: range) -> Boxes:
    """The boxes stay in their order, so each tile's counts are added up alike in any group."""
    boxes = vertices.boxes
    return boxes.take((boxes.label >= tiles.start) & (boxes.label < tiles.stop))


class Meter:
    """That of one step, on one group's tiles."""

    def __init__(self, vertices: Sequence[Vertices], target: Target, tiles: range) -> None:
        self._target, self._tiles = target, tiles
        fixed = load_of([each for each in vertices if not each.kernel.counts_cycles], target)
        self._fixed = fixed.on(slice(tiles.start, tiles.stop))
        #: For each counter, the tile within the group and the worker of each of its elements here.
        self._places: dict[Variable, tuple[Array, Array | None]] = {}
        for number, each in enumerate(vertices):
            if each.kernel.counts_cycles and len(own := counter_layout(each, tiles)):
                label, (start,), (stop,) = own.corners(each.shape)
                (box, vertex), workers = ranges(start, stop), each.kernel.workers_of()
                places = label[box] - tiles.start, None if workers is None else workers.array[vertex]
                self._places[counter(each, number)] = places
        self.reset()

    @property
    def sizes(self) -> dict[Variable, int]:
        """How many elements of each counter the group has."""
        return {variable: len(tiles) for variable, (tiles, _) in self._places.items()}

    @property
    def count(self) -> Count:
        return Count(self._tile_cycles, np.array(self._slowest_cycles, np.int64))

    def reset(self) -> None:
        self._tile_cycles, self._slowest_cycles = np.zeros(len(self._tiles), np.int64), array.array("q")

    def add_trip(self, counters: Mapping[Variable, Array]) -> None:
        load, size = self._fixed, len(self._tiles)
        for variable, (tiles, workers) in self._places.items():
            if workers is None:
                load = load.plus(Load(np.bincount(tiles, counters[variable], size).astype(np.float64), None))
            else:
                load = load.plus(
                    Load(np.zeros(size), by_worker(size, self._target, tiles, workers, counters[variable]))
                )
        cycles = phase_cycles(self._target, load.cycles)
        self._tile_cycles += cycles
        self._slowest_cycles.append(int(cycles.max()))


def of_all_groups(groups: Iterable[Mapping[int, Count]]) -> dict[int, Count]:
    """Every group runs every step as often. The groups are in the order of their tiles."""
    first, *others = groups
    return {
        step: Count(
            np.concatenate([each[step].tile_cycles for each in (first, *others)]),
            np.max([each[step].slowest_cycles for each in (first, *others)], axis=0),
        )
        for step in first
    }
