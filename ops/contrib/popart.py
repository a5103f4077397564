"""PopART's own operators, where they are ONNX's under another name, or one map or view."""

from functools import partial

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axes
from ipusim.kernels import expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.composites.arithmetic import gelu, scale
from ipusim.ops.contrib.signatures import contrib, floats, settings
from ipusim.ops.contrib.standard import standard
from ipusim.ops.primitives.composite import with_gradient
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import Node

_popart = partial(contrib, domain="ai.graphcore")

_OF_FLOATS: dict[str, ExprFunction] = {
    "Expm1": expr.expm1,
    "Gelu": partial(gelu, is_approximate=True),
    "GeluErf": partial(gelu, is_approximate=False),
    "Log1p": expr.log1p,
    "NearbyInt": expr.rint,
    "Square": expr.square,
    "Swish": lambda x: x * expr.sigmoid(x),
}
_OF_TWO: dict[str, ExprFunction] = {
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXnor": lambda a, b: ~(a ^ b),
    "BitwiseXor": lambda a, b: a ^ b,
    "Fmod": expr.fmod,
    "Remainder": lambda a, b: a % b,
}


@_popart("Scale")
def _scale(node: Node, x: Tensor) -> Tensor:
    if not isinstance(factor := node.get("scale", 1.0), float | int):
        raise Error(f"the attribute scale must be a number, not {factor!r}")
    return scale(x, factor)


@_popart("ScaledAdd")
def _scaled_add(node: Node, a: Tensor, b: Tensor) -> Tensor:
    given = settings(node, scale0=1.0, scale1=1.0)
    floats(a=a, b=b)
    return map(lambda a, b: a * given["scale0"] + b * given["scale1"], a, b)


@_popart(*_OF_FLOATS)
def _of_floats(node: Node, x: Tensor) -> Tensor:
    settings(node)
    floats(x=x)
    return map(_OF_FLOATS[node.type], x)


@_popart(*_OF_TWO)
def _of_two(node: Node, a: Tensor, b: Tensor) -> Tensor:
    settings(node)
    if a.dtype != b.dtype:
        raise Error(f"its inputs must have one type, but are {a.dtype} and {b.dtype}")
    return map(_OF_TWO[node.type], a, b)


@_popart("BitwiseNot", "DepthToSpace")
def _of_onnx(node: Node, x: Tensor) -> Tensor:
    return standard(node, node.type, node.attributes, x)


@_popart("GroupNormalization")
def _group_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    floats(x=x, scale=scale, bias=bias)
    return standard(node, node.type, {**node.attributes, "num_groups": node["num_groups"]}, x, scale, bias)


@_popart("Nop")
def _nop(node: Node, x: Tensor) -> Tensor:
    settings(node)
    return x


@with_gradient(lambda dy, y, x: [None])
def _detached(x: Tensor) -> Tensor:
    return x


@_popart("Detach")
def _detach(node: Node, x: Tensor) -> Tensor:
    settings(node)
    return _detached(x)


@_popart("Reshape")
def _reshape(node: Node, x: Tensor) -> Tensor:
    settings(node, shape=[0])
    return standard(node, "Reshape", {}, x, node.graph.constant(node["shape"], "int64"))


@_popart("Slice")
def _slice(node: Node, x: Tensor) -> Tensor:
    return standard(node, "Slice", node.attributes, x, opset=9)


@_popart("Reverse")
def _reverse(node: Node, x: Tensor) -> Tensor:
    settings(node, dimensions=[0])
    for axis in normal_axes(node["dimensions"], x.ndim):
        x = x.slice(axis, step=-1)
    return x


@_popart("Subsample")
def _subsample(node: Node, x: Tensor) -> Tensor:
    settings(node, strides=[0])
    if len(strides := node["strides"]) != x.ndim or min(strides, default=1) < 1:
        raise Error(f"strides must be {x.ndim} numbers of 1 or more, not {strides}")
    return x[tuple(slice(None, None, stride) for stride in strides)]
