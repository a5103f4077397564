"""Operators whose results follow from attributes and shapes."""

import numpy as np

from ipusim.dtypes import FLOAT32, INT64
from ipusim.errors import Error
from ipusim.graph.recipes import SMALL_ELEMENTS
from ipusim.graph.tensor import Tensor
from ipusim.ops.registry import Node, operator


@operator("Constant")
def _constant(node: Node) -> Tensor:
    if len(node.attributes) != 1:
        raise Error("exactly one of the attributes must give the value")
    ((name, value),) = node.attributes.items()
    if isinstance(value, Tensor):
        return value
    return node.graph.constant(value, FLOAT32 if "float" in name else INT64 if "int" in name else None)


@operator("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    graph = node.graph
    fill = node.get("value") or graph.constant(0.0)
    value = node.value(fill.reshape(()))
    like = graph.full(node.required_ints("shape", shape), value, fill.dtype)
    if like.size <= SMALL_ELEMENTS:
        return graph.constant(np.full(like.shape, value))
    return graph.lazy_constant(like.shape, like.dtype, lambda: np.full(like.shape, value))


@operator("Shape")
def _shape(node: Node, x: Tensor) -> Tensor:
    return node.graph.constant(x.shape[node.get("start") : node.get("end")], INT64)


@operator("Size")
def _size(node: Node, x: Tensor) -> Tensor:
    return node.graph.constant(x.size, INT64)
