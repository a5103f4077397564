"""The backward pass. Primitives have rules; every other operation is differentiated through those."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Op
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import Variable, View
from ipusim.ops.autodiff.views import through_view, total
from ipusim.ops.primitives.operation import Gradients


def gradients(y: Tensor, xs: Sequence[Tensor], dy: Tensor | None = None) -> list[Tensor]:
    """Appends the backward pass, and returns the gradient of `sum(y * dy)` for each of `xs`.

    Each of `xs` is a whole float variable or input. `dy` is ones unless given.
    """
    if isinstance(xs, Tensor):
        raise Error("gradients takes a list of tensors, as in gradients(y, [x])")
    dy = y.graph.full(y.shape, 1, y.dtype) if dy is None else dy
    y.graph.check(dy, *xs)
    if (dy.shape, dy.dtype) != (y.shape, y.dtype) or not is_float(y.dtype):
        raise Error(f"y and its gradient must be floats of one shape and type, not {y} and {dy}")
    return gradients_from([(y, dy)], xs)


def gradients_from(seeds: Iterable[tuple[Tensor, Tensor]], xs: Sequence[Tensor]) -> list[Tensor]:
    """As `gradients`, for several pairs of a tensor and its gradient."""
    for x in xs:
        is_whole = x.view.whole or all(variable.shares for variable in x.view.variables)  # Or cut for several chips.
        if not is_float(x.dtype) or (x.size and (not is_whole or x.graph.is_constant(x))):
            raise Error(f"{x} has no gradient: it must be a whole variable of floats, not a view or a constant")
    return gradients_of_views(seeds, xs)


def gradients_of_views(
    seeds: Iterable[tuple[Tensor, Tensor]], xs: Sequence[Tensor], stop: Collection[Variable] = ()
) -> list[Tensor]:
    """Each of `xs` shows its variables' elements once. The pass does not look behind the variables in `stop`."""
    if not xs:
        return []
    with (graph := xs[0].graph).in_pass("backward"):
        found = backpropagate(graph, seeds, [variable for x in xs for variable in x.view.variables], stop)
    return [_seen_as(x, found) for x in xs]


def _seen_as(x: Tensor, found: Mapping[Variable, Tensor]) -> Tensor:
    """The gradients of a tensor's variables, in its view."""
    view = x.view.substitute(lambda v: found[v].view if v in found else View.full(v.shape, 0, v.dtype))
    return Tensor(x.graph, view)


def backpropagate(
    graph: Builder,
    seeds: Iterable[tuple[Tensor, Tensor]],
    variables: Iterable[Variable],
    stop: Collection[Variable] = (),
    sink: Callable[[Variable, Tensor], object] | None = None,
) -> dict[Variable, Tensor]:
    """The gradients of these variables, given pairs of a tensor and its gradient. One that is missing is zero.

    A `sink` is given each node's term of them instead, as soon as there is one. No op may then give them.
    """
    seeds, wanted, graph.is_backward = list(seeds), set(variables), True
    history = graph.ancestors((variable for y, _ in seeds for variable in y.view.variables), stop)
    active = _active(graph, history, wanted, stop)
    terms: dict[Variable, list[Tensor]] = defaultdict(list)
    fresh: dict[Variable, list[Tensor]] = defaultdict(list)
    found: dict[Variable, Tensor] = {}

    def send(x: Tensor, gradient: Tensor) -> None:
        if (gradient.shape, gradient.dtype) != (x.shape, x.dtype):
            raise Error(f"the gradient {gradient} has another shape or type than {x}")
        for variable, term in through_view(x.view, gradient, active):
            (fresh if sink and variable in wanted else terms)[variable].append(term)

    def drain() -> None:
        while sink and fresh:
            variable = next(iter(fresh))
            with graph.scope_for(variable.name, "grad", "GradSum"):
                term = total(fresh.pop(variable))
            sink(variable, term)

    def collect(y: Tensor) -> Tensor | None:
        reached = [variable for variable in y.view.variables if variable in terms and variable not in found]
        found.update({variable: total(terms[variable]) for variable in reached})
        return _seen_as(y, found) if reached else None

    for y, seed in seeds:
        with graph.scope_for("outputs", "grad", "GradSum"):
            send(y, seed)
    node = None
    for each in reversed(history):
        if isinstance(each, Variable):
            with graph.scope_for(each.name, "grad", "GradSum"):
                collect(Tensor(graph, View.of(each)))
            continue
        if node != (node := each.origin):
            drain()
        with graph.attributed(each.origin.renamed(".grad", "Grad", "backward")):
            inputs, incoming = graph.tensors(each.inputs), [collect(y) for y in graph.tensors(each.outputs)]
            needed = [not active.isdisjoint(x.view.variables) for x in inputs]
            if any(incoming) and not active.isdisjoint(each.primitive.sources(each)):
                for x, is_needed, gradient in zip(inputs, needed, _apply_rule(graph, each, incoming), strict=True):
                    if is_needed and (dx := gradient() if callable(gradient) else gradient):
                        send(x, dx)
    drain()
    return found


def _active(
    graph: Builder, history: Iterable[Op | Variable], wanted: Iterable[Variable], stop: Collection[Variable]
) -> set[Variable]:
    """The wanted variables, and the floats that follow from them."""
    active = set(wanted)
    for each in history:
        variables = [each] if isinstance(each, Variable) else each.writes
        for variable in graph.overwritten.intersection(variables).difference(stop):
            raise Error(f"no gradient passes through {variable.name}, which is written in place or by a compute set")
        if isinstance(each, Op) and not active.isdisjoint(each.primitive.sources(each)):
            active.update(variable for variable in variables if is_float(variable.dtype))
    return active


def _apply_rule(graph: Builder, op: Op, incoming: list[Tensor | None]) -> Gradients:
    results, keywords = graph.tensors(op.outputs), {"bodies": op.bodies} if op.bodies else {}
    first = (tuple(incoming), results) if len(results) > 1 else (incoming[0], results[0])
    outgoing = op.primitive.gradient(*first, *graph.tensors(op.inputs), **keywords)
    if outgoing is NotImplemented:
        raise Error(f"the gradient passes through {op.origin.type} node {op.origin.name}, which has none")
    if not isinstance(outgoing, Sequence) or len(outgoing) != len(op.inputs):
        raise Error(f"the gradient of {op.primitive.name} must return a list with an entry for each tensor")
    return outgoing
