"""Operators that ONNX once had as experimental, and has dropped. Old models have them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.contrib.signatures import floats, needed, settings, shaped
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import OPERATORS, Node, onnx_type, operator

#: Each operator's attributes, with a value of their type. It is their default, unless a lowering asks the node for it.
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    **{name: {"alpha": 1.0, "beta": 0.0} for name in ("Affine", "ScaledTanh", "ParametricSoftplus")},
    "Scale": {"scale": 1.0},
    "ImageScaler": {"scale": 1.0, "bias": [0.0]},
    "Crop": {"border": [0], "scale": [0]},
    "DynamicSlice": {},
    "ConstantFill": {"dtype": 1, "value": 0.0, "shape": [0], "extra_shape": [0], "input_as_shape": 0},
}

_MAPS: dict[str, Callable[[Node, Expr], Expr]] = {
    "Affine": lambda node, x: node.get("alpha", 1.0) * x + node.get("beta", 0.0),
    "ScaledTanh": lambda node, x: node["alpha"] * expr.tanh(node["beta"] * x),
    "ParametricSoftplus": lambda node, x: node["alpha"] * expr.softplus(node["beta"] * x),
    "Scale": lambda node, x: node.get("scale", 1.0) * x,
}


def _checked(node: Node) -> dict[str, Any]:
    node.notes.add("Experimental operators that ONNX has dropped run as it defined them", node.type)
    return settings(node, **_ATTRIBUTES[node.type])


def _numbers(node: Node, name: str, count: int, kind: type) -> list[Any]:
    values: list[Any] = node[name]
    if len(values) != count or not all(isinstance(each, kind) for each in values):
        raise Error(f"{name} must be {count} numbers of type {kind.__name__}, not {values!r:.60}")
    return values


@operator(*_MAPS)
def _map(node: Node, x: Tensor) -> Tensor:
    _checked(node)
    floats(input=x)
    return map(lambda x: _MAPS[node.type](node, x), x)


@operator("ImageScaler")
def _image_scaler(node: Node, x: Tensor) -> Tensor:
    factor, channels = _checked(node)["scale"], shaped("input", x, None, None, None, None).shape[1]
    floats(input=x)
    biases = _numbers(node, "bias", channels, float) if "bias" in node.attributes else [0.0]
    return map(lambda x, bias: factor * x + bias, x, node.graph.constant(biases, x.dtype)[:, None, None])


@operator("Crop")
def _crop(node: Node, x: Tensor) -> Tensor:
    """`scale` is the result's height and width. With it, only the left and the top border count."""
    _checked(node)
    height, width = shaped("input", x, None, None, None, None).shape[2:]
    left, top, right, bottom = border = _numbers(node, "border", 4, int)
    size = _numbers(node, "scale", 2, int) if node.get("scale") else [height - top - bottom, width - left - right]
    if min(*border, *size) < 0 or top + size[0] > height or left + size[1] > width:
        raise Error(f"the border {border} and the size {size} do not suit images of {height} by {width}")
    return x[:, :, top : top + size[0], left : left + size[1]]


@operator("ConstantFill")
def _constant_fill(node: Node, x: Tensor | None = None) -> Tensor:
    """PyTorch wrote it for the first states of a recurrent layer."""
    given = _checked(node)
    if bool(x) == ("shape" in node.attributes) or (x and given["input_as_shape"] and x.dtype.kind != "i"):
        raise Error("its shape must come from either the attribute shape or its input, which then holds integers")
    shape = node["shape"] if not x else node.required_ints("shape", x) if given["input_as_shape"] else x.shape
    if min(sizes := (*shape, *node.get("extra_shape", ())), default=0) < 0:
        raise Error(f"the shape is {list(sizes)}, but no size can be negative")
    return node.graph.full(sizes, given["value"], onnx_type(given["dtype"]))


@operator("DynamicSlice")
def _dynamic_slice(node: Node, x: Tensor | None, starts: Tensor, ends: Tensor, axes: Tensor | None = None) -> Any:
    """It became the Slice of opset 10."""
    _checked(node)
    if any(each.dtype.kind != "i" for each in (starts, ends, axes) if each):
        raise Error("starts, ends and axes must be integers")
    return OPERATORS["", "Slice"].lower(replace(node, type="Slice", opset=10), needed("data", x), starts, ends, axes)
