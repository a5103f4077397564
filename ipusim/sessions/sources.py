"""The things that can be simulated, and how each becomes a tile graph."""

import copy
import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self

import onnx

from ipusim.dtypes import Array, Shape, is_float
from ipusim.errors import Error
from ipusim.examples import load_example
from ipusim.frontend.inputs import Input
from ipusim.frontend.onnx.load import Model, load_model
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.graph.graph import Graph
from ipusim.graph.tensor import Tensor
from ipusim.layout.views import View
from ipusim.ops.autodiff import gradients_from
from ipusim.ops.chips import total_over_parts
from ipusim.ops.elementwise import cast
from ipusim.support.progress import Progress
from ipusim.support.user_code import function_in

Builder = Callable[[Graph], object]
ModelLike = str | os.PathLike[str] | onnx.ModelProto | Graph | Builder

_EXAMPLE = "example:"


class Source(Protocol):
    inputs: Mapping[str, Input]
    #: Sizes of symbolic dimensions that nothing else binds.
    default_dims: Mapping[str, int]
    seed: int
    #: None for a tile graph.
    onnx_model: Model | None

    def graph(
        self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress, **changes: Any
    ) -> Graph:
        """`changes` are options of `Graph` that replace the source's own."""


def open_source(model: ModelLike, options: Mapping[str, Any], gradients: Sequence[str] = ()) -> Source:
    """`options` are those of `Graph` that the user gave."""
    if isinstance(model, Graph):
        if options:
            raise Error(f"{', '.join(options)} must be given to the Graph itself, which was planned for its own")
        return _GraphSource(model, gradients)
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    file, colon, function = name.rpartition(".py:")
    # A user's own tile graph runs as it is written, unless a pass is asked for.
    empty = Graph(**(options if colon or callable(model) else {"fuse": True, "in_place": True, **options}))
    if name.startswith(_EXAMPLE):
        return OnnxSource(
            load_example(name.removeprefix(_EXAMPLE), empty.seed), empty, {"batch": empty.deployment.parts}, gradients
        )
    if name.endswith(".py"):
        raise Error(f"name the function in {name} that builds the graph, as in {name}:build")
    if colon:
        return _built(function_in(Path(f"{file}.py"), function), empty, gradients)
    if isinstance(model, str | os.PathLike | onnx.ModelProto) or not callable(model):
        return OnnxSource(model, empty, {}, gradients)
    return _built(model, empty, gradients)


def _add_gradients(graph: Graph, tensors: Mapping[str, Tensor], names: Sequence[str]) -> None:
    """Gives each float output y the input y.grad, and each of `names` the output NAME.grad."""
    for name in names:
        if name not in tensors:
            raise Error(f"there is no input or weight called {name} to take the gradient for")
        if not is_float(tensors[name].dtype):
            raise Error(f"{name} is {tensors[name].dtype}, and only floats have gradients")
    seeds = [
        (Tensor(graph, y), graph.batch_input(f"{name}.grad", y.shape, y.dtype, default=1))
        for name, y in graph.outputs.items()
        if is_float(y.dtype)
    ]
    found = dict(zip(names, gradients_from(seeds, [tensors[name] for name in names]), strict=True))
    shared = [name for name in names if graph.deployment.parts > 1 and name not in graph.split_inputs]
    for name in shared:
        with graph.scope(f"{name}.accumulate", "Accumulate"):
            found[name] = total_over_parts(found[name])
    for name in shared:
        with graph.scope(f"{name}.grad", "GradSum"):
            found[name] = cast(found[name], tensors[name].dtype)
    for name, gradient in found.items():
        graph.output(f"{name}.grad", gradient)


