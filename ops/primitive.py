"""What every operation does around its own work: a row in the profile, a recipe, and folding on constants."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from ipusim.dtypes import FLOAT32, Array
from ipusim.errors import Error
from ipusim.graph.graph import Graph
from ipusim.graph.programs import Copy, Execute
from ipusim.graph.recipes import SMALL_ELEMENTS, Recipe, is_small
from ipusim.graph.tensor import Tensor
from ipusim.kernels.vertices import Vertices
from ipusim.layout.views import Variable, View
from ipusim.runtime.engine import Engine
from ipusim.runtime.footprint import check_footprint
from ipusim.runtime.local import LocalBackend
from ipusim.scheduler.build import build_schedule

P = ParamSpec("P")
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...])

#: The gradient of each tensor argument in order, or None if it is zero. One that is given as a function is
#: computed only if it is wanted.
Gradients = Sequence[Tensor | Callable[[], Tensor | None] | None]
G = TypeVar("G", bound=Callable[..., Gradients])

GRADIENTS: dict[Callable[..., Any], Callable[..., Gradients]] = {}


class NotStaticError(Error):
    """A value is needed while compiling, and is known only when the program runs."""


def launch(graph: Graph, name: str, *vertices: Vertices) -> None:
    """Appends a compute set of these vertices to the program."""
    compute_set = graph.compute_set(name)
    for each in vertices:
        if len(each.boxes):
            compute_set.add(each)
    graph.add(Execute(compute_set))


def composite(function: Callable[P, R]) -> Callable[P, R]:
    """Marks an operation that is written with others. Its work is one row of the profile."""
    name = function.__name__

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        tensors = [argument for argument in (*arguments, *keywords.values()) if isinstance(argument, Tensor)]
        if not tensors:
            raise Error(f"{name} takes tensors; Graph.constant makes one from an array")
        tensors[0].graph.check(*tensors)
        with tensors[0].graph.scope(name, name.title().replace("_", "")):
            return function(*arguments, **keywords)

    return call


def primitive(function: Callable[P, R]) -> Callable[P, R]:
    """Marks an operation that is folded, replayed and differentiated as a unit.

    It takes its tensors by position, and returns a tensor or a tuple of two or more. A keyword `wide` says that the
    result is not rounded to half precision, also when it is folded.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        operands = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not operands:
            raise Error(f"{function.__name__} takes its tensors by position")
        graph = operands[0].graph
        recipe = Recipe(function, arguments, keywords, graph.origin())
        sources = {variable for tensor in operands for variable in tensor.view.variables}
        is_constant = graph.recipes.folds and sources <= graph.constants
        first_new = graph.next_number()
        result = _fold(graph, recipe, sources) if is_constant else function(*arguments, **keywords)
        results = _as_tuple(result) if is_constant else _in_own_variables(_as_tuple(result), first_new)
        graph.recipes.record(replace(recipe, results=results))
        return cast("R", results if isinstance(result, tuple) else results[0])

    return composite(call)


def gradient_of(function: Callable[..., Any]) -> Callable[[G], G]:
    """Registers the gradient of a primitive.

    The rule takes the result's gradient, the result, and then the primitive's own arguments. With several results
    the first two are tuples, in which a gradient that is zero is None. It returns `Gradients`.
    """

    def register(rule: G) -> G:
        GRADIENTS[inspect.unwrap(function)] = rule
        return rule

    return register


