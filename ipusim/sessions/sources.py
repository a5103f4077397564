"""The things that can be simulated, and how each becomes a tile graph."""

import copy
import difflib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self

import onnx

from ipusim.batching.inputs import RECURRENT, Batch
from ipusim.batching.parts import Job, fixed_batch, lower_for_a_part
from ipusim.deployment import Deployment
from ipusim.dtypes import Array, Shape
from ipusim.eager.emission import emitted
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.examples import load_example
from ipusim.frontend.inputs import Input, bound_shapes
from ipusim.frontend.onnx.load import Model, load_model
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Backward, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import View
from ipusim.numerics.trials import ON_ONE_CHIP
from ipusim.ops.primitives.pieces import CROWDED_SHARE
from ipusim.options import Options, all_options, target_of
from ipusim.passes import run_passes
from ipusim.sessions.gradients import output_gradients
from ipusim.support.progress import Progress, silent
from ipusim.support.torch_values import check_not_a_module
from ipusim.support.user_code import function_in

Build = Callable[[Graph], object]
ModelLike = str | os.PathLike[str] | onnx.ModelProto | Graph | Build

_EXAMPLE = "example:"
# For a probe of sizes, which may lack the nodes that the options are about. It takes its state as inputs.
_FOR_A_PROBE = {**ON_ONE_CHIP, "recompute": False, "state": {}}
# A graph is changed while it is extended, and sessions in other threads may be made from the same one.
_extending = threading.RLock()


class Source(Protocol):
    #: What profiles call the model.
    name: str
    inputs: Mapping[str, Input]
    #: Sizes of symbolic dimensions that nothing else binds.
    default_dims: Mapping[str, int]
    options: Options
    #: None for a tile graph or a checkpoint.
    onnx_model: Model | None

    def graph(
        self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress, **changes: Any
    ) -> Graph:
        """`changes` are options that replace the source's own."""


def open_source(model: ModelLike, given: Mapping[str, Any], gradients: Sequence[str] = ()) -> Source:
    """`given` are the options that the user gave."""
    if isinstance(model, Graph):
        if given:
            raise Error(f"{', '.join(given)} must be given to the Graph itself, which was planned for its own")
        return _GraphSource(model, gradients)
    check_not_a_module(model)
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    file, colon, function = name.rpartition(".py:")
    if name.endswith(".py"):
        raise Error(f"name the function in {name} that builds the graph, as in {name}:build")
    if colon:
        return _built(function_in(Path(f"{file}.py"), function), Graph(**given), gradients)
    if callable(model) and not isinstance(model, str | os.PathLike | onnx.ModelProto):
        return _built(model, Graph(**given), gradients)
    options = all_options(given)
    if name.startswith(_EXAMPLE):
        example = load_example(name.removeprefix(_EXAMPLE), options["seed"])
        return OnnxSource(OnnxModel(load_model(example)), options, {"batch": 1}, gradients)
    return OnnxSource(OnnxModel(load_model(model)), options, {}, gradients)


def on_tiles(lowered: OperatorGraph, options: Options, progress: Progress) -> Graph:
    """Runs the passes and emits the ops. If `ipus` is auto, it becomes as many as the weights are likely to need."""
    operators, deployment, target = run_passes(lowered, options), Deployment.of(options), target_of(options)
    filled = operators.resident_bytes / target.memory_bytes
    if deployment.ipus == "auto":
        options["ipus"] = deployment.likely_chips(max(filled, operators.offchip_bytes / max(target.offchip.bytes, 1)))
    chips, is_training = Deployment.of(options).chips, lowered.backward is not None
    largest_bytes = max((each.chip_bytes for each in operators.constants if not each.is_offchip), default=0)
    is_crowded = 1 < chips < 2 * filled and largest_bytes > CROWDED_SHARE * target.memory_bytes and not is_training
    if is_crowded or chips != deployment.chips:
        operators = run_passes(replace(lowered, is_crowded=is_crowded), options)
    return emitted(operators, options, progress)


