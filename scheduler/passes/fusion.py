"""Fusion: joins a map to the one compute set that reads its result, so that the result never reaches memory."""

import bisect
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ipusim.dtypes import DType
from ipusim.graph.mappings import Mappings
from ipusim.graph.tile_graph import Shares, Task
from ipusim.kernels.elementwise import Map
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import Formula
from ipusim.kernels.reduce import Reduce
from ipusim.kernels.vertices import Vertices, kernel_cycles
from ipusim.layout.views import Variable, View
from ipusim.scheduler.exchange import exchange_of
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
        # A reduction that waited for the map's other operands would hold its partials meanwhile.
        is_reduction = isinstance(alive[source].vertices[0].kernel, Reduce)
        if is_reduction and len(alive[position].reads) > 1 and any(n in alive for n in range(source + 1, position)):
            return None
        overwritten = (
            bisect.bisect(writers[v], source) < bisect.bisect_left(writers[v], position) for v in alive[source].reads
        )
        return None if any(overwritten) else source

    def absorb_one(position: int) -> bool:
        task = alive[position]
        for variable in dict.fromkeys(task.reads):
            source = producer_of(variable, position)
            if source is not None and (
                joined := _fusion_of(alive[source].vertices[0], task.vertices, mappings, target.tiles)
            ):
                producer = alive.pop(source)
                for read in producer.reads:
                    readers[read] = readers[read] - {source} | {position}
                name = producer.name if isinstance(producer.vertices[0].kernel, Reduce) else task.name
                shares = weighed(producer, target) + weighed(task, target)
                alive[position] = replace(task, name=name, vertices=joined, shares=shares)
                return True
        return False

    for position in range(len(tasks)):
        while absorb_one(position):
            pass
    return list(alive.values())


def weighed(task: Task, target: Target) -> Shares:
    """The operators of a fused step share its cycles in proportion to what each would take alone."""
    if len(task.shares) > 1:
        return task.shares
    return ((task.shares[0][0], float(kernel_cycles(task.vertices, target).max()) + 1),)


def _fusion_of(
    producer: Vertices, consumers: tuple[Vertices, ...], mappings: Mappings, tiles: int
) -> tuple[Vertices, ...] | None:
    first = consumers[0]
    kernels = producer.kernel, first.kernel
    if any(isinstance(each, Reduce) for each in kernels) and (producer.work.transposed or first.work.transposed):
        return None  # A reduction reads its operands in the order in which they lie.
    if isinstance(producer.kernel, Map) and all(isinstance(each.kernel, Reduce) for each in consumers):
        return _before_reduction(producer, producer.kernel, consumers, mappings, tiles)
    if len(consumers) > 1 or not isinstance(first.kernel, Map) or first.boxes != producer.boxes:
        return None
    variable = producer.outputs[0].whole
    if any(variable in view.variables and view.whole != variable for view in first.inputs):
        return None
    if isinstance(producer.kernel, Map):
        return _map_of_map(producer, producer.kernel, first, first.kernel)
    return (
        _after_reduction(producer, producer.kernel, first, first.kernel)
        if isinstance(producer.kernel, Reduce)
        else None
    )


def _after_reduction(producer: Vertices, inner: Reduce, consumer: Vertices, outer: Map) -> tuple[Vertices, ...] | None:
    """The map's other operands, such as a bias, arrive with the partials."""
    variable, views = producer.outputs[0].whole, dict[View, Expr]()
    assert variable

    def operand(view: View) -> Expr:
        return views.setdefault(view.reshape(producer.shape), Expr("input", view.dtype, payload=1 + len(views)))

    result = Expr("input", _result_type(inner, variable), payload=0)
    result = inner.after(result, *map(operand, producer.inputs[inner.operands :])) if inner.after else result
    after = Formula.of(
        outer.formula(*(result if view.whole == variable else operand(view) for view in consumer.inputs))
    )
    if len(views) >= _MAX_INPUTS or len(after.instructions) > _MAX_INSTRUCTIONS:
        return None
    inputs, outputs = (*producer.inputs[: inner.operands], *views), (consumer.outputs[0].reshape(producer.shape),)
    return (replace(producer, kernel=replace(inner, after=after), inputs=inputs, outputs=outputs),)


def _result_type(kernel: Reduce, result: Variable) -> DType:
    steps = kernel.after.instructions if kernel.after else ()
    return next((step.dtype for step in steps if step.function == "input" and step.payload == 0), result.dtype)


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
    producer: Vertices, inner: Map, reductions: tuple[Vertices, ...], mappings: Mappings, tiles: int
) -> tuple[Vertices, ...] | None:
    """The terms lie where an operand of the map does. Other operands, such as a mean, are sent to the same tiles."""
    sources = [view for view in producer.inputs if not view.repeats and mappings.of_view(view) == producer.boxes]
    if not sources or (len(producer.inputs) > 1 and exchange_of(reductions, mappings, tiles).needs):
        return None
    views = list(dict.fromkeys([sources[0], *producer.inputs]))
    before = Formula.of(
        inner.formula(*(Expr("input", view.dtype, payload=views.index(view)) for view in producer.inputs))
    )
    joined = []
    for each in reductions:
        terms, *others = each.inputs
        assert isinstance(each.kernel, Reduce)
        # Padding holds the reduction's identity, which the formula would turn into something else.
        if each.kernel.before or any(part.source != producer.outputs[0].whole for part in terms.parts):
            return None
        if any(producer.outputs[0].whole in view.variables for view in others):
            return None
        operands = [replace(terms.substitute(lambda _, view=view: view), dtype=view.dtype) for view in views]  # type: ignore[misc]
        joined.append(replace(each, kernel=replace(each.kernel, before=before), inputs=(*operands, *others)))
    return tuple(joined)
