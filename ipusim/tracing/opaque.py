"""Ops that the passes leave alone: users' functions that work on the tile graph itself.

Such a function runs on a trial graph, which shows its results' shapes, and again when the op is emitted.
"""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast

from ipusim.dtypes import Array
from ipusim.eager.emission import Emitter
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.builder import Builder
from ipusim.ir.operators import OperatorGraph, Primitive, Result
from ipusim.ir.tensor import Tensor, is_wide
from ipusim.layout.views import Variable, View
from ipusim.ops.autodiff.backward import gradients_of_views
from ipusim.ops.primitives.composite import in_own_variables
from ipusim.ops.primitives.operation import Gradients, seeds_of
from ipusim.ops.registry import Node, TensorSequence
from ipusim.options import target_of
from ipusim.tracing.evaluation import evaluate

R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Opaque(Primitive):
    """Its inputs are the `variables` behind the tensors among `arguments`."""

    function: Callable[..., Any] = field(repr=False)
    arguments: tuple[Any, ...] = field(repr=False)
    variables: tuple[Variable, ...] = field(repr=False)
    #: What `Node.value` gave on the trial graph.
    answers: tuple[Array, ...] = field(repr=False)
    found: tuple[Result, ...] = field(repr=False)

    is_pure = False
    names_tiles = True

    def results(self, *inputs: Tensor) -> tuple[Result, ...]:
        return self.found

    def gradient(self, dy: Any, y: Any, *inputs: Tensor) -> Gradients:
        seeds = [x for pair in seeds_of(y, dy) for x in pair]
        return inputs[0].graph.apply(OpaqueGradient(len(inputs)), *inputs, *seeds)

    def emit(self, graph: Graph, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, inputs, answers = tensors[: len(self.found)], tensors[len(self.found) :], iter(self.answers)
        names = {variable: x.view for variable, x in zip(self.variables, inputs, strict=True)}
        arguments = _moved(self.arguments, graph, lambda x: x.view.renamed(names), lambda _: next(answers))
        first_new, results = graph.next_number(), _tensors(self.function(*arguments))
        if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in outputs]:
            raise Error("its lowering gave other shapes or types when it was called again")
        is_differentiated = any(isinstance(each, Node) and each.is_differentiated for each in arguments)
        return in_own_variables(results, first_new) if is_differentiated else tuple(results)


@dataclass(frozen=True)
class OpaqueGradient(Primitive):
    """Takes an opaque op's inputs, and then each result with its gradient. It goes back through what that op called."""

    inputs: int = field(repr=False)

    is_pure = False

    def results(self, *tensors: Tensor) -> tuple[Result, ...]:
        return tuple(Result(x.shape, x.dtype, is_wide(x)) for x in tensors[: self.inputs])

    def emit(self, graph: Emitter, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, inputs, rest = (
            tensors[: self.inputs],
            tensors[self.inputs : 2 * self.inputs],
            tensors[2 * self.inputs :],
        )
        wanted = {y: x for y, x in zip(outputs, inputs, strict=True) if graph.is_read(y)}
        stop = {variable for x in inputs for variable in x.view.variables}
        found = gradients_of_views(zip(rest[::2], rest[1::2], strict=True), list(wanted.values()), stop)
        gradients = dict(zip(wanted, found, strict=True))
        return tuple(gradients.get(y, y) for y in outputs)


def call_opaquely(
    graph: Builder, function: Callable[..., R], arguments: tuple[Any, ...], fed: Callable[[Variable], Array]
) -> R:
    variables = tuple(dict.fromkeys(variable for x in _tensors(arguments) for variable in x.view.variables))
    inputs = graph.tensors(map(View.of, variables))
    for x in inputs:
        graph.scalar(x)  # so that a map finds it known
    trial, answers = _trial_graph(graph), []

    def read(x: Tensor) -> Array:
        answers.append(evaluate(trial, x.view, fed))
        return answers[-1]

    with trial.attributed(graph.origin()):
        results = function(*_moved(arguments, trial, lambda x: x.view, read))
    found = tuple(Result(x.shape, x.dtype, is_wide(x)) for x in _tensors(results))
    outputs = iter(graph.apply(Opaque(function, arguments, variables, tuple(answers), found), *inputs))
    moved: R = _moved(results, graph, lambda _: next(outputs).view)
    return moved


def _trial_graph(graph: Builder) -> Graph:
    """It knows the values of the other graph, and adds nothing to that."""
    trial = Graph(target_of(graph.options))
    trial.open(trial.options, OperatorGraph(next_number=graph.next_number()))
    trial.constants, trial.known = ChainMap({}, graph.constants), ChainMap({}, graph.known)
    trial.producers = ChainMap({}, graph.producers)
    return trial


def _moved(
    value: Any, graph: Builder, view_of: Callable[[Tensor], View], read: Callable[[Tensor], Array] | None = None
) -> Any:
    """Arguments or results, with each tensor in them replaced by one of another graph."""
    inner = partial(_moved, graph=graph, view_of=view_of, read=read)
    match value:
        case Tensor():
            return Tensor(graph, view_of(value))
        case Node():
            return replace(value, graph=graph, attributes=inner(value.attributes), read=read)
        case TensorSequence():
            return TensorSequence(inner(value.items))
        case dict():
            return {name: inner(each) for name, each in value.items()}
        case list() | tuple() if type(value) in (list, tuple):
            return type(value)(map(inner, value))
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(x: Tensor) -> View:
        found.append(x)
        return x.view

    _moved(value, cast("Builder", None), note)
    return found
