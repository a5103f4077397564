"""Gives each compute set its exchange. Those that differ only in their variables share one code, and one derivation."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from ipusim.graph.mappings import Mappings
from ipusim.graph.tile_graph import Task
from ipusim.layout.views import Variable, structure
from ipusim.scheduler.chips.collectives import collective_exchange
from ipusim.scheduler.chips.links import link_exchange
from ipusim.scheduler.exchange import exchange_of
from ipusim.scheduler.schedule import Exchange, Superstep
from ipusim.targets.target import Target


def supersteps(tasks: Iterable[Task], mappings: Mappings, target: Target) -> Iterator[Superstep]:
    first: dict[Hashable, tuple[int, Exchange, list[Variable]]] = {}
    for task in tasks:
        views, variables = structure(view for each in task.vertices for view in (*each.inputs, *each.outputs))
        work = tuple((each.kernel, each.shape, each.boxes, len(each.inputs)) for each in task.vertices)
        key = work, views, tuple(map(mappings.of, variables)), task.place.uses_link and task.place.chips
        if found := first.get(key):
            code, like, others = found
            own = dict(zip(others, variables, strict=True))
            exchange = replace(like, needs={own[v]: need for v, need in like.needs.items()})
        else:
            code, exchange = len(first), _exchange(task, mappings, target)
            first[key] = code, exchange, variables
        yield Superstep(task.name, task.shares, exchange, task.vertices, task.place, code)


def _exchange(task: Task, mappings: Mappings, target: Target) -> Exchange:
    if task.place.collective:
        return collective_exchange(task.place.collective, task.vertices, target.tiles)
    if task.place.uses_link:
        return link_exchange(task.vertices, target.tiles)
    return exchange_of(task.vertices, mappings, target.tiles, target.mesh_width)
