"""Lowers ONNX nodes to ops: by the operator library, or by expanding a function's body."""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from ipusim.dtypes import packed_type
from ipusim.errors import Error
from ipusim.frontend.onnx.coverage import domain_of, function_key, local_functions, opsets_of
from ipusim.frontend.onnx.input_types import Inputs, typed_inputs
from ipusim.frontend.onnx.load import Model
from ipusim.frontend.onnx.order import node_label, sorted_nodes
from ipusim.frontend.onnx.schemas import function_body, has_body
from ipusim.frontend.onnx.structure import check_depth
from ipusim.frontend.onnx.tensors import read_sparse_tensor, read_tensor
from ipusim.frontend.onnx.versions import Form, nearest_schema, read_node
from ipusim.ir.builder import is_small
from ipusim.ir.operators import Origin
from ipusim.ir.precision import is_packed
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import check_size
from ipusim.ops.expansion import Expansion
from ipusim.ops.notes import Notes
from ipusim.ops.onnx.legacy import adapted
from ipusim.ops.registry import OLDEST_OPSET, OPERATORS, Node, Value, onnx_type
from ipusim.tracing.tracer import Tracer

Initializer = onnx.TensorProto | onnx.SparseTensorProto

# A constant of 4 bits is one of bytes that is stored in halves, so only nodes that do no arithmetic in it may read it.
_NIBBLES: dict[int, tuple[str, str]] = {
    onnx.TensorProto.INT4: ("int4", "int8"),
    onnx.TensorProto.UINT4: ("uint4", "uint8"),
}
_READ_NIBBLES = ("DequantizeLinear", "GatherBlockQuantized", "Cast", "Transpose", "Reshape", "Identity", "Shape")


def initializers_of(graph: onnx.GraphProto) -> dict[str, Initializer]:
    return {
        **{tensor.name: tensor for tensor in graph.initializer},
        **{sparse.values.name: sparse for sparse in graph.sparse_initializer},
    }


@dataclass(frozen=True)
class Frame:
    """Where a node stands: in the main graph, a subgraph or a function's body."""

    #: None is an optional input of a function that the caller left out.
    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    #: The attributes of the call of the enclosing function.
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    #: What the rows of the profile start with. Inside ONNX's own functions it is None: their work is the caller's.
    prefix: str | None = ""
    depth: int = 0


