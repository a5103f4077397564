"""In-placing: lets a map write its result over an operand that nothing needs afterwards."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ipusim.graph.placement import Mappings
from ipusim.kernels.elementwise import Map
from ipusim.layout.views import Variable, View
from ipusim.scheduler.flatten import Stage
from ipusim.scheduler.liveness import Lifetime


def aliases(
    stages: list[Stage], lives: Mapping[Variable, Lifetime], resident: Collection[Variable], mappings: Mappings
) -> dict[Variable, Variable]:
    """For each result that can be computed in place, the variable whose memory it takes over."""
    writes = Counter(variable for stage in stages for variable in stage.writes)
    found: dict[Variable, Variable] = {}
    for step, stage in enumerate(stages):
        vertices, *others = stage.vertices
        result = vertices.outputs[0].whole
        if others or not isinstance(vertices.kernel, Map) or result is None or result in resident:
            continue
        if writes[result] > 1 or not lives[result].defined or lives[result].first != step:
            continue
        for operand in (view.whole for view in vertices.inputs):
            if (
                operand is not None
                and operand not in resident
                and (lives[operand].last, lives[operand].depth) == (step, len(stage.blocks))
                and (operand.dtype, operand.storage) == (result.dtype, result.storage)
                and mappings.of(operand) == vertices.boxes
                and stage.reads.count(operand) == 1
            ):
                found[result] = found.get(operand, operand)
                break
    return found


def renamed_view(view: View, names: Mapping[Variable, Variable]) -> View:
    if names.keys().isdisjoint(view.variables):
        return view
    return view.substitute(lambda variable: View.of(names.get(variable, variable)))


def renamed(stage: Stage, names: Mapping[Variable, Variable]) -> Stage:
    def views(old: Iterable[View]) -> tuple[View, ...]:
        return tuple(renamed_view(view, names) for view in old)

    vertices = tuple(replace(each, inputs=views(each.inputs), outputs=views(each.outputs)) for each in stage.vertices)
    return replace(stage, vertices=vertices, writes={names.get(v, v): whole for v, whole in stage.writes.items()})
