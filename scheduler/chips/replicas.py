"""The all-reduce. Each replica adds up one piece of every tile's shard, and then sends its sums to the others.

A link so carries what it would in a ring, and every replica gets the same bits.
"""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ipusim.deployment import Deployment
from ipusim.graph.mappings import Mappings, bytes_by_tile
from ipusim.graph.tile_graph import Place, Task, TileGraph
from ipusim.ir.operators import Origin
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import Formula
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import subdivide
from ipusim.layout.views import Variable, View
from ipusim.scheduler.chips.links import copy_vertices
from ipusim.scheduler.schedule import Exchange

# The terms that arrive need a buffer, so the variables go in batches of about this share of a chip.
_BATCH_SHARE = 1 / 32


def all_reduce(
    graph: TileGraph, deployment: Deployment, variables: Sequence[Variable], homes: Mapping[Variable, int]
) -> Iterator[Task]:
    """The tasks of the first replica."""
    replicas, shares = deployment.replicas, ((Origin("all-reduce", "AllReduce", -1), 1.0),)
    for chip in range(deployment.chips):
        for batch in _batches(graph, [variable for variable in variables if homes[variable] == chip]):
            writes = dict.fromkeys(batch, False)
            sums = (sum_vertices([v] * replicas, 0, graph.mappings.of(v)) for v in batch)
            yield Task("reduce-scatter", shares, tuple(sums), (), writes, Place(chip, collective="reduce-scatter"))
            copies = (copy_vertices(View.of(v), v, graph.mappings.of(v)) for v in batch)
            yield Task("all-gather", shares, tuple(copies), (), writes, Place(chip, collective="all-gather"))


def _batches(graph: TileGraph, variables: list[Variable]) -> list[list[Variable]]:
    batches: dict[float, list[Variable]] = {}
    before_bytes, batch_bytes = 0, _BATCH_SHARE * graph.target.memory_bytes
    for variable in variables:
        batches.setdefault(before_bytes // batch_bytes, []).append(variable)
        before_bytes += variable.chip_bytes
    return list(batches.values())


def piece(mapping: Boxes, replica: int, replicas: int) -> Boxes:
    pieces, numbers = subdivide(mapping, replicas)
    return pieces.take(numbers == replica)


def sum_vertices(terms: Sequence[Variable], replica: int, mapping: Boxes) -> Vertices:
    """A replica's part of the sum of a variable of each, on its own tiles."""
    kernel = Map(Formula.trace(lambda *each: functools.reduce(operator.add, each), *(term.dtype for term in terms)))
    views = tuple(map(View.of, terms))
    return Vertices(kernel, terms[0].shape, piece(mapping, replica, len(terms)), views, (views[replica],))


def collective_exchange(task: Task, mappings: Mappings, tiles: int, replicas: int) -> Exchange:
    """What the first replica's tiles receive and send."""
    own, whole = np.zeros((2, tiles), np.int64)
    for variable in task.writes:
        own += bytes_by_tile(piece(mappings.of(variable), 0, replicas), variable, tiles)
        whole += bytes_by_tile(mappings.of(variable), variable, tiles)
    needs = {variable: mappings.of(variable) for variable in task.writes}
    if task.place.collective == "reduce-scatter":
        return Exchange(needs, own * (replicas - 1), whole - own)
    return Exchange(needs, whole - own, own)
