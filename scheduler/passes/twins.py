"""Makes further variables like those of a graph, for the passes that copy or repeat them."""

from collections.abc import Mapping
from dataclasses import replace

from ipusim.graph.graph import Graph
from ipusim.layout.views import Variable, View
from ipusim.scheduler.flatten import Stage
from ipusim.scheduler.passes.inplacing import renamed


def twin(graph: Graph, variable: Variable) -> Variable:
    """A new variable of the same name, type and shape, mapped alike."""
    new = replace(variable, index=graph.next_number())
    graph.mappings.suggest(View.of(new), graph.mappings.of(variable))
    return new


def with_twins(stage: Stage, twins: Mapping[Variable, Variable]) -> Stage:
    """The stage with each of these variables replaced, where it is read and where it is written."""
    names = {v: View.of(twins[v]) for v in (*stage.reads, *stage.writes) if v in twins}
    return renamed(stage, names) if names else stage
