"""Divides a program into layers, which are what is placed on chips, and says whose each stage and variable is.

A layer is a node of the forward pass, or a whole loop. The backward pass goes with the node that it differentiates.
Any other work, such as an optimiser's, goes with the data that it writes or reads.
"""

import fnmatch
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ipusim.errors import Error
from ipusim.graph.graph import Graph
from ipusim.layout.views import Variable
from ipusim.scheduler.flatten import Stage, outermost


@dataclass(frozen=True)
class Layers:
    #: How many stages the forward pass has.
    forward: int
    #: The layer of each stage, or None if it follows its data.
    of_stage: tuple[int | None, ...]
    #: For each layer, the chip that the user chose, if any.
    pins: tuple[int | None, ...]

    @staticmethod
    def of(stages: list[Stage], graph: Graph) -> "Layers":
        forward, pins = _forward_length(stages, graph), _pins_of(stages, graph.deployment.pins)
        of_stage: list[int | None] = []
        tied = _tied(stages[:forward])
        for group in outermost(stages[:forward]):
            here, before = pins[group[0]], pins[group[0] - 1]
            is_same_node = stages[group[0]].shares[0][0] == stages[group[0] - 1].shares[-1][0] and here == before
            is_new = not is_same_node and not (group[0] in tied and (here == before or None in (here, before)))
            of_stage += [(of_stage[-1] or 0) + is_new if of_stage else 0] * len(group)
        pinned = {layer: pin for layer, pin in zip(of_stage, pins, strict=False) if pin is not None}
        count = len(set(of_stage))
        by_origin = {o.number: layer for stage, layer in zip(stages, of_stage, strict=False) for o, _ in stage.shares}
        of_stage += [by_origin.get(stage.shares[-1][0].number) for stage in stages[forward:]]
        return Layers(forward, tuple(of_stage), tuple(map(pinned.get, range(count))))


def _tied(stages: list[Stage]) -> set[int]:
    """The stages that share a layer with the one before, so that a loop stays with the start of what it carries."""
    first_writers: dict[Variable, int] = {}
    tied: set[int] = set()
    for group in outermost(stages):
        starts = [first_writers.setdefault(v, group[0]) for position in group for v in stages[position].writes]
        if stages[group[0]].blocks:
            tied.update(range(min(starts, default=group[0]) + 1, group[0] + 1))
    return tied


def _forward_length(stages: list[Stage], graph: Graph) -> int:
    if (first := graph.recipes.first_gradient) is not None:
        for group in outermost(stages):
            if any(variable.index > first for position in group for variable in stages[position].writes):
                return group[0]
    return len(stages)


def _pins_of(stages: Sequence[Stage], pins: Mapping[str, int]) -> list[int | None]:
    """Of the patterns that match a stage's node, the last decides."""

    @functools.cache
    def pin(name: str) -> int | None:
        return next((chip for pattern, chip in reversed([*pins.items()]) if _matches(name, pattern)), None)

    return [pin(stage.shares[-1][0].name) for stage in stages]


def _matches(name: str, pattern: str) -> bool:
    """The pieces of a node answer to its name too."""
    return any(each == pattern or fnmatch.fnmatchcase(each, pattern) for each in (name, name.partition(" (piece ")[0]))


def between_pins(stages: Sequence[Stage], pins: Mapping[str, int]) -> set[Variable]:
    """The variables that pass between nodes which are pinned differently. Fusing those would move a node."""
    names = dict.fromkeys(origin.name for stage in stages for origin, _ in stage.shares) if pins else {}
    for pattern in pins:
        if not any(_matches(name, pattern) for name in names):
            raise Error(f"no node that computes matches the pin {pattern!r}; the first are: {', '.join([*names][:6])}")
    pinned = list(zip(stages, _pins_of(stages, pins), strict=True)) if pins else []
    source = {variable: pin for stage, pin in pinned for variable in stage.writes}
    return {variable for stage, pin in pinned for variable in stage.reads if source.get(variable, pin) != pin}


def owners(
    stages: Sequence[Stage], wishes: Sequence[int | None], last: int, resident: Collection[Variable]
) -> tuple[list[list[int]], dict[Variable, int]]:
    """The layer or chip of each stage's vertices, and of each variable, which stays where it is first used."""
    found: list[list[int]] = []
    homes: dict[Variable, int] = {}
    for stage, wish in zip(stages, wishes, strict=True):
        found.append([])
        for each in stage.vertices:
            reads, writes = ([v for view in views for v in view.variables] for views in (each.inputs, each.outputs))
            owner = next((homes[variable] for variable in writes if variable in homes), wish)
            if owner is None:
                placed = (variable for variable in reads if variable in homes)
                largest = max(placed, key=lambda variable: (variable.size, variable in resident), default=None)
                owner = last if largest is None else homes[largest]
            found[-1].append(owner)
            homes.update({variable: owner for variable in (*writes, *reads) if variable not in homes})
    return found, homes
