"""Works out expressions of constants on the host, by replaying their recipes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.graph.graph import Graph
from ipusim.graph.recipes import SMALL_ELEMENTS, Recipe, is_small
from ipusim.graph.tensor import Tensor
from ipusim.layout.views import Variable, View
from ipusim.runtime.engine import Engine
from ipusim.runtime.footprint import check_footprint
from ipusim.runtime.local import LocalBackend
from ipusim.scheduler.build import build_schedule


class NotStaticError(Error):
    """A value is needed while compiling, and is known only when the program runs."""


def as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def fold(graph: Graph, recipe: Recipe, sources: set[Variable]) -> Tensor | tuple[Tensor, ...]:
    """An expression of constants is a constant: computed now if it is small, and otherwise when weights are loaded."""
    scratch = _Scratch(graph)
    result = scratch.replay(recipe)
    drafts = as_tuple(result)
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
            for ours, draft in zip(recipe.results, as_tuple(scratch.replay(recipe)), strict=True):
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
