"""An ONNX model as a source of operator graphs."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import onnx

from ipusim.deployment import Deployment
from ipusim.dtypes import Array, DType, Shape, is_float
from ipusim.errors import Error
from ipusim.frontend.inputs import Input, symbol_sizes
from ipusim.frontend.onnx.coverage import check_supported
from ipusim.frontend.onnx.hints import hints_of
from ipusim.frontend.onnx.load import Model
from ipusim.frontend.onnx.lower import Lowering, initializers_of
from ipusim.frontend.onnx.order import node_inputs, node_label, sorted_nodes
from ipusim.ir.operators import OperatorGraph, Origin, all_ops
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import View
from ipusim.ops.registry import onnx_type
from ipusim.options import Options, target_of
from ipusim.support.progress import Progress, track
from ipusim.tracing.opaque import Opaque
from ipusim.tracing.sizes import SizeReader
from ipusim.tracing.tracer import Tracer, lowering_tracer

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


class Lowered(NamedTuple):
    """A model's ops, before any pass. The graph has the model's names for its values, and no outputs yet."""

    graph: OperatorGraph
    builder: Tracer


class OnnxModel:
    """A model that has been checked, and can be lowered for any shapes of its inputs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        proto = model.proto.graph
        self.hints = hints_of(model.proto)
        self.nodes = sorted_nodes(proto, also=self.hints.updates.values())
        check_supported(model.proto, self.nodes)
        self.initializers = initializers_of(proto)
        self.inputs = {value.name: _input(value, optional=value.name in self.initializers) for value in proto.input}
        self.outputs = list(dict.fromkeys(output.name for output in proto.output))
        #: The last two, each with what it was lowered for. Most options change nothing here, so a what-if reuses it.
        self._lowered: deque[tuple[object, Lowered]] = deque(maxlen=2)

    @property
    def origins(self) -> dict[str, Origin]:
        """The node that gives each value of the main graph."""
        return {name: Origin(node_label(node), node.op_type, 0) for node in self.nodes for name in node.output if name}

    @property
    def float_outputs(self) -> dict[str, DType]:
        """The outputs that the model declares as floats, or leaves without a type."""
        declared = {output.name: output.type.tensor_type.elem_type for output in self.model.proto.graph.output}
        types = {name: onnx_type(number or onnx.TensorProto.FLOAT) for name, number in declared.items()}
        return {name: dtype for name, dtype in types.items() if is_float(dtype)}

    def lower(
        self,
        options: Options,
        shapes: Mapping[str, Shape],
        feeds: Mapping[str, Array],
        progress: Progress,
        differentiated: Collection[str],
        part_shapes: Mapping[str, Shape],
    ) -> Lowered:
        """`shapes` says which inputs are fed. `feeds` is read only where a shape depends on an input's value.

        Weights that are `differentiated` are no constants, so nothing that follows from them is folded. For a part of
        the batch, `part_shapes` are those that the values which hold it must have.
        """
        key = (
            dict(shapes),
            Deployment.of(options).parts > 1,
            dict(part_shapes),
            set(differentiated),
            list(self.outputs),
            dict(options["state"]),
            list(options["bounds"].items()),
            # Its attention goes in blocks that suit a chip's memory.
            any(node.op_type == "GroupQueryAttention" for node in self.nodes) and target_of(options).memory_bytes,
        )
        for earlier, lowered in self._lowered:
            if earlier == key and lowered.graph.suits(feeds):
                return lowered
        builder = lowering_tracer(options)
        lowered = Lowered(self._lower(builder, shapes, feeds, progress, differentiated, part_shapes), builder)
        # An opaque op may have looked at the target.
        is_opaque = any(isinstance(op.primitive, Opaque) for op in all_ops(lowered.graph.ops))
        if not is_opaque and not lowered.graph.is_probe:
            self._lowered.append((key, lowered))
        return lowered

    def _lower(
        self,
        graph: Tracer,
        shapes: Mapping[str, Shape],
        feeds: Mapping[str, Array],
        progress: Progress,
        differentiated: Collection[str],
        part_shapes: Mapping[str, Shape],
    ) -> OperatorGraph:
        graph.feeds = {name: feeds[name] for name in feeds.keys() - part_shapes.keys()}
        reader = SizeReader(graph, feeds, graph.is_static)
        # The parts of a batch would each have sizes of their own.
        graph.reader = reader if graph.deployment.parts == 1 else None
        lowering = Lowering(self.model, graph, is_differentiated=bool(differentiated))
        values = lowering.main.values
        read = {*self.outputs, *differentiated, *(name for node in self.nodes for name in node_inputs(node))}
        for name, proto in self.initializers.items():
            if name in read and name not in shapes:
                values[name] = lowering.constant(proto, name, is_variable=name in differentiated)

        with reader.lowering():
            # Nodes that read no input come first. The numbers that a seed gives each random node follow this order.
            later = []
            for node in self.nodes:
                if all(name in values and name not in differentiated for name in node_inputs(node)):
                    lowering.node(node, lowering.main)
                else:
                    later.append(node)
            for name, spec in self.inputs.items():
                if name in shapes:
                    values[name] = graph.input(name, shapes[name], spec.dtype)
            for node in track(later, "Lowering operators", progress):
                _lower_node(lowering, node, part_shapes)
            graph.names = {name: x.view for name, x in values.items() if isinstance(x, Tensor)}
            self._check_outputs(graph.names)
        graph.feeds, graph.reader = {}, None
        return reader.with_sizes(replace(graph.finished(), notes=lowering.notes.lines()))

    def _check_outputs(self, values: Mapping[str, View]) -> None:
        if others := [name for name in self.outputs if name not in values]:
            raise Error(f"the output {others[0]} is a sequence or an empty optional; outputs must be tensors")
        for output in self.model.proto.graph.output:
            declared, found = output.type.tensor_type.elem_type, values[output.name].dtype
            if declared and onnx_type(declared) != found:
                raise Error(
                    f"the output {output.name} is declared as {onnx_type(declared)}, but its node gives {found}"
                )

    def stale_shapes(self, shapes: Mapping[str, Shape]) -> Iterator[str]:
        """Notes on the outputs whose shapes are not the declared ones. `shapes` has those of inputs and outputs."""
        sizes = symbol_sizes(self.inputs, shapes)
        for output in self.model.proto.graph.output:
            if output.name in shapes and (shape := _declared_shape(output)) is not None:
                found = shapes[output.name]
                wanted = (sizes.get(each, each) if isinstance(each, str) else each for each in shape)
                pairs = zip(wanted, found, strict=False)
                if len(shape) != len(found) or any(isinstance(said, int) and said != size for said, size in pairs):
                    text = ", ".join(f"{each}={sizes[str(each)]}" if each in sizes else str(each) for each in shape)
                    yield f"The output {output.name} has the shape {list(found)}, but the model declares [{text}]."


