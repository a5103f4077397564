"""Makes further variables like those of a graph, for the passes that copy or repeat them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ipusim.graph.tile_graph import Task, TileGraph
from ipusim.layout.steps import Broadcast, Embed, Slice, Take
from ipusim.layout.views import Part, Variable, View
from ipusim.scheduler.passes.inplacing import renamed


def twin(graph: TileGraph, like: Variable | View, *, is_offchip: bool = False) -> Variable:
    """A new variable for a copy of one, or of a piece of one. It has the same name and type, and is mapped alike."""
    view = View.of(like) if isinstance(like, Variable) else like
    new = replace(view.variables[0], index=next(graph.numbers), shape=view.shape, is_offchip=is_offchip)
    graph.mappings.fix(new, graph.mappings.of_view(view))
    return new


def with_twins(task: Task, twins: Mapping[Variable, Variable]) -> Task:
    """The task with each of these variables replaced, where it is read and where it is written."""
    names = {v: View.of(twins[v]) for v in (*task.reads, *task.writes) if v in twins}
    return renamed(task, names) if names else task


def piece_of(part: Part) -> View:
    """The elements of its variable that a part shows, each once: the part as far as the last step that chooses some."""
    assert isinstance(part.source, Variable)
    size, length = part.source.size, 0
    for number, step in enumerate(part.steps, 1):
        if isinstance(step, Broadcast | Embed) or (isinstance(step, Take) and not step.indices.are_distinct):
            break
        if isinstance(step, Slice | Take):
            size, length = size // step.size * step.count, number
    if not length:
        return View.of(part.source)
    return View((size,), part.source.dtype, (Part(part.source, part.steps[:length]),))


def are_less(pieces: Iterable[View], variable: Variable) -> bool:
    """Whether copies of these pieces are smaller than one of the whole variable."""
    return sum(piece.size for piece in pieces) < variable.size


def in_copy(part: Part, piece: View, copy: Variable) -> Part:
    """The same elements, in a copy of its piece or of its whole variable."""
    return Part(copy, part.steps[len(piece.parts[0].steps) :])


def with_parts(task: Task, parts: Mapping[Part, Part]) -> Task:
    """The task's vertices with some parts of their views replaced."""

    def changed(views: tuple[View, ...]) -> tuple[View, ...]:
        return tuple(replace(view, parts=tuple(parts.get(part, part) for part in view.parts)) for view in views)

    vertices = (replace(each, inputs=changed(each.inputs), outputs=changed(each.outputs)) for each in task.vertices)
    return replace(task, vertices=tuple(vertices))