class OnnxSource:
    """`like` is an empty graph with the target and the options."""

    def __init__(
        self,
        model: str | os.PathLike[str] | onnx.ModelProto,
        like: Graph,
        dims: Mapping[str, int],
        gradients: Sequence[str],
    ) -> None:
        self.model = OnnxModel(load_model(model))
        self.like, self._gradients = like, gradients
        seeds = self.model.float_outputs.items() if gradients else ()
        seed_inputs = {f"{name}.grad": Input(dtype, None, optional=True) for name, dtype in seeds}
        self.inputs: Mapping[str, Input] = (
            self.model.batch.whole_inputs(self.model.inputs, like.deployment.parts) | seed_inputs
        )
        self.default_dims = dims
        self.seed = like.seed
        self.onnx_model: Model | None = self.model.model
        self._shown: list[str] = []

    def showing(self, names: Sequence[str]) -> Self:
        """This source with more of the model's values as outputs. No gradient starts from them."""
        proto = self.model.model.proto.graph
        computed = (name for node in proto.node for name in node.output if name)
        known = {*self.model.inputs, *self.model.initializers, *computed}
        for name in names:
            if name not in known:
                raise Error(f"the model's main graph has no value called {name}{_hint(str(name), known, proto)}")
        source = copy.copy(self)
        source._shown = [name for name in names if name not in self.model.outputs]
        source.model = copy.copy(self.model)
        source.model.outputs = [*self.model.outputs, *source._shown]
        return source

    def graph(
        self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress, **changes: Any
    ) -> Graph:
        graph, model = self.like.empty_copy(**changes), self.model
        tensors = model.lower(graph, shapes, feeds, progress, set(self._gradients))
        model.check_joinable(graph, tensors, feeds)
        for name in model.outputs:
            if name not in self._shown:
                graph.output(name, tensors[name])
        if self._gradients:
            leaves = {name: tensors[name] for name in (*model.inputs, *model.initializers) if name in tensors}
            _add_gradients(graph, leaves, self._gradients)
        for name in self._shown:
            graph.output(name, tensors[name])
        return graph


def _hint(name: str, known: Iterable[str], proto: onnx.GraphProto) -> str:
    """Profiles show the names of nodes, so those are what users try first."""
    if outputs := [each for node in proto.node if node.name == name for each in node.output if each]:
        return f"; that is a node, which gives {', '.join(outputs)}"
    close = difflib.get_close_matches(name, sorted(known))
    return f"; the closest names are {', '.join(close)}" if close else ""


class _GraphSource:
    """`build` is the function that filled the graph, if one did."""

    def __init__(self, graph: Graph, gradients: Sequence[str], build: Builder | None = None) -> None:
        if graph.deployment.parts > 1:
            raise Error("micro-batches and replicas are for ONNX models; a tile graph does not say where its batch is")
        self._gradients, self._build = gradients, build
        leaves = {v.name: Tensor(graph, View.of(v)) for v in (*graph.loaders, *graph.inputs.values())}
        self._graph = graph.extended(lambda: _add_gradients(graph, leaves, gradients)) if gradients else graph
        self.inputs: Mapping[str, Input] = {
            name: Input(variable.dtype, variable.shape, name in self._graph.defaults)
            for name, variable in self._graph.inputs.items()
        }
        self.default_dims: Mapping[str, int] = {}
        self.seed = graph.seed
        self.onnx_model: Model | None = None

    def graph(
        self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress, **changes: Any
    ) -> Graph:
        if not changes:
            return self._graph
        if changes.keys() <= vars(self._graph.deployment).keys():
            graph = copy.copy(self._graph)
            graph.deployment = replace(graph.deployment, **changes)
            return graph
        if self._build is None:
            raise Error("a tile graph is planned as it is built, so its options are fixed")
        return _built(self._build, self._graph.empty_copy(**changes), self._gradients).graph(shapes, feeds, progress)


def _built(build: Builder, graph: Graph, gradients: Sequence[str]) -> Source:
    build(graph)
    if not graph.outputs:
        raise Error("the function must add to the graph that it is given, and name a result with graph.output")
    return _GraphSource(graph, gradients, build)
