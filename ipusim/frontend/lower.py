"""Lowers an ONNX graph, node by node, to a tile graph."""

import functools
import inspect
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import onnx

from ipusim.dtypes import Array, Shape, device_bytes
from ipusim.errors import Error
from ipusim.frontend.inputs import Input
from ipusim.frontend.load import Model
from ipusim.frontend.order import node_inputs, node_label, sorted_nodes
from ipusim.frontend.schemas import attributes_of, check_inputs, find_schema
from ipusim.frontend.support import check_supported, domain_of, opsets_of
from ipusim.frontend.tensors import read_sparse_tensor, read_tensor
from ipusim.graph.graph import Graph
from ipusim.graph.recipes import SMALL_ELEMENTS
from ipusim.graph.tensor import Tensor
from ipusim.ops.registry import OPERATORS, Node, onnx_type
from ipusim.progress import Progress, track

Values = MutableMapping[str, Tensor]


class OnnxModel:
    """A model that has been checked, and can be lowered for any shapes of its inputs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        proto = model.proto.graph
        self._nodes = sorted_nodes(proto)
        check_supported(self._nodes, opsets_of(model.proto))
        self._initializers: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = {
            **{tensor.name: tensor for tensor in proto.initializer},
            **{sparse.values.name: sparse for sparse in proto.sparse_initializer},
        }
        self.inputs = {value.name: _input(value, optional=value.name in self._initializers) for value in proto.input}

    def build(self, graph: Graph, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress) -> None:
        """`shapes` says which inputs are fed. `feeds` is read only where a shape depends on an input's value."""
        graph.recipes.enabled, graph.recipes.feeds = True, feeds
        lowering = _Lowering(self.model, graph)
        outputs = [output.name for output in self.model.proto.graph.output]
        read = {*outputs, *(name for node in self._nodes for name in node_inputs(node))} - shapes.keys()
        values = {name: lowering.constant(proto, name) for name, proto in self._initializers.items() if name in read}

        # Weights come first, with the nodes that only prepare them: the planners must know what memory is left.
        later = []
        for node in self._nodes:
            if all(name in values for name in node_inputs(node)):
                lowering.node(node, values)
            else:
                later.append(node)
        weights = {
            v for node in later for name in node_inputs(node) if name in values for v in values[name].view.variables
        }
        graph.reserved_bytes = sum(v.size * device_bytes(v.storage) for v in weights) // graph.target.tiles

        values |= {name: graph.input(name, shape, self.inputs[name].dtype) for name, shape in shapes.items()}
        for node in track(later, "Lowering operators", progress):
            lowering.node(node, values)
        for name in dict.fromkeys(outputs):
            graph.output(name, values[name])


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


class _Lowering:
    def __init__(self, model: Model, graph: Graph) -> None:
        self._folder, self._graph, self._opsets = model.folder, graph, opsets_of(model.proto)

    def constant(self, proto: onnx.TensorProto | onnx.SparseTensorProto, name: str | None = None) -> Tensor:
        """Small constants are read now, since they may be shapes or scalars. Weights are read when they are loaded."""
        is_dense = isinstance(proto, onnx.TensorProto)
        values = proto if isinstance(proto, onnx.TensorProto) else proto.values
        load = functools.partial(read_tensor if is_dense else read_sparse_tensor, proto, self._folder)
        try:
            tensor = self._graph.lazy_constant(proto.dims, onnx_type(values.data_type), load, name)
        except Error as error:
            raise Error(f"the constant {values.name}: {error}") from error
        if tensor.size <= SMALL_ELEMENTS and values.data_location != onnx.TensorProto.EXTERNAL:
            self._graph.recipes.note_known(tensor.view, load())
        return tensor

    def node(self, node: onnx.NodeProto, values: Values) -> None:
        try:
            with self._graph.scope(node_label(node), node.op_type):
                results = self._lower(node, [values[name] if name else None for name in _trimmed(node.input)])
            for position, name in enumerate(node.output):
                if name:
                    if position >= len(results) or (result := results[position]) is None:
                        raise Error(f"its output {position} ({name}) is not supported")
                    values[name] = result
        except Error as error:
            raise Error(f"{node.op_type} node {node_label(node)}: {error}") from error

    def _lower(self, node: onnx.NodeProto, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        domain = domain_of(node)
        opset = self._opsets.get(domain, 1)
        schema, lower = find_schema(domain, node.op_type, opset), OPERATORS[domain, node.op_type].lower
        if schema:
            check_inputs(schema, [tensor.dtype if tensor else None for tensor in inputs])
        else:
            try:
                inspect.signature(lower).bind(None, *inputs)
            except TypeError as error:
                raise Error(f"it has the wrong number of inputs: {error}") from None
        attributes = {name: self._attribute(attribute) for name, attribute in attributes_of(node, schema).items()}
        results = lower(Node(self._graph, node.op_type, opset, attributes, len(_trimmed(node.output))), *inputs)
        return [results] if isinstance(results, Tensor) else results

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.constant(value)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _trimmed(names: Sequence[str]) -> list[str]:
    """Without the optional ones left out at the end."""
    last = max((position for position, name in enumerate(names) if name), default=-1)
    return list(names)[: last + 1]
