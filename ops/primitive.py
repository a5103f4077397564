"""What every operation does around its own work: a row in the profile, a recipe, and folding on constants."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar, cast

from ipusim.dtypes import FLOAT32
from ipusim.errors import Error
from ipusim.graph.graph import Graph
from ipusim.graph.programs import Copy, Execute
from ipusim.graph.recipes import Recipe
from ipusim.graph.tensor import Tensor
from ipusim.kernels.vertices import Vertices
from ipusim.ops.folding import as_tuple, fold

P = ParamSpec("P")
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...])

#: The gradient of each tensor argument in order, or None if it is zero. One that is given as a function is
#: computed only if it is wanted.
Gradients = Sequence[Tensor | Callable[[], Tensor | None] | None]
G = TypeVar("G", bound=Callable[..., Gradients])

GRADIENTS: dict[Callable[..., Any], Callable[..., Gradients]] = {}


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
        result = fold(graph, recipe, sources) if is_constant else function(*arguments, **keywords)
        results = as_tuple(result) if is_constant else _in_own_variables(as_tuple(result), first_new)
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
