"""Joins small steps that do not depend on each other, so that they share one sync and one exchange."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ipusim.graph.mappings import Mappings, fullest
from ipusim.graph.tile_graph import Task
from ipusim.kernels.elementwise import Map
from ipusim.kernels.gather import Scatter
from ipusim.kernels.reduce import Reduce
from ipusim.kernels.vertices import Vertices
from ipusim.layout.views import Variable
from ipusim.scheduler.exchange import exchange_of
from ipusim.scheduler.passes.fusion import weighed
from ipusim.targets import Target

# What runs early holds its results for longer. Those that wait at any step may take this share of a tile.
_WAITING_SHARE = 1 / 200
_MAX_TASKS = 32
# A task looks so many steps back for one to join.
_REACH = 16


def joined(tasks: list[Task], mappings: Mappings, target: Target) -> list[Task]:
    """A task stays behind any product, copy or transfer before it, so that those need no more memory than they did."""

    def stretch(task: Task) -> object:
        return (task.place, task.blocks, task.is_backward) if _is_light(task) else task

    runs = (list(run) for _, run in itertools.groupby(tasks, stretch))
    return [task for run in runs for task in (_packed(run, mappings, target) if len(run) > 1 else run)]


def _is_light(task: Task) -> bool:
    if task.place.uses_link or any(variable.is_offchip for variable in (*task.reads, *task.writes)):
        return False
    return all(map(_may_join, task.vertices))


def _may_join(vertices: Vertices) -> bool:
    """Not a plain copy, which alone needs no buffer."""
    kernel = vertices.kernel
    if isinstance(kernel, Map):
        return not kernel.formula.is_copy or vertices.inputs[0].storage != vertices.outputs[0].storage
    return isinstance(kernel, Reduce) or (isinstance(kernel, Scatter) and kernel.in_place)


@dataclass
class _Step:
    tasks: list[Task] = field(default_factory=list)
    waiting_bytes: int = 0


def _packed(tasks: list[Task], mappings: Mappings, target: Target) -> Iterator[Task]:
    """Each task joins the earliest step of its kind that comes after all which it depends on."""
    steps, most_bytes = list[_Step](), _WAITING_SHARE * target.tile_memory_bytes
    written, used = defaultdict[Variable, int](int), defaultdict[Variable, int](int)
    for task in tasks:
        after = [*(written[v] for v in task.reads), *(used[v] for v in task.writes), len(steps) - _REACH]
        position, candidates = len(steps), range(max(*after, 0), len(steps))
        own_bytes = _early_bytes(task, mappings, target) if candidates else 0
        for earlier in reversed(candidates):
            if steps[earlier].waiting_bytes + own_bytes > most_bytes:
                break
            if len(steps[earlier].tasks) < _MAX_TASKS and _are_alike(steps[earlier].tasks[0], task):
                position = earlier
        for step in steps[position:]:
            step.waiting_bytes += own_bytes
        if position == len(steps):
            steps.append(_Step())
        steps[position].tasks.append(task)
        written.update(dict.fromkeys(task.writes, position + 1))
        used.update({variable: max(used[variable], position + 1) for variable in (*task.reads, *task.writes)})
    for step in steps:
        yield _as_one(step.tasks, target)


def _early_bytes(task: Task, mappings: Mappings, target: Target) -> int:
    """What the fullest tile holds for a task that runs early: its results, and what it receives."""
    results_bytes = sum(fullest(mappings.of(v)) * v.storage.itemsize for v in task.writes if v not in task.reads)
    return results_bytes + int(exchange_of(task.vertices, mappings, target.tiles).received_bytes.max())


def _are_alike(first: Task, other: Task) -> bool:
    """A step that can fail keeps to one node, which the error then names."""
    can_fail = isinstance(first.vertices[0].kernel, Scatter)
    return first.name == other.name and (not can_fail or first.shares[-1][0] == other.shares[-1][0])


def _as_one(tasks: list[Task], target: Target) -> Task:
    if len(tasks) == 1:
        return tasks[0]
    return replace(
        tasks[0],
        shares=tuple(share for task in tasks for share in weighed(task, target)),
        vertices=tuple(each for task in tasks for each in task.vertices),
        writes={variable: is_whole for task in tasks for variable, is_whole in task.writes.items()},
    )
