"""In-placing: lets a map write its result over an operand that nothing needs afterwards."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ipusim.graph.mappings import Mappings
from ipusim.graph.tile_graph import Task
from ipusim.kernels.elementwise import Map
from ipusim.layout.steps import Embed
from ipusim.layout.views import Variable, View
from ipusim.scheduler.liveness import Lifetime


def aliases(
    tasks: list[Task], lives: Mapping[Variable, Lifetime], resident: Collection[Variable], mappings: Mappings
) -> dict[Variable, View]:
    """For each result that can be computed in place, the operand whose memory it takes over."""
    writes = Counter(variable for task in tasks for variable in task.writes)
    # The program names its flags, so they keep their own memory.
    fixed = {*resident, *(flag for task in tasks for flag in task.flags)}
    found: dict[Variable, View] = {}
    for step, task in enumerate(tasks):
        vertices, *others = task.vertices
        result = vertices.outputs[0].whole
        if others or not isinstance(vertices.kernel, Map) or result is None or result in fixed or task.place.uses_link:
            continue
        if writes[result] > 1 or not lives[result].defined or lives[result].first != step:
            continue
        reads = Counter(task.reads)
        for operand in filter(_is_whole_variables, vertices.inputs):
            is_free = all(
                variable not in resident
                and (lives[variable].last, lives[variable].depth) == (step, len(task.blocks))
                and (variable.dtype, variable.storage) == (result.dtype, result.storage)
                and reads[variable] == 1
                for variable in operand.variables
            )
            if is_free and mappings.of_view(operand) == vertices.boxes:
                found[result] = operand.renamed(found)
                break
    return found


def _is_whole_variables(view: View) -> bool:
    """Whether a view is one variable, or several side by side, as a product that ran in slices is."""
    is_joined = all(isinstance(step, Embed) for part in view.parts for step in part.steps)
    return is_joined and 0 < len(view.variables) == len(view.parts)


def renamed(task: Task, names: Mapping[Variable, View]) -> Task:
    if names.keys().isdisjoint((*task.reads, *task.writes)):
        return task

    def views(old: Iterable[View]) -> tuple[View, ...]:
        return tuple(view.renamed(names) for view in old)

    vertices = tuple(replace(each, inputs=views(each.inputs), outputs=views(each.outputs)) for each in task.vertices)
    writes = {new: whole for old, whole in task.writes.items() for new in View.of(old).renamed(names).variables}
    return replace(task, vertices=vertices, writes=writes)
