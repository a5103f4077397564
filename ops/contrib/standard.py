"""Lowers a node of another domain, or a part of it, as one of ONNX's own operators."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.contrib.signatures import check_attribute
from ipusim.ops.registry import OPERATORS, Node

_OPSET = 21
_EXAMPLES = {"INT": 0, "FLOAT": 0.0, "STRING": "", "INTS": [0], "FLOATS": [0.0], "STRINGS": [""]}


def standard_node(node: Node, op_type: str, attributes: Mapping[str, Any], opset: int = _OPSET) -> Node:
    """It has the specification's defaults. An attribute that ONNX's operator lacks is refused."""
    formals = onnx.defs.get_schema(op_type, opset).attributes
    given = {name: value for name, value in attributes.items() if not name.startswith("_")}
    for name, value in given.items():
        if name not in formals:
            raise Error(f"the attribute {name} = {value!r:.40} is not supported")
        check_attribute(name, value, _EXAMPLES[str(formals[name].type).rpartition(".")[2]])
    for name, formal in formals.items():
        if formal.default_value.type:
            default = onnx.helper.get_attribute_value(formal.default_value)
            given.setdefault(name, default.decode() if isinstance(default, bytes) else default)
    return replace(node, type=op_type, opset=opset, attributes=given, outputs=1)


def standard(
    node: Node, op_type: str, attributes: Mapping[str, Any], *inputs: Tensor | None, opset: int = _OPSET
) -> Tensor:
    """The first output. The caller has checked the types of the inputs."""
    results = OPERATORS["", op_type].lower(standard_node(node, op_type, attributes, opset), *inputs)
    first = results[0] if isinstance(results, list) else results
    assert isinstance(first, Tensor)
    return first
