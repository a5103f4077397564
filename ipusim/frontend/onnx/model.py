"""An ONNX model as a source of tile graphs."""

import functools
from collections.abc import Collection, Mapping

import onnx

from ipusim.dtypes import Array, DType, Shape, is_float
from ipusim.errors import Error
from ipusim.frontend.batch import Batch
from ipusim.frontend.batch_norm import fold_batch_norms
from ipusim.frontend.inputs import Input
from ipusim.frontend.onnx.coverage import check_supported
from ipusim.frontend.onnx.load import Model
from ipusim.frontend.onnx.lower import Lowering, initializers_of
from ipusim.frontend.onnx.order import node_inputs, sorted_nodes
from ipusim.frontend.patterns import join_log_softmax
from ipusim.graph.graph import Graph
from ipusim.graph.tensor import Tensor
from ipusim.ops.registry import onnx_type
from ipusim.support.progress import Progress, silent, track


class OnnxModel:
    """A model that has been checked, and can be lowered for any shapes of its inputs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        proto = model.proto.graph
        self._nodes = sorted_nodes(proto)
        check_supported(model.proto, self._nodes)
        self._nodes = join_log_softmax(self._nodes)
        self.initializers = initializers_of(proto)
        self.inputs = {value.name: _input(value, optional=value.name in self.initializers) for value in proto.input}
        self.batch = Batch(self.inputs)
        self.outputs = list(dict.fromkeys(output.name for output in proto.output))

    @property
    def float_outputs(self) -> dict[str, DType]:
        """The outputs that the model declares as floats, or leaves without a type."""
        declared = {output.name: output.type.tensor_type.elem_type for output in self.model.proto.graph.output}
        types = {name: onnx_type(number or onnx.TensorProto.FLOAT) for name, number in declared.items()}
        return {name: dtype for name, dtype in types.items() if is_float(dtype)}

    def lower(
        self,
        graph: Graph,
        shapes: Mapping[str, Shape],
        feeds: Mapping[str, Array],
        progress: Progress,
        differentiated: Collection[str] = (),
    ) -> dict[str, Tensor]:
        """Appends the model to a graph, and returns its tensors by name. Naming the graph's outputs is left open.

        `shapes` says which inputs are fed. `feeds` is read only where a shape depends on an input's value.
        Weights that are `differentiated` become variables, and nothing that follows from them is folded.
        """
        parts = self.batch.part_shapes(shapes, graph.deployment.parts)
        graph.recipes.folds, graph.recipes.feeds = True, {name: feeds[name] for name in feeds.keys() - parts.keys()}
        lowering = Lowering(self.model, graph, is_differentiated=bool(differentiated))
        values = lowering.main.values
        read = {*self.outputs, *differentiated, *(name for node in self._nodes for name in node_inputs(node))}
        for name, proto in self.initializers.items():
            if name in read and name not in shapes:
                values[name] = lowering.constant(proto, name, is_variable=name in differentiated)

        # Weights come first, with the nodes that only prepare them: the planners must know what memory is left.
        later = []
        for node in self._nodes:
            if all(name in values and name not in differentiated for name in node_inputs(node)):
                lowering.node(node, lowering.main)
            else:
                later.append(node)
        if graph.fold_batch_norm:
            later = fold_batch_norms(later, values, self.outputs)
        used = (values.get(name) for node in later for name in node_inputs(node))
        weights = {variable for value in used if isinstance(value, Tensor) for variable in value.view.variables}
        graph.reserve(sum(v.chip_bytes for v in weights))

        for name, spec in self.inputs.items():
            if name in parts:
                values[name] = graph.batch_input(name, parts[name], spec.dtype)
            elif name in shapes:
                values[name] = graph.input(name, shapes[name], spec.dtype)
        for node in track(later, "Lowering operators", progress):
            lowering.node(node, lowering.main)
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        if others := [name for name in self.outputs if name not in tensors]:
            raise Error(f"the output {others[0]} is a sequence or an empty optional; outputs must be tensors")
        for output in self.model.proto.graph.output:
            declared, found = output.type.tensor_type.elem_type, tensors[output.name].dtype
            if declared and onnx_type(declared) != found:
                raise Error(
                    f"the output {output.name} is declared as {onnx_type(declared)}, but its node gives {found}"
                )
        return tensors

    def check_joinable(self, graph: Graph, tensors: Mapping[str, Tensor], feeds: Mapping[str, Array]) -> None:
        """Where the batch runs in parts, each output must be the parts' outputs one after another."""
        if not graph.split_inputs:
            return
        declared = {output.name: output for output in self.model.proto.graph.output}
        part = min(graph.inputs[name].shape[0] for name in graph.split_inputs)

        @functools.cache
        def doubled() -> dict[str, Tensor]:
            shapes = {name: graph.whole_shape(name) for name in graph.inputs}
            shapes |= {name: (2 * shapes[name][0], *shapes[name][1:]) for name in graph.split_inputs}
            return self.lower(graph.empty_copy(), shapes, feeds, silent)

        def doubled_shape(name: str) -> Shape:
            return doubled()[name].shape

        for name in self.outputs:
            shape = tensors[name].shape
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
