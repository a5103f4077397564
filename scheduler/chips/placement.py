"""Puts each task and variable on a chip, given the chip of each unit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ipusim.deployment import Deployment
from ipusim.errors import Error
from ipusim.graph.tile_graph import Task, TileGraph
from ipusim.layout.views import Variable
from ipusim.scheduler.chips.units import Units, owners


def placed(
    graph: TileGraph, deployment: Deployment, tasks: list[Task], units: Units, chips: Sequence[int]
) -> tuple[list[list[Task]], dict[Variable, int]]:
    """For each task its part on each chip, which is nearly always one; and the chip of each variable."""
    wishes = [None if unit is None else chips[unit] for unit in units.of_task]
    found, homes = owners(tasks, wishes, deployment.chips - 1, graph)
    totals = set(graph.totals)
    return [list(_parts(task, own, homes, totals)) for task, own in zip(tasks, found, strict=True)], homes


def _parts(task: Task, chips: list[int], homes: dict[Variable, int], totals: set[Variable]) -> Iterator[Task]:
    members = defaultdict(list)
    for each, chip in zip(task.vertices, chips, strict=True):
        members[chip].append(each)
    for chip, vertices in members.items():
        writes = {v: task.writes[v] for each in vertices for view in each.outputs for v in view.variables}
        part = replace(task, vertices=tuple(vertices), writes=writes, place=replace(task.place, chip=chip))
        if shared := [v for v in (*writes, *part.reads) if v in task.writes and homes[v] != chip and v not in totals]:
            raise Error(
                f"the compute set {task.name} ties {shared[0].name} to a variable on another chip; "
                "pin the nodes that first use them to one chip"
            )
        yield part