def with_gradient(rule: Callable[..., Gradients]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a function of tensors, so that `rule(dy, y, *arguments)` gives its arguments' gradients."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        gradient_of(function)(rule)
        return primitive(function)

    return decorate


def is_wide(x: Tensor) -> bool:
    """Whether a tensor is stored as float32. Its gradient is then not rounded to half precision either."""
    return x.view.storage == FLOAT32


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _in_own_variables(results: tuple[Tensor, ...], first_new: int) -> tuple[Tensor, ...]:
    """A recipe belongs to a variable, so a result that is a view of something else is copied.

    So is one that was folded on the way, such as the mean of a constant: its own recipe is what loads it.
    """
    own: list[Tensor] = []
    for result in results:
        variable = result.view.whole
        is_taken = variable in result.graph.constants or any(x.view.whole == variable for x in own)
        if result.size and (not variable or variable.index < first_new or is_taken):
            own.append(result.graph.variable(result.shape, result.dtype, full_precision=is_wide(result)))
            result.graph.add(Copy(result, own[-1]))
        else:
            own.append(result)
    return tuple(own)


def _fold(graph: Graph, recipe: Recipe, sources: set[Variable]) -> Tensor | tuple[Tensor, ...]:
    """An expression of constants is a constant: computed now if it is small, and otherwise when weights are loaded."""
    scratch = _Scratch(graph)
    result = scratch.replay(recipe)
    drafts = _as_tuple(result)
    folded = tuple(_deferred(graph, draft, wide=recipe.keywords.get("wide", False)) for draft in drafts)
    if sources <= graph.recipes.known.keys() and all(is_small(draft.view) for draft in drafts):
        for tensor, value in zip(folded, scratch.run(drafts), strict=True):
            graph.recipes.note_known(tensor.view, value)
    return folded if isinstance(result, tuple) else folded[0]


def _deferred(graph: Graph, like: Tensor, *, wide: bool) -> Tensor:
    tensor: Tensor = graph.lazy_constant(like.shape, like.dtype, lambda: evaluate(tensor), full_precision=wide)
    return tensor


def evaluate(tensor: Tensor) -> Array:
    """The value of a tensor that follows from constants, and from small inputs if their values are at hand."""
    graph = tensor.graph
    if tensor.view.whole in graph.recipes.known:
        return graph.recipes.known[tensor.view.whole].reshape(tensor.shape)
    scratch = _Scratch(graph)
    for variable in graph.recipes.ancestors(tensor.view.variables):
        if variable in graph.recipes.of and variable not in graph.recipes.known and variable not in scratch.views:
            recipe = graph.recipes.of[variable]
            for ours, draft in zip(recipe.results, _as_tuple(scratch.replay(recipe)), strict=True):
                scratch.views.update(dict.fromkeys(ours.view.variables, draft.view))
    return scratch.run([scratch.adopt(tensor)])[0]


class _Scratch:
    """A graph of one tile, at full precision, on which the host works out constants with the ordinary kernels."""

    def __init__(self, parent: Graph) -> None:
        self._parent = parent
        self._graph = Graph(parent.target.with_tiles(1), seed=parent.seed)
        self.views: dict[Variable, View] = {}

    def adopt(self, tensor: Tensor) -> Tensor:
        return Tensor(self._graph, tensor.view.substitute(self._view))

    def replay(self, recipe: Recipe) -> Any:
        arguments = [self.adopt(each) if isinstance(each, Tensor) else each for each in recipe.arguments]
        return recipe.function(*arguments, **recipe.keywords)

    def run(self, tensors: Sequence[Tensor]) -> list[Array]:
        for number, tensor in enumerate(tensors):
            self._graph.output(str(number), tensor)
        schedule = build_schedule(self._graph)
        check_footprint(schedule, "an expression of constants")
        return list(Engine(schedule, self._graph.loaders, LocalBackend()).run({}).values())

    def _view(self, variable: Variable) -> View:
        if variable not in self.views:
            if variable in self._parent.recipes.known:
                tensor = self._graph.constant(self._parent.recipes.known[variable])
            elif variable in self._parent.constants:
                tensor = self._graph.lazy_constant(variable.shape, variable.dtype, self._parent.loaders[variable])
            else:
                tensor = self._graph.constant(self._fed(variable))
            self.views[variable] = tensor.view
        return self.views[variable]

    def _fed(self, variable: Variable) -> Array:
        recipes, name = self._parent.recipes, variable.name
        if self._parent.inputs.get(name) != variable or variable.size > SMALL_ELEMENTS:
            raise NotStaticError(
                f"a shape depends on the values in {name}, but an IPU's shapes are fixed when it compiles"
            )
        if name not in recipes.feeds:
            raise NotStaticError(f"a shape depends on the value of the input {name}; give that input")
        recipes.deciding.add(name)
        return np.asarray(recipes.feeds[name])
