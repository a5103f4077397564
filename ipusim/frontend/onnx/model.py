"""An ONNX model as a source of operator graphs."""

import functools
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx

from ipusim.deployment import Deployment
from ipusim.dtypes import Array, DType, Shape, is_float
from ipusim.errors import Error
from ipusim.frontend.batch import Batch
from ipusim.frontend.inputs import Input, gives_same_shapes
from ipusim.frontend.onnx.coverage import check_supported
from ipusim.frontend.onnx.load import Model
from ipusim.frontend.onnx.lower import Lowering, initializers_of
from ipusim.frontend.onnx.order import node_inputs, sorted_nodes
from ipusim.ir.operators import OperatorGraph, all_ops
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import View
from ipusim.ops.registry import onnx_type
from ipusim.options import Options
from ipusim.support.progress import Progress, silent, track
from ipusim.tracing.opaque import Opaque
from ipusim.tracing.tracer import Tracer


class Lowered(NamedTuple):
    """A model's ops, before any pass. The graph has the model's names for its values, and no outputs yet."""

    graph: OperatorGraph
    builder: Tracer


class OnnxModel:
    """A model that has been checked, and can be lowered for any shapes of its inputs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        proto = model.proto.graph
        self._nodes = sorted_nodes(proto)
        check_supported(model.proto, self._nodes)
        self.initializers = initializers_of(proto)
        self.inputs = {value.name: _input(value, optional=value.name in self.initializers) for value in proto.input}
        self.batch = Batch(self.inputs)
        self.outputs = list(dict.fromkeys(output.name for output in proto.output))
        #: The last two, each with what it was lowered for. Most options change nothing here, so a what-if reuses it.
        self._lowered: deque[tuple[object, Lowered]] = deque(maxlen=2)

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
        differentiated: Collection[str] = (),
    ) -> Lowered:
        """`shapes` says which inputs are fed. `feeds` is read only where a shape depends on an input's value.

        Weights that are `differentiated` are no constants, so nothing that follows from them is folded.
        """
        key = dict(shapes), Deployment.of(options).parts, set(differentiated), list(self.outputs)
        for earlier, lowered in self._lowered:
            if earlier == key and gives_same_shapes(lowered.graph.deciding, feeds):
                return lowered
        # Cutting weights over chips is left to its pass.
        builder = Tracer({**options, "ipus": 1, "pins": {}})
        self._lower(builder, shapes, feeds, progress, differentiated)
        lowered = Lowered(builder.finished(), builder)
        # An opaque op may have looked at the target.
        if not any(isinstance(op.primitive, Opaque) for op in all_ops(lowered.graph.ops)):
            self._lowered.append((key, lowered))
        return lowered

    def _lower(
        self,
        graph: Tracer,
        shapes: Mapping[str, Shape],
        feeds: Mapping[str, Array],
        progress: Progress,
        differentiated: Collection[str],
    ) -> None:
        parts = self.batch.part_shapes(shapes, graph.deployment.parts)
        graph.feeds = {name: feeds[name] for name in feeds.keys() - parts.keys()}
        lowering = Lowering(self.model, graph, is_differentiated=bool(differentiated))
        values = lowering.main.values
        read = {*self.outputs, *differentiated, *(name for node in self._nodes for name in node_inputs(node))}
        for name, proto in self.initializers.items():
            if name in read and name not in shapes:
                values[name] = lowering.constant(proto, name, is_variable=name in differentiated)

        # Nodes that read no input come first. The numbers that a seed gives each random node follow from this order.
        later = []
        for node in self._nodes:
            if all(name in values and name not in differentiated for name in node_inputs(node)):
                lowering.node(node, lowering.main)
            else:
                later.append(node)
        for name, spec in self.inputs.items():
            if name in parts:
                values[name] = graph.batch_input(name, parts[name], spec.dtype)
            elif name in shapes:
                values[name] = graph.input(name, shapes[name], spec.dtype)
        for node in track(later, "Lowering operators", progress):
            lowering.node(node, lowering.main)
        graph.feeds, graph.names = {}, {name: x.view for name, x in values.items() if isinstance(x, Tensor)}
        self._check_outputs(graph.names)

    def _check_outputs(self, values: Mapping[str, View]) -> None:
        if others := [name for name in self.outputs if name not in values]:
            raise Error(f"the output {others[0]} is a sequence or an empty optional; outputs must be tensors")
        for output in self.model.proto.graph.output:
            declared, found = output.type.tensor_type.elem_type, values[output.name].dtype
            if declared and onnx_type(declared) != found:
                raise Error(
                    f"the output {output.name} is declared as {onnx_type(declared)}, but its node gives {found}"
                )

    def check_joinable(
        self, graph: OperatorGraph, options: Options, shapes: Mapping[str, Shape], feeds: Mapping[str, Array]
    ) -> None:
        """Where the batch runs in parts, each output must be the parts' outputs one after another."""
        split = {name: each.variable for name, each in graph.inputs.items() if each.is_split}
        if not split:
            return
        declared = {output.name: output for output in self.model.proto.graph.output}
        part = min(variable.shape[0] for variable in split.values())

        def doubled_shape(name: str) -> Shape:
            doubled = {**shapes, **{each: (2 * shapes[each][0], *shapes[each][1:]) for each in split}}
            return self.lower(options, doubled, feeds, silent).graph.names[name].shape

        for name in self.outputs:
            shape = graph.names[name].shape
            self.batch.check_output(name, shape, declared.get(name), part, functools.partial(doubled_shape, name))


def _input(value: onnx.ValueInfoProto, *, optional: bool) -> Input:
    try:
        if not value.type.HasField("tensor_type"):
            raise Error("it is not a tensor; sequences, maps and optionals are not supported")
        dtype = onnx_type(value.type.tensor_type.elem_type)
    except Error as error:
        raise Error(f"the input {value.name}: {error}") from error
    if not value.type.tensor_type.HasField("shape"):
        return Input(dtype, None, optional)
    # A dimension with neither size nor name gets a name, so that it can be bound.
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"{value.name}:{axis}"
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    )
    return Input(dtype, shape, optional)
