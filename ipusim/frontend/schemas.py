"""Checks nodes against ONNX's schemas, so that a lowering can trust its attributes and the types of its inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
from onnx.defs import OpSchema

from ipusim.dtypes import DType
from ipusim.errors import Error

_OPTIONAL = OpSchema.FormalParameterOption.Optional


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None


def attributes_of(node: onnx.NodeProto, schema: OpSchema | None) -> dict[str, onnx.AttributeProto]:
    """The node's attributes, and the defaults of those that it leaves out."""
    given = {attribute.name: attribute for attribute in node.attribute}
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


def check_inputs(schema: OpSchema, types: Sequence[DType | None]) -> None:
    """`types` has None for an input that is left out."""
    if len(types) < schema.min_input:
        raise Error(f"it takes at least {schema.min_input} input(s), not {len(types)}")
    if len(types) > schema.max_input:
        raise Error(f"at this opset it takes at most {schema.max_input} input(s), not {len(types)}")
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    formals = schema.inputs
    bound: dict[str, Any] = {}
    for position, dtype in enumerate(types):
        formal = formals[min(position, len(formals) - 1)]
        if dtype is None:
            if formal.option != _OPTIONAL:
                raise Error(f"its input {formal.name} is missing")
        elif _type_string(dtype) not in allowed.get(formal.type_str, [formal.type_str]):
            raise Error(f"at this opset its input {formal.name} cannot be {dtype}")
        elif formal.type_str in allowed and formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
            raise Error(f"its inputs must have one type, but are {bound[formal.type_str]} and {dtype}")


def _type_string(dtype: DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
