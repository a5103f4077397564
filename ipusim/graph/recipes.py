"""Remembers how each variable was computed, for gradients and for values that are needed while compiling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ipusim.dtypes import Array, is_float
from ipusim.graph.compute_set import Origin
from ipusim.graph.tensor import Tensor
from ipusim.layout.views import Variable, View

#: Tensors up to this size may be read while a model compiles: they are shapes, axes and scalars, not weights.
SMALL_ELEMENTS = 1024
_FEW_FLOATS = 16


def is_small(view: View) -> bool:
    """Whether a constant is read while compiling. Floats that decide shapes, such as Resize's scales, are very few."""
    return view.size <= (_FEW_FLOATS if is_float(view.dtype) else SMALL_ELEMENTS)


@dataclass(frozen=True, eq=False)
class Recipe:
    """A call of a primitive: `results = function(*arguments, **keywords)`. Tensors are positional arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    origin: Origin
    results: tuple[Tensor, ...] = ()

    @property
    def operands(self) -> list[Tensor]:
        return [argument for argument in self.arguments if isinstance(argument, Tensor)]


@dataclass
class Recipes:
    #: Whether an operation on constants gives a constant. A user's own graph runs as it is written.
    folds: bool = False
    of: dict[Variable, Recipe] = field(default_factory=dict)
    #: How many compute sets write each variable. With more than its recipe accounts for, the recipe is out of date.
    writers: Counter[Variable] = field(default_factory=Counter)
    #: Small constants whose values the compiler may use.
    known: dict[Variable, Array] = field(default_factory=dict)
    #: The values of inputs at hand while compiling, and the names of those that a shape turned out to depend on.
    feeds: Mapping[str, Array] = field(default_factory=dict)
    deciding: set[str] = field(default_factory=set)
    #: A number below the indices of the backward pass's variables, and above those of the forward pass.
    first_gradient: int | None = None

    def record(self, recipe: Recipe) -> None:
        for variable in (variable for result in recipe.results for variable in result.view.variables):
            self.of[variable] = recipe
            self.writers[variable] = 1

    def note_known(self, view: View, value: Array) -> None:
        if view.whole and is_small(view):
            self.known[view.whole] = value

    def ancestors(self, variables: Iterable[Variable], stop: Collection[Variable] = ()) -> list[Variable]:
        """These variables and all that they were computed from, each after those that it needs."""
        found = set(variables)
        pending = list(found)
        while pending:
            variable = pending.pop()
            if variable in self.of and variable not in self.known and variable not in stop:
                new = {source for tensor in self.of[variable].operands for source in tensor.view.variables} - found
                found |= new
                pending += new
        return sorted(found, key=lambda variable: variable.index)
