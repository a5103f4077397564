"""A loop of uneven vertices whose cycles depend on their data, beside the same thing worked out vertex by vertex."""

import math

import numpy as np

import ipusim
from ipusim import ops


def tile_cycles(target, vertices):
    """Each tile's compute phase, for triples of a tile, a worker or None, and cycles."""
    shared, placed = np.zeros(target.tiles), np.zeros((target.tiles, target.tile.workers))
    for tile, worker, cycles in vertices:
        if worker is None:
            shared[tile] += cycles
        else:
            placed[tile, worker] += cycles
    busy = shared + target.tile.workers * placed.max(axis=1)
    return np.array([math.ceil(each + target.tile.compute_set_cycles) if each else 0 for each in busy])


class Countdown:
    """Counts numbers down to zero. Each vertex has a row of them, and takes 100.25 cycles for each unit that is left.

    Vertices whose cycles are fixed run beside them.
    """

    def __init__(self, tiles, seed, is_placed, **options):
        random, count = np.random.default_rng(seed), 40
        self.graph = graph = ipusim.Graph(tiles=tiles, **options)
        self.offsets = np.append(0, np.cumsum(random.integers(0, 4, count)))
        self.left = random.integers(0, 6, self.offsets[-1]).astype(np.int32)
        self.tiles = random.integers(0, tiles, count)
        self.workers = random.integers(0, 6, count) if is_placed else None

        def count_down(row):
            return np.maximum(row - 1, 0), row.max(axis=-1, initial=0) > 1, 100.25 * row.sum(axis=-1)

        left = graph.input("left", len(self.left), "int32")
        more, other = graph.variable(count, "bool"), graph.variable(count)
        graph.set_tile_mapping(more, self.tiles)
        graph.set_tile_mapping(other, self.tiles)
        rows, compute_set = ipusim.Ragged(left, self.offsets), graph.compute_set("count down")
        vertex = ipusim.Vertex(count_down, 7, vectorized=True, returns_cycles=True)
        compute_set.add_vertices(vertex, rows, out=(rows, more), worker=self.workers)
        compute_set.add_vertices(ipusim.Vertex(lambda: 1, 50), out=other, worker=2 if is_placed else None)
        going = ops.map(lambda most: most > 0, ops.reduce(left, "max"))
        with graph.record() as body:
            graph.add(ipusim.Execute(compute_set))
            graph.add(ipusim.Copy(ops.reduce(more, "or"), going))
        graph.add(ipusim.RepeatWhile(going, body))
        graph.output("end", left)

    def trip(self, cycles):
        workers = [None] * len(self.tiles) if self.workers is None else self.workers
        fixed = [(tile, None if self.workers is None else 2, 50) for tile in self.tiles]
        return tile_cycles(self.graph.target, [*zip(self.tiles, workers, cycles, strict=True), *fixed])

    @staticmethod
    def step(profile):
        (step,) = (each for each in profile.steps if each.name == "count down")
        return step

    def check(self, outputs, profile):
        rows = np.split(self.left, self.offsets[1:-1])
        trips = np.array(
            [self.trip([100.25 * (row - done).clip(0).sum() for row in rows]) for done in range(self.left.max())]
        )
        step = self.step(profile)
        assert not outputs["end"].any()
        assert (profile.exact, step.trips) == (True, len(trips))
        np.testing.assert_array_equal(step.compute_cycles, np.ceil(trips.mean(axis=0)))
        assert step.trip_cycles.compute == step.slowest_cycles == math.ceil(trips.max(axis=1).mean())