class Lowering:
    def __init__(self, model: Model, graph: Tracer, *, is_differentiated: bool) -> None:
        self.graph = graph
        self.main = Frame(ChainMap(), opsets_of(model.proto))
        self.notes = Notes()
        self._files, self._functions = model.files, local_functions(model.proto)
        self._is_differentiated = is_differentiated
        self._expansion = Expansion()
        self._origins: dict[tuple[str, ...], Origin] = {}

    def constant(self, proto: Initializer, name: str | None = None, *, is_variable: bool = False) -> Tensor:
        """Small constants are read now, since they may be shapes or scalars. Weights are read when they are loaded."""
        if isinstance(proto, onnx.TensorProto):
            values, load = proto, functools.partial(read_tensor, proto, self._files)
        else:
            values, load = proto.values, functools.partial(read_sparse_tensor, proto, self._files)
        make = self.graph.new_state if is_variable else self.graph.lazy_constant
        try:
            if values.data_type in _NIBBLES and not is_variable:
                storage, dtype = _NIBBLES[values.data_type]
                return self.graph.packed_constant(
                    proto.dims, dtype, packed_type(storage), lambda: load().astype(dtype), name
                )
            tensor = make(proto.dims, onnx_type(values.data_type), load, name)
        except Error as error:
            raise Error(f"the constant {values.name}: {error}") from error
        if not is_variable and is_small(tensor.view) and values.data_location != onnx.TensorProto.EXTERNAL:
            self.graph.known.update(dict.fromkeys(tensor.view.variables, load()))
        return tensor

    def node(self, node: onnx.NodeProto, frame: Frame) -> None:
        """Appends a node's work, and adds its outputs to the frame."""
        try:
            if undefined := [name for name in node.input if name and name not in frame.values]:
                raise Error(f"nothing before it produces its input {undefined[0]}")
            with self.graph.attributed(self._origin(node, frame)):
                results = self._lower(node, _trimmed([frame.values.get(name) for name in node.input]), frame)
            for position, name in enumerate(node.output):
                if name:
                    if position >= len(results) or results[position] is None:
                        raise Error(f"its output {position} ({name}) is not supported")
                    frame.values[name] = result = results[position]
                    if isinstance(result, Tensor):
                        check_size(result.shape)
        except Error as error:
            # The kind of error is kept, since a loop acts on it. Deep inside, only the innermost nodes are named.
            if frame.prefix is not None and (frame.depth == 0 or str(error).count(" node ") < 3):
                error.args = (f"{node.op_type} node {node_label(node)}: {error}",)
            raise

    def _origin(self, node: onnx.NodeProto, frame: Frame) -> Origin:
        """The same node of an unrolled loop gets the same row each time."""
        if frame.prefix is None:
            return self.graph.origin()
        name = frame.prefix + node_label(node)
        with self.graph.attributed(None):
            return self._origins.setdefault((name, *node.output), self.graph.origin(name, node.op_type))

    def _lower(self, node: onnx.NodeProto, inputs: Inputs, frame: Frame) -> Sequence[Value | None]:
        check_depth(frame.depth)  # A subgraph that is passed to a function runs deeper than it is written.
        self._expansion.spend()
        domain = domain_of(node)
        opset, attributes = frame.opsets.get(domain, 1), _resolved(node, frame)
        inner = replace(frame, prefix=None if frame.prefix is None else f"{frame.prefix}{node_label(node)}/")
        is_own = domain == "ipusim" and (domain, node.op_type) in OPERATORS  # Its function is for other runtimes.
        if not is_own and (function := self._functions.get(function_key(node))):
            defaults = {each.name: each for each in function.attribute_proto}
            return self._call(function, inputs, {**defaults, **attributes}, inner)
        if node.op_type not in _READ_NIBBLES and any(isinstance(x, Tensor) and is_packed(x.view) for x in inputs):
            raise Error("tiles hold elements of 4 bits only as weights, which DequantizeLinear reads")
        schema, operator = nearest_schema(domain, node.op_type, opset), OPERATORS.get((domain, node.op_type))
        # Whatever ONNX's own bodies take from their caller has been noted there.
        notes, outputs = Notes() if frame.prefix is None else self.notes, len(_trimmed(node.output))
        if not domain and opset < OLDEST_OPSET:
            notes.add("The model has an old opset, and runs as ONNX defined that", f"opset {opset}")
        if schema:
            schema, opset, attributes = read_node(schema, opset, Form(attributes, inputs, outputs), notes)
            inputs = typed_inputs(schema, inputs, notes)
        if operator:
            values = {name: self._attribute(attribute, inner) for name, attribute in attributes.items()}
            told = Node(
                self.graph, node.op_type, opset, values, outputs, self._is_differentiated, self._expansion, notes=notes
            )
            arguments = inputs
            if not schema:
                try:
                    inspect.signature(operator.lower).bind(told, *arguments)
                except TypeError as error:
                    raise Error(f"it has the wrong number of inputs: {error}") from None
            elif not domain and opset < min(operator.since, OLDEST_OPSET):
                told, arguments = adapted(told, inputs)
            results = self.graph.call(operator.lower, told, *arguments)
            if results is not NotImplemented:
                return [results] if isinstance(results, Value) else results
        if not schema or not has_body(schema):
            raise Error(f"it needs the operator {node.op_type}, which ipusim does not support")
        names = [name if value else "" for name, value in zip(node.input, inputs, strict=False)]
        call = onnx.NodeProto(op_type=node.op_type, input=names, output=node.output, attribute=attributes.values())
        return self._call(function_body(schema, opset, call, inputs), inputs, attributes, replace(frame, prefix=None))

    def _call(
        self,
        function: onnx.FunctionProto,
        inputs: Inputs,
        arguments: Mapping[str, onnx.AttributeProto],
        caller: Frame,
    ) -> list[Value | None]:
        if len(inputs) > len(function.input):
            raise Error(f"it takes at most {len(function.input)} input(s), not {len(inputs)}")
        values: dict[str, Value | None] = dict.fromkeys(function.input) | dict(
            zip(function.input, inputs, strict=False)
        )
        # ONNX's own bodies for an operator that takes subgraphs read the names that those subgraphs capture.
        outer = caller.values.maps if any(each.HasField("g") for each in arguments.values()) else []
        opsets = {**caller.opsets, **opsets_of(function)}
        frame = Frame(ChainMap(values, *outer), opsets, arguments, caller.prefix, caller.depth + 1)
        for node in function.node:
            self.node(node, frame)
        return [values.get(name) for name in function.output]

    def _attribute(self, attribute: onnx.AttributeProto, frame: Frame) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, Initializer):
            return self.constant(value)
        if isinstance(value, onnx.GraphProto):
            return _Subgraph(self, value, frame)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Subgraph:
    def __init__(self, lowering: Lowering, proto: onnx.GraphProto, outer: Frame) -> None:
        self._lowering, self._proto, self._outer = lowering, proto, outer
        self._nodes = sorted_nodes(proto, outer.values)
        self._constants = {name: lowering.constant(each, name) for name, each in initializers_of(proto).items()}
        self.inputs, self.outputs = len(proto.input), len(proto.output)

    def __call__(self, *inputs: Value) -> list[Value]:
        if len(inputs) != self.inputs:
            raise Error(f"its subgraph takes {self.inputs} input(s), but is given {len(inputs)}")
        given = {info.name: value for info, value in zip(self._proto.input, inputs, strict=True)}
        values = self._outer.values.new_child({**self._constants, **given})
        frame = replace(self._outer, values=values, depth=self._outer.depth + 1)
        for node in self._nodes:
            self._lowering.node(node, frame)
        return [value for info in self._proto.output if (value := values[info.name]) is not None]


def _resolved(node: onnx.NodeProto, frame: Frame) -> Mapping[str, onnx.AttributeProto]:
    """The node's attributes, with those that refer to the enclosing function's replaced by them."""
    attributes = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            attributes[attribute.name] = attribute
        elif attribute.ref_attr_name in frame.arguments:
            attributes[attribute.name] = onnx.AttributeProto()
            attributes[attribute.name].CopyFrom(frame.arguments[attribute.ref_attr_name])
            attributes[attribute.name].name = attribute.name
    return attributes


def _trimmed(items: Sequence[Any]) -> list[Any]:
    """Without the optional inputs or outputs that are left out at the end."""
    return list(items)[: max((position + 1 for position, item in enumerate(items) if item), default=0)]
