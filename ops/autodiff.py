"""Reverse-mode differentiation. Primitives have rules; every other operation is differentiated through those."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.graph.compute_set import Origin
from ipusim.graph.graph import Graph
from ipusim.graph.recipes import Recipe
from ipusim.graph.tensor import Tensor
from ipusim.layout.views import Variable, View
from ipusim.ops.primitive import GRADIENTS, Gradients
from ipusim.ops.view_gradients import through_view, total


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
    if not xs:
        return []
    graph = xs[0].graph
    for x in xs:
        if not is_float(x.dtype) or (x.size and (x.view.whole is None or x.view.whole in graph.constants)):
            raise Error(f"{x} has no gradient: it must be a whole variable of floats, not a view or a constant")
    variables = [variable for x in xs for variable in x.view.variables]
    found = dict(zip(variables, backpropagate(graph, seeds, variables), strict=True))
    return [((x.view.whole and found[x.view.whole]) or graph.full(x.shape, 0, x.dtype)).reshape(x.shape) for x in xs]


def backpropagate(
    graph: Graph, seeds: Iterable[tuple[Tensor, Tensor]], variables: Sequence[Variable], stop: Collection[Variable] = ()
) -> list[Tensor | None]:
    """The gradients of these variables, given pairs of a tensor and its gradient. None stands for zero.

    The pass does not look behind the variables in `stop`.
    """
    seeds, recipes, wanted = list(seeds), graph.recipes, set(variables)
    recipes.first_gradient = recipes.first_gradient or graph.next_number()
    order = recipes.ancestors((variable for y, _ in seeds for variable in y.view.variables), stop=stop)
    active = set(wanted)
    for variable in order:
        if variable in stop:
            continue
        if recipes.writers[variable] > (variable in recipes.of):
            raise Error(f"no gradient passes through {variable.name}, which is written in place or by a compute set")
        operands = recipes.of[variable].operands if variable in recipes.of else []
        if is_float(variable.dtype) and any(not active.isdisjoint(x.view.variables) for x in operands):
            active.add(variable)

    terms: dict[Variable, list[Tensor]] = defaultdict(list)

    def send(x: Tensor, gradient: Tensor) -> None:
        if (gradient.shape, gradient.dtype) != (x.shape, x.dtype):
            raise Error(f"the gradient {gradient} has another shape or type than {x}")
        for variable, term in through_view(x.view, gradient, active):
            terms[variable].append(term)

    def collect(result: Tensor) -> Tensor | None:
        found = terms.pop(result.view.whole, None) if result.view.whole else None
        return total(found).reshape(result.shape) if found else None

    found = {}
    for y, seed in seeds:
        with graph.scope("outputs.grad", "GradSum"):
            send(y, seed)
    for variable in reversed(order):
        if variable not in terms:
            continue
        if variable in stop or variable not in recipes.of:
            with graph.scope(f"{variable.name}.grad", "GradSum"):
                found[variable] = collect(Tensor(graph, View.of(variable)))
            continue
        recipe = recipes.of[variable]
        forward = recipe.origin
        with graph.attributed(Origin(f"{forward.name}.grad", f"{forward.type}Grad", forward.number)):
            incoming = [collect(result) for result in recipe.results]
            found.update((y.view.whole, dy) for y, dy in zip(recipe.results, incoming, strict=True) if y.view.whole)
            needed = [not active.isdisjoint(x.view.variables) for x in recipe.operands]
            outgoing = _apply_rule(recipe, incoming) if any(needed) else [None] * len(needed)
            for x, is_needed, gradient in zip(recipe.operands, needed, outgoing, strict=True):
                if is_needed and (dx := gradient() if callable(gradient) else gradient):
                    send(x, dx)
    return [found.get(variable) for variable in variables]


def _apply_rule(recipe: Recipe, incoming: list[Tensor | None]) -> Gradients:
    rule = GRADIENTS.get(inspect.unwrap(recipe.function))
    if rule is None:
        raise Error(f"the gradient passes through {recipe.origin.type} node {recipe.origin.name}, which has none")
    first = (tuple(incoming), recipe.results) if len(recipe.results) > 1 else (incoming[0], recipe.results[0])
    outgoing = rule(*first, *recipe.arguments, **recipe.keywords)
    if not isinstance(outgoing, Sequence) or len(outgoing) != len(recipe.operands):
        raise Error(f"the gradient of {recipe.function.__name__} must return a list with an entry for each tensor")
    return outgoing
