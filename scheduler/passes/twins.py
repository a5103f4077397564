"""Makes further variables like those of a graph, for the passes that copy or repeat them."""

from collections.abc import Mapping
from dataclasses import replace

from ipusim.graph.tile_graph import Task, TileGraph
from ipusim.layout.views import Variable, View
from ipusim.scheduler.passes.inplacing import renamed


def twin(graph: TileGraph, variable: Variable) -> Variable:
    """A new variable of the same name, type and shape, mapped alike."""
    new = replace(variable, index=next(graph.numbers))
    graph.mappings.fix(new, graph.mappings.of(variable))
    return new


def with_twins(task: Task, twins: Mapping[Variable, Variable]) -> Task:
    """The task with each of these variables replaced, where it is read and where it is written."""
    names = {v: View.of(twins[v]) for v in (*task.reads, *task.writes) if v in twins}
    return renamed(task, names) if names else task
