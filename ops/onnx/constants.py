"""Operators whose results follow from attributes and shapes."""

import math

import numpy as np

from ipusim.dtypes import FLOAT32, INT64, compute_type, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.tables import iota, table
from ipusim.ops.registry import Node, onnx_type, operator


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
    sizes = tuple(node.required_ints("shape", shape))
    return table(graph, sizes, fill.dtype, lambda: np.broadcast_to(value, sizes))


@operator("Range")
def _range(node: Node, *inputs: Tensor) -> Tensor:
    dtype = inputs[0].dtype
    named = zip(inputs, ("start", "limit", "delta"), strict=True)
    start, limit, delta = (node.value(single(x, name)).astype(compute_type(dtype)).item() for x, name in named)
    if delta == 0 or not math.isfinite((limit - start) / delta):
        raise Error(f"the range from {start} to {limit} in steps of {delta} has no end")
    count = max(0, math.ceil((limit - start) / delta) if is_float(dtype) else -((start - limit) // delta))
    return table(node.graph, (count,), dtype, lambda: start + np.arange(count) * delta)


@operator("EyeLike")
def _eye_like(node: Node, x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise Error(f"the input must be a matrix, but has the shape {x.shape}")
    dtype = onnx_type(node["dtype"]) if "dtype" in node.attributes else x.dtype
    rows, columns = (iota(node.graph, x.shape, axis) for axis in (0, 1))
    return map(lambda row, column: expr.cast(column - row == node["k"], dtype), rows, columns)


@operator("Shape")
def _shape(node: Node, x: Tensor) -> Tensor:
    return node.graph.constant(x.shape[node.get("start") : node.get("end")], INT64)


@operator("Size")
def _size(node: Node, x: Tensor) -> Tensor:
    return node.graph.constant(x.size, INT64)
