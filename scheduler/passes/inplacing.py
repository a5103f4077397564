"""In-placing: lets a map write its result over an operand that nothing needs afterwards."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ipusim.graph.mappings import Mappings
from ipusim.kernels.elementwise import Map
from ipusim.layout.steps import Embed
from ipusim.layout.views import Variable, View
from ipusim.scheduler.flatten import Stage
from ipusim.scheduler.liveness import Lifetime


def aliases(
    stages: list[Stage], lives: Mapping[Variable, Lifetime], resident: Collection[Variable], mappings: Mappings
) -> dict[Variable, View]:
    """For each result that can be computed in place, the operand whose memory it takes over."""
    writes = Counter(variable for stage in stages for variable in stage.writes)
    # The program names its flags, so they keep their own memory.
    fixed = {*resident, *(flag for stage in stages for flag in stage.flags)}
    found: dict[Variable, View] = {}
    for step, stage in enumerate(stages):
        vertices, *others = stage.vertices
        result = vertices.outputs[0].whole
        if others or not isinstance(vertices.kernel, Map) or result is None or result in fixed or stage.place.uses_link:
            continue
        if writes[result] > 1 or not lives[result].defined or lives[result].first != step:
            continue
        reads = Counter(stage.reads)
        for operand in filter(_is_whole_variables, vertices.inputs):
            is_free = all(
                variable not in resident
                and (lives[variable].last, lives[variable].depth) == (step, len(stage.blocks))
                and (variable.dtype, variable.storage) == (result.dtype, result.storage)
                and reads[variable] == 1
                for variable in operand.variables
            )
            if is_free and mappings.of_view(operand) == vertices.boxes:
                found[result] = renamed_view(operand, found)
                break
    return found


def _is_whole_variables(view: View) -> bool:
    """Whether a view is one variable, or several side by side, as a product that ran in slices is."""
    is_joined = all(isinstance(step, Embed) for part in view.parts for step in part.steps)
    return is_joined and 0 < len(view.variables) == len(view.parts)


def renamed_view(view: View, names: Mapping[Variable, View]) -> View:
    if names.keys().isdisjoint(view.variables):
        return view
    return view.substitute(lambda variable: names.get(variable) or View.of(variable))


def renamed(stage: Stage, names: Mapping[Variable, View]) -> Stage:
    def views(old: Iterable[View]) -> tuple[View, ...]:
        return tuple(renamed_view(view, names) for view in old)

    vertices = tuple(replace(each, inputs=views(each.inputs), outputs=views(each.outputs)) for each in stage.vertices)
    writes = {new: whole for old, whole in stage.writes.items() for new in renamed_view(View.of(old), names).variables}
    return replace(stage, vertices=vertices, writes=writes)
