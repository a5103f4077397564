"""Looks up ONNX's schemas, and the bodies of the operators that it defines in terms of others."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
from onnx.defs import OpSchema

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.registry import TensorSequence, Value

MAX_OPSET = 2**31 - 1


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None


@functools.cache
def history(domain: str, op_type: str) -> tuple[OpSchema, ...]:
    """All versions of an operator, the oldest first."""
    newest = find_schema(domain, op_type, MAX_OPSET)
    versions = []
    while newest:
        versions.append(newest)
        newest = find_schema(domain, op_type, newest.since_version - 1)
    return tuple(reversed(versions))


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
