"""onnxruntime's activations, most of which add a bias first."""

import math

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.ops.composites.arithmetic import add, gelu
from ipusim.ops.composites.softmax import softmax
from ipusim.ops.contrib.signatures import contrib, floats, settings, shaped
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import Node


def _bias_of(x: Tensor, bias: Tensor) -> Tensor:
    floats(X=x, bias=bias)
    return shaped("bias", bias, *x.shape[-1:])


def biased_gelu(x: Tensor, bias: Tensor | None, *, is_approximate: bool) -> Tensor:
    floats(X=x)
    terms = [_bias_of(x, bias)] if bias else []
    return map(lambda x, *terms: gelu(sum(terms, x), is_approximate=is_approximate), x, *terms)


@contrib("Gelu", "BiasGelu", "FastGelu")
def _gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    settings(node)
    return biased_gelu(x, bias, is_approximate=node.type == "FastGelu")


@contrib("QuickGelu")
def _quick_gelu(node: Node, x: Tensor) -> Tensor:
    floats(X=x)
    alpha = settings(node, alpha=1.702)["alpha"]
    return map(lambda x: x * expr.sigmoid(x if alpha == 1 else alpha * x), x)


@contrib("BiasSplitGelu")
def _bias_split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    settings(node)
    half, odd = divmod(_bias_of(x, bias).size, 2)
    if odd:
        raise Error(f"the last axis of {list(x.shape)} does not divide into values and gates")
    operands = x[..., :half], bias[:half], x[..., half:], bias[half:]
    return map(lambda x, bias, gate, shift: (x + bias) * gelu(gate + shift, is_approximate=False), *operands)


@contrib("BiasAdd")
def _bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    settings(node)
    floats(X=x, skip=skip)
    return map(lambda x, bias, skip: x + bias + skip, x, _bias_of(x, bias), shaped("skip", skip, *x.shape))


@contrib("BiasSoftmax")
def _bias_softmax(node: Node, data: Tensor, bias: Tensor) -> Tensor:
    """Each row of the bias serves a run of the data's rows, or else the bias's rows take turns."""
    floats(data=data, bias=bias)
    length = math.prod(data.shape[normal_axis(settings(node, axis=1, is_inner_broadcast=0)["axis"], data.ndim) :])
    if not data.size or not bias.size or bias.size % length or data.size % bias.size:
        raise Error(f"a bias of shape {list(bias.shape)} does not suit rows of {length} in {list(data.shape)}")
    rows = bias.reshape(-1, 1, length) if node["is_inner_broadcast"] else bias.reshape(1, -1, length)
    runs = data.reshape(rows.shape[0], -1, length) if node["is_inner_broadcast"] else data.reshape(-1, *rows.shape[1:])
    return softmax(add(runs, rows)).reshape(data.shape)
