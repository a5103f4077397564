"""Fusion: joins a map to the one compute set that reads its result, so that the result never reaches memory."""

import bisect
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ipusim.graph.mappings import Mappings
from ipusim.graph.tile_graph import Shares, Task
from ipusim.kernels.elementwise import Map
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import Formula
from ipusim.kernels.reduce import Reduce
from ipusim.kernels.vertices import Vertices, kernel_cycles
from ipusim.layout.views import Variable, View
from ipusim.targets import Target

# A vertex has only so many registers, and each fusion takes time in proportion to the formula so far.
_MAX_INPUTS = 12
_MAX_INSTRUCTIONS = 96


def fused(tasks: list[Task], kept: Collection[Variable], mappings: Mappings, target: Target) -> list[Task]:
    """`kept` are the variables that must exist in memory. No fusion changes what any tile receives."""
    readers, writers = defaultdict(set), defaultdict(list)
    for position, task in enumerate(tasks):
        for variable in task.reads:
            readers[variable].add(position)
        for variable in task.writes:
            writers[variable].append(position)
    alive = dict(enumerate(tasks))

    def producer_of(variable: Variable, position: int) -> int | None:
        """The task that computes a variable for this task alone, if it could as well run here."""
        if variable in kept or readers[variable] != {position} or len(writers[variable]) != 1:
            return None
        source = writers[variable][0]
        if source >= position or alive[source].blocks != alive[position].blocks:
            return None
        if [view.whole for each in alive[source].vertices for view in each.outputs] != [variable]:
            return None
        overwritten = (
            bisect.bisect(writers[v], source) < bisect.bisect_left(writers[v], position) for v in alive[source].reads
        )
        return None if any(overwritten) else source

    def absorb_one(position: int) -> bool:
        task = alive[position]
        for variable in dict.fromkeys(task.reads):
            source = producer_of(variable, position)
            if source is not None and (joined := _joined(alive[source].vertices[0], task.vertices, mappings)):
                producer = alive.pop(source)
                for read in producer.reads:
                    readers[read] = readers[read] - {source} | {position}
                name = producer.name if isinstance(producer.vertices[0].kernel, Reduce) else task.name
                shares = _weighed(producer, target) + _weighed(task, target)
                alive[position] = replace(task, name=name, vertices=joined, shares=shares)
                return True
        return False

    for position in range(len(tasks)):
        while absorb_one(position):
            pass
    return list(alive.values())


def _weighed(task: Task, target: Target) -> Shares:
    """The operators of a fused step share its cycles in proportion to what each would take alone."""
    if len(task.shares) > 1:
        return task.shares
    return ((task.shares[0][0], float(kernel_cycles(task.vertices, target).max()) + 1),)


def _joined(producer: Vertices, consumers: tuple[Vertices, ...], mappings: Mappings) -> tuple[Vertices, ...] | None:
    first = consumers[0]
    if isinstance(producer.kernel, Map) and all(isinstance(each.kernel, Reduce) for each in consumers):
        return _before_reduction(producer, producer.kernel, consumers, mappings)
    if len(consumers) > 1 or not isinstance(first.kernel, Map) or first.boxes != producer.boxes:
        return None
    variable = producer.outputs[0].whole
    if any(variable in view.variables and view.whole != variable for view in first.inputs):
        return None
    if isinstance(producer.kernel, Map):
        return _map_of_map(producer, producer.kernel, first, first.kernel)
    if isinstance(producer.kernel, Reduce) and len(first.inputs) == 1:
        before, formula = producer.kernel.after, first.kernel.formula
        after = Formula.trace(lambda x: formula(before(x)), before.input_types[0]) if before else formula
        outputs = (first.outputs[0].reshape(producer.shape),)
        if len(after.instructions) <= _MAX_INSTRUCTIONS:
            return (replace(producer, kernel=replace(producer.kernel, after=after), outputs=outputs),)
    return None


def _map_of_map(producer: Vertices, inner: Map, consumer: Vertices, outer: Map) -> tuple[Vertices, ...] | None:
    views: dict[View, Expr] = {}

    def operand(view: View) -> Expr:
        return views.setdefault(view.reshape(consumer.shape), Expr("input", view.dtype, payload=len(views)))

    result = inner.formula(*map(operand, producer.inputs))
    variable = producer.outputs[0].whole
    formula = Formula.of(
        outer.formula(*(result if view.whole == variable else operand(view) for view in consumer.inputs))
    )
    if len(views) > _MAX_INPUTS or len(formula.instructions) > _MAX_INSTRUCTIONS:
        return None
    return (replace(consumer, kernel=Map(formula), inputs=tuple(views)),)


def _before_reduction(
    producer: Vertices, inner: Map, reductions: tuple[Vertices, ...], mappings: Mappings
) -> tuple[Vertices, ...] | None:
    if len(producer.inputs) != 1 or mappings.of_view(source := producer.inputs[0]) != producer.boxes:
        return None
    joined = []
    for each in reductions:
        (terms,) = each.inputs
        assert isinstance(each.kernel, Reduce)
        # Padding holds the reduction's identity, which the formula would turn into something else.
        if each.kernel.before or any(part.source != producer.outputs[0].whole for part in terms.parts):
            return None
        terms = replace(terms.substitute(lambda _: source), dtype=source.dtype)
        joined.append(replace(each, kernel=replace(each.kernel, before=inner.formula), inputs=(terms,)))
    return tuple(joined)
