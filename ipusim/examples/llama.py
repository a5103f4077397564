"""A decoder with the shape of Llama 2 7B (Touvron et al., arXiv:2307.09288), in float16, reading a prompt.

It is for estimates. Each weight is one value throughout, which takes no room in the model and all of it on the tiles.
"""

import math

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ipusim.examples.builder import Builder

_HEAD_SIZE = 128
_TOKENS = 128


def llama_7b(seed: int) -> onnx.ModelProto:
    return llama(Builder("llama_7b", seed), layers=32, hidden=4096, intermediate=11008, vocabulary=32000)


def llama(net: Builder, layers: int, hidden: int, intermediate: int, vocabulary: int) -> onnx.ModelProto:
    table = _weight(net, "/embedding", (vocabulary, hidden))
    x = net.node("/embedding", "Gather", table, net.input("input_ids", [_TOKENS], TensorProto.INT64))
    angles = np.outer(np.arange(_TOKENS), np.tile(10_000 ** -np.linspace(0, 1, _HEAD_SIZE // 2, endpoint=False), 2))
    rotation = [net.constant("/rotary", f.__name__, f(angles).astype(np.float16)) for f in (np.cos, np.sin)]
    mask = net.constant("/causal", "mask", np.triu(np.full((_TOKENS, _TOKENS), -10_000, np.float16), 1))
    for layer in range(layers):
        scope = f"/layer.{layer}/attention"
        x = net.node(scope, "Add", x, _attention(net, scope, _norm(net, scope, x, hidden), hidden, rotation, mask))
        scope = f"/layer.{layer}/mlp"
        x = net.node(scope, "Add", x, _mlp(net, scope, _norm(net, scope, x, hidden), hidden, intermediate))
    _linear(net, "/head", _norm(net, "/head", x, hidden), hidden, vocabulary)
    net.output("logits", [_TOKENS, vocabulary], TensorProto.FLOAT16)
    return net.model


def _attention(net: Builder, scope: str, x: str, hidden: int, rotation: list[str], mask: str) -> str:
    split = net.constant(scope, "split_shape", np.array([0, 0, -1, _HEAD_SIZE], np.int64))

    def heads(part: str) -> str:
        projected = net.node(part, "Reshape", _linear(net, part, x, hidden, hidden), split)
        return net.node(part, "Transpose", projected, perm=[0, 2, 1, 3])

    query, key = (_rotated(net, f"{scope}/{part}", heads(f"{scope}/{part}"), *rotation) for part in ("query", "key"))
    part = f"{scope}/scores"
    scores = net.node(part, "MatMul", query, net.node(part, "Transpose", key, perm=[0, 1, 3, 2]))
    scores = net.node(part, "Mul", scores, net.constant(part, "scale", np.float16(1 / math.sqrt(_HEAD_SIZE))))
    weights = net.node(part, "Softmax", net.node(part, "Add", scores, mask), axis=-1)
    part = f"{scope}/context"
    context = net.node(part, "Transpose", net.node(part, "MatMul", weights, heads(f"{scope}/value")), perm=[0, 2, 1, 3])
    context = net.node(part, "Reshape", context, net.constant(part, "shape", np.array([0, 0, -1], np.int64)))
    return _linear(net, f"{scope}/output", context, hidden, hidden)


def _rotated(net: Builder, scope: str, x: str, cos: str, sin: str) -> str:
    def half(part: str, start: int) -> str:
        bounds = {"start": start, "stop": start + _HEAD_SIZE // 2, "axis": -1}
        return net.node(part, "Slice", x, *(net.constant(part, name, np.array([n])) for name, n in bounds.items()))

    second = net.node(scope, "Neg", half(f"{scope}/second", _HEAD_SIZE // 2))
    turned = net.node(scope, "Concat", second, half(f"{scope}/first", 0), axis=-1)
    return net.node(scope, "Add", net.node(f"{scope}/cos", "Mul", x, cos), net.node(f"{scope}/sin", "Mul", turned, sin))


def _mlp(net: Builder, scope: str, x: str, hidden: int, intermediate: int) -> str:
    gate, up = (_linear(net, f"{scope}/{part}", x, hidden, intermediate) for part in ("gate", "up"))
    gate = net.node(f"{scope}/gate", "Mul", gate, net.node(f"{scope}/gate", "Sigmoid", gate))
    return _linear(net, f"{scope}/down", net.node(scope, "Mul", gate, up), intermediate, hidden)


def _norm(net: Builder, scope: str, x: str, hidden: int) -> str:
    """RMS normalisation, in float32 as Llama has it, and written out because it is an operator only from opset 23."""
    scope += "/norm"
    x = net.node(f"{scope}/widen", "Cast", x, to=TensorProto.FLOAT)
    squares = net.node(f"{scope}/square", "Mul", x, x)
    mean = net.node(scope, "ReduceMean", squares, net.constant(scope, "axes", np.array([-1])))
    root = net.node(scope, "Sqrt", net.node(scope, "Add", mean, net.constant(scope, "epsilon", np.float32(1e-5))))
    x = net.node(scope, "Cast", net.node(scope, "Div", x, root), to=TensorProto.FLOAT16)
    return net.node(scope, "Mul", x, _weight(net, scope, (hidden,), 1))


def _linear(net: Builder, scope: str, x: str, inputs: int, outputs: int) -> str:
    return net.node(scope, "MatMul", x, _weight(net, scope, (inputs, outputs), 1 / inputs))


def _weight(net: Builder, scope: str, shape: tuple[int, ...], value: float = 0.1) -> str:
    sizes, fill = net.constant(scope, "weight_shape", np.array(shape)), np.array([value], np.float16)
    return net.node(f"{scope}/weight", "ConstantOfShape", sizes, value=numpy_helper.from_array(fill))
