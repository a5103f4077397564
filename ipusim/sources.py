"""The things that can be simulated, and how each becomes a tile graph."""

import os
import runpy
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import onnx

from ipusim.dtypes import Array, Shape
from ipusim.errors import Error
from ipusim.examples import load_example
from ipusim.frontend.inputs import Input
from ipusim.frontend.load import Model, load_model
from ipusim.frontend.lower import OnnxModel
from ipusim.graph.graph import Graph
from ipusim.progress import Progress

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

    def graph(self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress) -> Graph: ...


def open_source(model: ModelLike, options: Mapping[str, Any]) -> Source:
    """`options` are those of `Graph` that the user gave."""
    if isinstance(model, Graph):
        if options:
            raise Error(f"{', '.join(options)} must be given to the Graph itself, which was planned for its own")
        return _GraphSource(model)
    empty = Graph(**options)
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    file, colon, function = name.rpartition(".py:")
    if name.startswith(_EXAMPLE):
        return _OnnxSource(load_example(name.removeprefix(_EXAMPLE), empty.seed), empty, {"batch": 1})
    if name.endswith(".py"):
        raise Error(f"name the function in {name} that builds the graph, as in {name}:build")
    if colon:
        return _built(_function_in(Path(f"{file}.py"), function), empty)
    if isinstance(model, str | os.PathLike | onnx.ModelProto) or not callable(model):
        return _OnnxSource(model, empty, {})
    return _built(model, empty)


class _OnnxSource:
    def __init__(self, model: str | os.PathLike[str] | onnx.ModelProto, like: Graph, dims: Mapping[str, int]) -> None:
        self._model = OnnxModel(load_model(model))
        self._like = like
        self.inputs: Mapping[str, Input] = self._model.inputs
        self.default_dims = dims
        self.seed = like.seed
        self.onnx_model: Model | None = self._model.model

    def graph(self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress) -> Graph:
        graph = self._like.empty_copy()
        self._model.build(graph, shapes, feeds, progress)
        return graph


class _GraphSource:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.inputs: Mapping[str, Input] = {name: Input(v.dtype, v.shape) for name, v in graph.inputs.items()}
        self.default_dims: Mapping[str, int] = {}
        self.seed = graph.seed
        self.onnx_model: Model | None = None

    def graph(self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress) -> Graph:
        return self._graph


def _built(build: Builder, graph: Graph) -> Source:
    build(graph)
    if not graph.outputs:
        raise Error("the function must add to the graph that it is given, and name a result with graph.output")
    return _GraphSource(graph)


def _function_in(path: Path, name: str) -> Builder:
    """The file is the user's own program, so whatever goes wrong in it is bad input."""
    if not path.is_file():
        raise Error(f"{path} does not exist")

    def build(graph: Graph) -> None:
        try:
            function = runpy.run_path(str(path)).get(name)
            if not callable(function):
                raise Error(f"there is no function called {name}")
            function(graph)
        except Exception as error:
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise Error(f"{path}{_line_in(path, error)}: {cause}") from error

    return build


def _line_in(path: Path, error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f", line {frames[-1].lineno}" if frames else ""
