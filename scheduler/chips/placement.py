"""Puts each stage and variable on a chip, given the chip of each layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ipusim.errors import Error
from ipusim.graph.graph import Graph
from ipusim.layout.views import Variable
from ipusim.scheduler.chips.units import Layers, owners
from ipusim.scheduler.flatten import Stage
from ipusim.scheduler.schedule import Place


def placed(
    graph: Graph, stages: list[Stage], layers: Layers, chips: Sequence[int]
) -> tuple[list[list[Stage]], dict[Variable, int]]:
    """For each stage its part on each chip, which is nearly always one; and the chip of each variable."""
    wishes = [None if layer is None else chips[layer] for layer in layers.of_stage]
    found, homes = owners(stages, wishes, graph.deployment.chips - 1, graph.loaders)
    return [list(_parts(stage, own, homes)) for stage, own in zip(stages, found, strict=True)], homes


def _parts(stage: Stage, chips: list[int], homes: dict[Variable, int]) -> Iterator[Stage]:
    members = defaultdict(list)
    for each, chip in zip(stage.vertices, chips, strict=True):
        members[chip].append(each)
    for chip, vertices in members.items():
        writes = {v: stage.writes[v] for each in vertices for view in each.outputs for v in view.variables}
        part = replace(stage, vertices=tuple(vertices), writes=writes, place=Place(chip))
        if shared := [v for v in (*writes, *part.reads) if v in stage.writes and homes[v] != chip]:
            raise Error(
                f"the compute set {stage.name} ties {shared[0].name} to a variable on another chip; "
                "pin the nodes that first use them to one chip"
            )
        yield part