class OnnxSource:
    def __init__(self, model: OnnxModel, options: Options, dims: Mapping[str, int], gradients: Sequence[str]) -> None:
        self.model, self.options, self._gradients = model, options, gradients
        if gradients:
            model.hints.check_gradients()
        seeds = [pair for pair in model.float_outputs.items() if gradients and pair[0] not in options["state"]]
        seed_inputs = {f"{name}.grad": Input(dtype, None, optional=True) for name, dtype in seeds}
        self._batch, parts = _batch_of(model, options), Deployment.of(options).parts
        self.default_dims: Mapping[str, int] = self._batch.rounded_up({**model.hints.sizes, **dims}, parts)
        inputs = self._batch.whole_inputs(model.inputs, parts)
        states = {name: replace(inputs[name], optional=True, is_state=True) for name in _states(model, options)}
        self.inputs: Mapping[str, Input] = inputs | states | seed_inputs
        self.onnx_model: Model | None = model.model
        self.name, self._shown = model.model.name, list[str]()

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
        options = all_options({**self.options, **changes})
        self.model.hints.check_sizes(self.inputs, shapes)
        lowered = self._lowered(options, shapes, feeds, progress)
        if lowered.is_probe:
            return on_tiles(replace(lowered, backward=None), all_options({**options, **_FOR_A_PROBE}), progress)
        return on_tiles(lowered, options, progress)

    def _lowered(
        self, options: Options, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress
    ) -> OperatorGraph:
        job = Job(self.model, options, shapes, feeds, progress, self.model.outputs, self._gradients)
        graph, builder = lower_for_a_part(job, self._batch)
        graph = replace(graph, notes=(*graph.notes, *self.model.hints.notes_on_a_run()))
        return replace(graph, backward=Backward(builder, self._backward) if self._gradients else None)

    def _backward(self, graph: Builder) -> None:
        shown = {name: graph.outputs.pop(name) for name in self._shown}
        leaves = (name for name in (*self.model.inputs, *self.model.initializers) if name in graph.names)
        output_gradients(graph, {name: Tensor(graph, graph.names[name]) for name in leaves}, self._gradients)
        graph.outputs |= shown


def _states(model: OnnxModel, options: Options) -> list[str]:
    """The inputs that the option `state` names."""
    names = list(options["state"].values())
    for output, name in options["state"].items():
        if output not in model.outputs:
            raise Error(f"the model has no output called {output} to keep as state; it has: {', '.join(model.outputs)}")
        if name not in model.inputs or model.inputs[name].optional:
            inputs = ", ".join(name for name, spec in model.inputs.items() if not spec.optional)
            raise Error(f"the model has no input called {name} to take a state; its inputs are: {inputs}")
        if names.count(name) > 1:
            raise Error(f"the input {name} is given two outputs as its state")
    return names


def _batch_of(model: OnnxModel, options: Options) -> Batch:
    """A fixed first axis of a recurrent model may be its time. That is tried out, with any other sizes."""
    batch, parts = Batch(model.inputs), Deployment.of(options).parts
    if parts == 1 or not batch.is_fixed:
        return batch
    inputs = batch.whole_inputs(model.inputs, parts)
    is_recurrent = any(origin.type in RECURRENT for origin in model.origins.values())
    if not is_recurrent or any(spec.shape is None for spec in inputs.values()):
        return batch
    dims = {size: parts for spec in inputs.values() for size in spec.shape or () if isinstance(size, str)}
    return fixed_batch(Job(model, options, bound_shapes(inputs, {}, dims, {}), {}, silent, model.outputs), batch)


def _hint(name: str, known: Iterable[str], proto: onnx.GraphProto) -> str:
    """Profiles show the names of nodes, so those are what users try first."""
    if outputs := [each for node in proto.node if node.name == name for each in node.output if each]:
        return f"; that is a node, which gives {', '.join(outputs)}"
    close = difflib.get_close_matches(name, sorted(known))
    return f"; the closest names are {', '.join(close)}" if close else ""


class _GraphSource:
    """`build` is the function that filled the graph, if one did."""

    def __init__(self, graph: Graph, gradients: Sequence[str], build: Build | None = None) -> None:
        if graph.options["state"]:
            raise Error("state is for ONNX models; in a tile graph, a variable with an initial value outlives a run")
        if graph.options["bounds"]:
            raise Error("bounds are for ONNX models; a tile graph's shapes are fixed")
        if graph.options["quantize"] != "none" or graph.options["keep_float32"]:
            raise Error("quantize and keep_float32 are for models; a tile graph chooses the type of each variable")
        if graph.deployment.parts > 1:
            raise Error("micro-batches and replicas are for ONNX models; a tile graph does not say where its batch is")
        self._gradients, self._build = gradients, build
        with _extending:
            leaves = {
                v.name: Tensor(graph, View.of(v))
                for v in (*graph.loaders, *(each.variable for each in graph.inputs.values()))
            }
            add = functools.partial(output_gradients, graph, leaves, gradients)
            self._graph = graph.extended(add) if gradients else copy.copy(graph)
        self.inputs: Mapping[str, Input] = {
            name: Input(each.variable.dtype, each.variable.shape, each.default is not None)
            for name, each in self._graph.inputs.items()
        }
        self.default_dims: Mapping[str, int] = {}
        self.name, self.options = "", graph.options
        self.onnx_model: Model | None = None

    def graph(
        self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress, **changes: Any
    ) -> Graph:
        if not changes:
            return self._graph
        if changes.keys() <= vars(self._graph.deployment).keys():
            return self._graph.with_options(**changes)
        if self._build is None:
            raise Error("a tile graph is planned as it is built, so its options are fixed")
        return _built(self._build, Graph(**{**self.options, **changes}), self._gradients).graph(shapes, feeds, progress)


def _built(build: Build, graph: Graph, gradients: Sequence[str]) -> Source:
    build(graph)
    if not graph.outputs:
        raise Error("the function must add to the graph that it is given, and name a result with graph.output")
    return _GraphSource(graph, gradients, build)
