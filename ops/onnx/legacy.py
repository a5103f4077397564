"""Adapters that give a node of an opset before 7 the attributes and inputs that its lowering expects."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from onnx import TensorProto

from ipusim.dtypes import INT64
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.ops.composites.arithmetic import aligned
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.registry import OLDEST_OPSET, Node

#: The attributes to set, and all the inputs.
_Adapted = tuple[dict[str, Any], Sequence[Tensor]]

#: Defaults that the old schemas give only in words, or that they imply.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Concat": {"axis": 1},
    "Split": {"axis": 0},
    "Clip": {"min": float("-inf"), "max": float("inf")},
}


def _binary(node: Node, a: Tensor, b: Tensor) -> _Adapted:
    """`axis` is where the second operand's axes start among the first's."""
    if a.shape != b.shape and not node["broadcast"]:
        node.note("operands of different shapes, but no broadcast=1")
    if (axis := node.get("axis")) is None or b.size == 1:
        return {}, (a, b)
    return {}, (a, aligned(a, b, axis)[1].broadcast_to(a.shape))


def _prelu(node: Node, x: Tensor, slope: Tensor) -> _Adapted:
    """A list of slopes is one for each channel, even if the last axis is as long."""
    return {}, (x, aligned(x, slope, 1)[1] if x.ndim > 1 and slope.shape == x.shape[1:2] else slope)


def _dropout(node: Node, x: Tensor) -> _Adapted:
    if node["is_test"]:
        return {}, (x,)
    node.notes.add("Without is_test=1 these train, as their opset defines, so results are random", node.type)
    return {}, (x, node.graph.constant(node["ratio"]), node.graph.constant(True))


def _cast(node: Node, x: Tensor) -> _Adapted:
    if not isinstance(name := node["to"], str):
        return {}, (x,)
    if name.upper() not in TensorProto.DataType.keys():  # noqa: SIM118
        raise Error(f"to is {name!r:.40}, which is not one of ONNX's element types")
    return {"to": TensorProto.DataType.Value(name.upper())}, (x,)


def _reshape(node: Node, x: Tensor, shape: Tensor | None = None) -> _Adapted:
    return {}, (x, shape or node.graph.constant(node["shape"], INT64))


def _split(node: Node, x: Tensor, split: Tensor | None = None) -> _Adapted:
    if split and node.get("split") not in (None, node.ints("split", split)):
        raise Error("its attribute split and its second input give different lengths")
    return {"split": node.ints("split", split)}, (x,)


def _tile(node: Node, x: Tensor, repeats: Tensor, axis: Tensor | None = None) -> _Adapted:
    if axis is None:
        return {}, (x, repeats)
    counts = [1] * x.ndim
    counts[normal_axis(_whole(node, axis, "axis"), x.ndim)] = _whole(node, repeats, "tiles")
    return {}, (x, node.graph.constant(counts, INT64))


def _whole(node: Node, x: Tensor, name: str) -> int:
    if (value := node.value(single(x, name)).item()) % 1 != 0 or abs(value) >= 2**63:
        raise Error(f"{name} is {value}, but must be a whole number")
    return int(value)


def _pad(node: Node, x: Tensor) -> _Adapted:
    """Opset 1 says that all the starts come first, but its example has each axis's start beside its end."""
    if (widths := node.get("paddings")) is None:
        return {}, (x,)
    if widths != widths[::2] + widths[1::2]:
        raise Error(f"opset 1 gives paddings two orders, which differ for {widths}; use pads, of opset 2")
    return {"pads": widths}, (x,)


def _upsample(node: Node, x: Tensor) -> _Adapted:
    mode = "linear" if node["mode"] == "bilinear" else node["mode"]
    return {"scales": [1.0, 1.0, node["height_scale"], node["width_scale"]], "mode": mode}, (x,)


def _gru(node: Node, *inputs: Tensor) -> _Adapted:
    """The default of opset 1 is misspelt."""
    return {"direction": "forward"} if node["direction"] == "foward" else {}, inputs


_ADAPTERS: dict[str, Callable[..., _Adapted]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"), _binary),
    "PRelu": _prelu,
    "Dropout": _dropout,
    "Cast": _cast,
    "Reshape": _reshape,
    "Split": _split,
    "Tile": _tile,
    "Pad": _pad,
    "Upsample": _upsample,
    "GRU": _gru,
}


def adapted(node: Node, inputs: Sequence[Any]) -> tuple[Node, Sequence[Any]]:
    """The same work as a node of opset 7. Most operators need no more than that number."""
    changes, inputs = _ADAPTERS[node.type](node, *inputs) if node.type in _ADAPTERS else ({}, inputs)
    attributes = {**_DEFAULTS.get(node.type, {}), **node.attributes, **changes}
    return replace(node, opset=OLDEST_OPSET, attributes=attributes), inputs
