"""PopART's own operators, where they are ONNX's under another name, or one map or view."""

import math
from functools import partial

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axes, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.composites.arithmetic import add, gelu, scale
from ipusim.ops.contrib.pytorch import detach
from ipusim.ops.contrib.signatures import floats, popart, settings, shaped
from ipusim.ops.contrib.standard import standard, standard_node
from ipusim.ops.onnx.normalization import normalize_groups
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.sort import top_k
from ipusim.ops.registry import Node, Value, onnx_type

_OF_FLOATS: dict[str, ExprFunction] = {
    "Expm1": expr.expm1,
    "Gelu": partial(gelu, is_approximate=True),
    "GeluErf": partial(gelu, is_approximate=False),
    "Log1p": expr.log1p,
    "NearbyInt": expr.rint,
    "Round": expr.rint,
    "Square": expr.square,
    "Swish": lambda x: x * expr.sigmoid(x),
}
_OF_TWO: dict[str, ExprFunction] = {
    "AddLhsInplace": lambda a, b: a + b,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXnor": lambda a, b: ~(a ^ b),
    "BitwiseXor": lambda a, b: a ^ b,
    "Fmod": expr.fmod,
    "Remainder": lambda a, b: a % b,
}


@popart("Scale")
def _scale(node: Node, x: Tensor) -> Tensor:
    if not isinstance(factor := node.get("scale", 1.0), float | int):
        raise Error(f"the attribute scale must be a number, not {factor!r}")
    return scale(x, factor)


@popart("ScaledAdd")
def _scaled_add(node: Node, a: Tensor, b: Tensor) -> Tensor:
    given = settings(node, scale0=1.0, scale1=1.0)
    floats(a=a, b=b)
    return map(lambda a, b: a * given["scale0"] + b * given["scale1"], a, b)


@popart(*_OF_FLOATS)
def _of_floats(node: Node, x: Tensor) -> Tensor:
    settings(node)
    floats(x=x)
    return map(_OF_FLOATS[node.type], x)


@popart(*_OF_TWO)
def _of_two(node: Node, a: Tensor, b: Tensor) -> Tensor:
    settings(node)
    if a.dtype != b.dtype:
        raise Error(f"its inputs must have one type, but are {a.dtype} and {b.dtype}")
    return map(_OF_TWO[node.type], a, b)


@popart("Atan2")
def _atan2(node: Node, y: Tensor, x: Tensor) -> Tensor:
    def is_negative(x: Expr) -> Expr:
        return (x < 0) | (1 / x < 0)  # -0 too

    def angle(y: Expr, x: Expr) -> Expr:
        # Dividing by the larger keeps the quotient, and so the gradient, finite on the axes.
        is_steep = abs(y) > abs(x)
        small, large = expr.where(is_steep, x, y), expr.where(is_steep, y, x)
        arc = expr.atan(small / expr.where(large == 0, 1, large))
        half_turn = expr.where(is_negative(y), expr.literal(-math.pi, y.dtype), math.pi)
        return expr.where(is_steep, half_turn / 2 - arc, expr.where(is_negative(x), arc + half_turn, arc))

    settings(node)
    floats(y=y, x=x)
    return map(angle, y, x)


@popart("AddBias")
def _add_bias(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    settings(node)
    floats(x=x, bias=bias)
    return add(x, shaped("bias", bias, x.shape[normal_axis(1, x.ndim)]), 1)


@popart("BatchNormalization")
def _batch_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Its own attribute concerns the statistics of training, whose outputs are refused."""
    floats(x=x)
    floats(scale=scale, bias=bias, mean=mean, variance=variance)
    attributes = {name: value for name, value in node.attributes.items() if name != "unbiased_variance"}
    return standard(node, node.type, attributes, x, scale, bias, mean, variance, opset=7)


@popart("BitwiseNot", "DepthToSpace")
def _of_onnx(node: Node, x: Tensor) -> Tensor:
    return standard(node, node.type, node.attributes, x)


@popart("GroupNormalization")
def _group_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> list[Tensor]:
    floats(x=x, scale=scale, bias=bias)
    as_onnx = standard_node(node, node.type, {**node.attributes, "num_groups": node["num_groups"]})
    y, *statistics = normalize_groups(as_onnx, x, scale, bias)
    return [y, *(cast(each, x.dtype) for each in statistics[: node.outputs - 1])]


@popart("Nop", "AutoLossScaleProxy", "PrintTensor", "TensorRemap")
def _nop(node: Node, x: Tensor) -> Tensor:
    """Their attributes steer PopART's tools, and change no value."""
    return x


@popart("Call")
def _call(node: Node, *inputs: Tensor) -> list[Value]:
    if not callable(callee := node["callee"]):
        raise Error("the attribute callee must be a graph")
    return list(callee(*inputs))


@popart("ZerosLike")
def _zeros_like(node: Node, x: Tensor) -> Tensor:
    settings(node)
    return node.graph.full(x.shape, 0, x.dtype)


@popart("Init")
def _init(node: Node) -> Tensor:
    """Zeros, also where `init_type` leaves the values open. `tensor_type` only labels the result."""
    if settings(node, shape=[0], data_type=0, init_type=0, tensor_type=0, batch_axis=0)["init_type"] not in (0, 1):
        raise Error(f"init_type is {node['init_type']}, but must be 0 or 1")
    if min(node["shape"], default=0) < 0:
        raise Error(f"shape is {node['shape']}, but no size can be negative")
    return node.graph.full(node["shape"], 0, onnx_type(node["data_type"]))


@popart("Sort")
def _sort(node: Node, x: Tensor) -> list[Tensor]:
    """Equal elements always keep their order."""
    given = settings(node, axis=-1, descending=0, stable=0)
    axis = normal_axis(given["axis"], x.ndim)
    values, indices = top_k(x, x.shape[axis], axis, largest=bool(given["descending"]))
    return [values, cast(indices, "int32")]


@popart("Detach")
def _detach(node: Node, x: Tensor) -> Tensor:
    settings(node)
    return detach(x)


@popart("Reshape")
def _reshape(node: Node, x: Tensor) -> Tensor:
    settings(node, shape=[0])
    return standard(node, "Reshape", {}, x, node.graph.constant(node["shape"], "int64"))


@popart("Slice")
def _slice(node: Node, x: Tensor) -> Tensor:
    return standard(node, "Slice", node.attributes, x, opset=9)


@popart("Reverse")
def _reverse(node: Node, x: Tensor) -> Tensor:
    settings(node, dimensions=[0])
    for axis in normal_axes(node["dimensions"], x.ndim):
        x = x.slice(axis, step=-1)
    return x


@popart("Subsample")
def _subsample(node: Node, x: Tensor) -> Tensor:
    settings(node, strides=[0])
    if len(strides := node["strides"]) != x.ndim or min(strides, default=1) < 1:
        raise Error(f"strides must be {x.ndim} numbers of 1 or more, not {strides}")
    return x[tuple(slice(None, None, stride) for stride in strides)]
