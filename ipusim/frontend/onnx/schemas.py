"""Checks nodes against ONNX's schemas, so that a lowering can trust its attributes and the types of its inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
from onnx.defs import OpSchema

from ipusim.dtypes import DType
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.registry import TensorSequence, Value

_OPTIONAL = OpSchema.FormalParameterOption.Optional


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None


def with_defaults(given: dict[str, onnx.AttributeProto], schema: OpSchema | None) -> dict[str, onnx.AttributeProto]:
    """A node's attributes, and the defaults of those that it leaves out."""
    if schema is None:
        return given
    formal = schema.attributes
    for name, attribute in given.items():
        if name not in formal and not name.startswith("_"):
            raise Error(f"at this opset it has no attribute {name}; it has: {', '.join(formal) or 'none'}")
        found = onnx.AttributeProto.AttributeType.Name(attribute.type)
        if name in formal and found != (wanted := str(formal[name].type).rpartition(".")[2]):
            raise Error(f"the attribute {name} must be {wanted}, not {found}")
    if missing := [name for name, attribute in formal.items() if attribute.required and name not in given]:
        raise Error(f"the attribute {missing[0]} is missing")
    defaults = {name: attribute.default_value for name, attribute in formal.items() if attribute.default_value.type}
    return defaults | {name: attribute for name, attribute in given.items() if name in formal}


def check_inputs(schema: OpSchema, inputs: Sequence[Value | None]) -> None:
    """None is an input that is left out."""
    if len(inputs) < schema.min_input:
        raise Error(f"it takes at least {schema.min_input} input(s), not {len(inputs)}")
    if len(inputs) > schema.max_input:
        raise Error(f"at this opset it takes at most {schema.max_input} input(s), not {len(inputs)}")
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    formals = schema.inputs
    bound: dict[str, DType] = {}
    for position, value in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        allowed = constraints.get(formal.type_str, [formal.type_str])
        if value is None:
            if formal.option != _OPTIONAL:
                raise Error(f"its input {formal.name} is missing")
        elif not any(_mark(value) in each and (not isinstance(value, Tensor) or "seq" not in each) for each in allowed):
            found = value.dtype if isinstance(value, Tensor) else "a sequence or an empty optional"
            raise Error(f"at this opset its input {formal.name} cannot be {found}")
        elif isinstance(value, Tensor) and formal.is_homogeneous:
            first = bound.setdefault(formal.type_str, value.dtype)
            if first != value.dtype:
                raise Error(f"its inputs must have one type, but are {first} and {value.dtype}")


def _mark(value: Value) -> str:
    """What the name of a type contains if it takes this value."""
    if isinstance(value, Tensor):
        return f"tensor({onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(value.dtype)).lower()})"
    return "seq(" if isinstance(value, TensorSequence) else "optional("


def has_body(schema: OpSchema | None) -> bool:
    """Whether ONNX defines the operator in terms of others."""
    found: Any = schema
    return schema is not None and bool(found.has_function or found.has_context_dependent_function)


def function_body(
    schema: OpSchema, opset: int, node: onnx.NodeProto, inputs: Sequence[Value | None]
) -> onnx.FunctionProto:
    """ONNX's definition of a node, whose attributes are all given."""
    found: Any = schema

    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if found.has_function:
        data = found.get_function_with_opset_version(nearest(found.function_opset_versions))
    else:
        version = nearest(found.context_dependent_function_opset_versions)
        types = [_type_proto(value).SerializeToString() for value in inputs]
        data = found.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    if not data:
        raise Error("ONNX does not define it for these attributes and inputs")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    return function


def _type_proto(value: Value | None) -> onnx.TypeProto:
    if isinstance(value, Tensor):
        return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
    if isinstance(value, TensorSequence) and value.items:
        element = onnx.helper.np_dtype_to_tensor_dtype(value.items[0].dtype)
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(element, None))
    return onnx.TypeProto()