def _lower_node(lowering: Lowering, node: onnx.NodeProto, part_shapes: Mapping[str, Shape]) -> None:
    """A reshape follows the whole batch's, since it may name the batch's size, or squeeze a part of one sample away."""
    values = lowering.main.values
    if node.op_type in _RESHAPES and not node.domain and node.output[0] in part_shapes:
        x, shape = values[node.input[0]], part_shapes[node.output[0]]
        if isinstance(x, Tensor) and x.size == math.prod(shape):
            values[node.output[0]] = x.reshape(shape)
            return
    lowering.node(node, lowering.main)
    for name in part_shapes.keys() & set(node.output):
        x, shape = values[name], part_shapes[name]
        if not isinstance(x, Tensor) or _squeezed(x.shape) != _squeezed(shape):
            raise Error(f"{node.op_type} node {node_label(node)} does not give the shape {list(shape)}")
        values[name] = x.reshape(shape)


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _input(value: onnx.ValueInfoProto, *, optional: bool) -> Input:
    try:
        if not value.type.HasField("tensor_type"):
            raise Error("it is not a tensor; sequences, maps and optionals are not supported")
        dtype = onnx_type(value.type.tensor_type.elem_type)
    except Error as error:
        raise Error(f"the input {value.name}: {error}") from error
    return Input(dtype, _declared_shape(value), optional)


def _declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    """A dimension with neither size nor name gets a name, so that it can be bound."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"{value.name}:{axis}"
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    )
