"""Operators whose output shape depends on values. An IPU's shapes are fixed, so those values must be constants."""

import numpy as np

from ipusim.dtypes import INT64, Array, compute_type
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.registry import Node, operator

_ON_CONSTANTS = "only where the values that decide its shape are constants"


def _constant_value(node: Node, x: Tensor, name: str) -> Array:
    if not node.graph.is_constant(x):
        raise Error(
            f"the shape of {node.type}'s output depends on the values of its {name}, which is not a constant, "
            "and an IPU's shapes are fixed when it compiles"
        )
    return x.graph.value(x)


@operator("NonZero", note=_ON_CONSTANTS)
def _non_zero(node: Node, x: Tensor) -> Tensor:
    return node.graph.constant(np.ascontiguousarray(np.argwhere(_constant_value(node, x, "input")).T), INT64)


@operator("Unique", note=_ON_CONSTANTS)
def _unique(node: Node, x: Tensor) -> list[Tensor]:
    x, axis = (x, normal_axis(node["axis"], x.ndim)) if "axis" in node.attributes else (x.flatten(), 0)
    value = _constant_value(node, x, "input")
    _, first, inverse, counts = np.unique(value.astype(compute_type(x.dtype)), True, True, True, axis=axis)
    order = np.arange(len(first)) if node["sorted"] else np.argsort(first)
    positions = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    kept = node.graph.constant(value.take(first[order], axis))
    return [kept, *(node.graph.constant(each, INT64) for each in positions[: node.outputs - 1])]


@operator("Compress", note=_ON_CONSTANTS)
def _compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    x, axis = (x, normal_axis(node["axis"], x.ndim)) if "axis" in node.attributes else (x.flatten(), 0)
    positions = np.flatnonzero(_constant_value(node, condition, "condition"))
    if condition.ndim != 1 or positions.max(initial=-1) >= x.shape[axis]:
        raise Error(f"a condition of shape {condition.shape} does not suit an axis of size {x.shape[axis]}")
    return gather(x, node.graph.constant(positions, INT64), axis)
