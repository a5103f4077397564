"""Divides a program into units, which are what is placed on chips, and says whose each task and variable is.

A unit is a node of the forward pass, or a whole loop. The backward pass goes with the node that it differentiates.
Any other work, such as an optimiser's, goes with the data that it writes or reads.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ipusim.deployment import Deployment
from ipusim.errors import Error
from ipusim.graph.tile_graph import Task, TileGraph, outermost
from ipusim.layout.views import Variable


@dataclass(frozen=True)
class Units:
    #: How many tasks the forward pass has.
    forward: int
    #: The unit of each task, or None if it follows its data.
    of_task: tuple[int | None, ...]
    #: For each unit, the chip that the user chose, if any.
    pins: tuple[int | None, ...]

    @staticmethod
    def of(tasks: list[Task], deployment: Deployment, graph: TileGraph) -> "Units":
        forward, pins = _forward_length(tasks), _pins_of(tasks, deployment.pins, graph)
        of_task: list[int | None] = []
        tied = _tied(tasks[:forward])
        for group in outermost(tasks[:forward]):
            here, before = pins[group[0]], pins[group[0] - 1]
            is_same_node = tasks[group[0]].shares[0][0].number == tasks[group[0] - 1].shares[-1][0].number
            is_same_node = is_same_node and here == before
            is_new = not is_same_node and not (group[0] in tied and (here == before or None in (here, before)))
            of_task += [(of_task[-1] or 0) + is_new if of_task else 0] * len(group)
        pinned = {unit: pin for unit, pin in zip(of_task, pins, strict=False) if pin is not None}
        count = len(set(of_task))
        by_origin = {o.number: unit for task, unit in zip(tasks, of_task, strict=False) for o, _ in task.shares}
        of_task += [by_origin.get(task.shares[-1][0].number) for task in tasks[forward:]]
        return Units(forward, tuple(of_task), tuple(map(pinned.get, range(count))))


def _tied(tasks: list[Task]) -> set[int]:
    """The tasks that share a unit with the one before, so that a loop stays with the start of what it carries."""
    first_writers: dict[Variable, int] = {}
    tied: set[int] = set()
    for group in outermost(tasks):
        starts = [first_writers.setdefault(v, group[0]) for position in group for v in tasks[position].writes]
        if tasks[group[0]].blocks:
            tied.update(range(min(starts, default=group[0]) + 1, group[0] + 1))
    return tied


def _forward_length(tasks: list[Task]) -> int:
    backward = (group[0] for group in outermost(tasks) if any(tasks[position].is_backward for position in group))
    return next(backward, len(tasks))


def _following(tasks: Sequence[Task], graph: TileGraph) -> Iterator[int]:
    """The chip of each task, such that the weights and the state lie where another program has them."""
    chips, chip, node = graph.given_chips, 0, None
    for task in tasks:
        if task.shares[0][0] != node:
            chip = chips.get(task.shares[0][0].name, chip)
        held = (v for v in (*task.reads, *task.writes) if v in graph.resident and v.likeness in chips)
        if largest := max(held, key=lambda variable: variable.size, default=None):
            chip = chips[largest.likeness]
        node = task.shares[-1][0]
        yield chip


def _pins_of(tasks: Sequence[Task], pins: Mapping[str, int], graph: TileGraph) -> list[int | None]:
    if graph.given_chips:
        return list(_following(tasks, graph))
    pin = functools.cache(lambda origin: origin.pin(pins))
    return [pin(task.shares[-1][0]) for task in tasks]


def between_pins(tasks: Sequence[Task], pins: Mapping[str, int], graph: TileGraph) -> set[Variable]:
    """The variables that pass between nodes which are pinned differently. Fusing those would move a node."""
    origins = dict.fromkeys(origin for task in tasks for origin, _ in task.shares) if pins else {}
    for pattern in () if graph.given_chips else pins:
        if not any(origin.answers_to(pattern) for origin in origins):
            names = [*dict.fromkeys(origin.name for origin in origins)][:6]
            raise Error(f"no node that computes matches the pin {pattern!r}; the first are: {', '.join(names)}")
    pinned = list(zip(tasks, _pins_of(tasks, pins, graph), strict=True)) if pins or graph.given_chips else []
    source = {variable: pin for task, pin in pinned for variable in task.writes}
    return {variable for task, pin in pinned for variable in task.reads if source.get(variable, pin) != pin}


def owners(
    tasks: Sequence[Task], wishes: Sequence[int | None], last: int, graph: TileGraph
) -> tuple[list[list[int]], dict[Variable, int]]:
    """The unit or chip of each task's vertices, and of each variable, which stays where it is first used.

    A term is added to a total where the term is.
    """
    resident, totals = graph.resident, set(graph.totals)
    found: list[list[int]] = []
    homes: dict[Variable, int] = {}
    for task, wish in zip(tasks, wishes, strict=True):
        found.append([])
        for each in task.vertices:
            reads, writes = ([v for view in views for v in view.variables] for views in (each.inputs, each.outputs))
            roaming = totals.intersection(writes)
            owner = next((homes[variable] for variable in writes if variable in homes and not roaming), wish)
            if owner is None:
                placed = (variable for variable in reads if variable in homes and variable not in roaming)
                largest = max(placed, key=lambda variable: (variable.size, variable in resident), default=None)
                owner = last if largest is None else homes[largest]
            found[-1].append(owner)
            homes.update({variable: owner for variable in (*writes, *reads) if variable not in homes})
    return found, homes
