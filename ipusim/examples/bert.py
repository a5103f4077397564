"""An encoder with the shape of BERT-base, for one segment of text."""

import math

import numpy as np
import onnx
from onnx import TensorProto

from ipusim.examples.builder import Builder

_LAYERS = 12
_HIDDEN = 768
_HEADS = 12
_HEAD_SIZE = _HIDDEN // _HEADS
_INTERMEDIATE = 3072
_VOCABULARY = 30522
_POSITIONS = 512
_TOKENS = 128
_BRANCH_GAIN = 0.5  # At 1, twelve random layers would average the tokens until all were nearly alike.


def bert_base(seed: int) -> onnx.ModelProto:
    net = Builder("bert", seed)
    x = _embeddings(net, "/embeddings", net.input("input_ids", [_TOKENS], TensorProto.INT64))
    mask = _additive_mask(net, "/mask", net.input("attention_mask", [_TOKENS], TensorProto.INT64))
    for layer in range(_LAYERS):
        x = _attention(net, f"/layer.{layer}/attention", x, mask)
        x = _feed_forward(net, f"/layer.{layer}/ffn", x)
    x = net.output("last_hidden_state", [_TOKENS, _HIDDEN])
    first_token = net.node("/pooler", "Gather", x, net.constant("/pooler", "token", np.int64(0)), axis=1)
    net.node("/pooler", "Tanh", net.gemm("/pooler/dense", first_token, _HIDDEN, _HIDDEN))
    net.output("pooler_output", [_HIDDEN])
    return net.model


def _embeddings(net: Builder, scope: str, ids: str) -> str:
    def look_up(table: str, rows: int, indices: str) -> str:
        return net.node(table, "Gather", net.weight(table, "weight", (rows, _HIDDEN), 1.0), indices)

    position_ids = net.constant(scope, "position_ids", np.arange(_TOKENS, dtype=np.int64)[None])
    words = look_up(f"{scope}/word", _VOCABULARY, ids)
    return _add_and_norm(net, scope, words, look_up(f"{scope}/position", _POSITIONS, position_ids))


def _additive_mask(net: Builder, scope: str, mask: str) -> str:
    """0 for a token and, for padding, the original BERT's -10,000, which float16 can hold."""
    mask = net.node(scope, "Unsqueeze", mask, net.constant(scope, "axes", np.array([1, 2], np.int64)))
    mask = net.node(scope, "Cast", mask, to=TensorProto.FLOAT)
    padding = net.node(scope, "Sub", net.constant(scope, "one", np.float32(1)), mask)
    return net.node(scope, "Mul", padding, net.constant(scope, "penalty", np.float32(-10_000)))


def _attention(net: Builder, scope: str, x: str, mask: str) -> str:
    split = net.constant(scope, "split_shape", np.array([0, 0, _HEADS, _HEAD_SIZE], np.int64))
    merged = net.constant(scope, "merged_shape", np.array([0, 0, _HIDDEN], np.int64))

    def heads(part: str, permutation: list[int]) -> str:
        projected = _linear(net, part, x, _HIDDEN, _HIDDEN)
        return net.node(part, "Transpose", net.node(part, "Reshape", projected, split), perm=permutation)

    query = heads(f"{scope}/query", [0, 2, 1, 3])
    key = heads(f"{scope}/key", [0, 2, 3, 1])
    value = heads(f"{scope}/value", [0, 2, 1, 3])
    scores = net.node(f"{scope}/scores", "MatMul", query, key)
    scores = net.node(f"{scope}/scores", "Div", scores, net.constant(scope, "scale", np.float32(math.sqrt(_HEAD_SIZE))))
    weights = net.node(scope, "Softmax", net.node(f"{scope}/scores", "Add", scores, mask), axis=-1)
    context = net.node(f"{scope}/context", "MatMul", weights, value)
    context = net.node(f"{scope}/context", "Transpose", context, perm=[0, 2, 1, 3])
    context = net.node(f"{scope}/context", "Reshape", context, merged)
    return _add_and_norm(net, scope, _linear(net, f"{scope}/output", context, _HIDDEN, _HIDDEN, _BRANCH_GAIN), x)


def _feed_forward(net: Builder, scope: str, x: str) -> str:
    y = _gelu(net, f"{scope}/gelu", _linear(net, f"{scope}/intermediate", x, _HIDDEN, _INTERMEDIATE))
    return _add_and_norm(net, scope, _linear(net, f"{scope}/output", y, _INTERMEDIATE, _HIDDEN, _BRANCH_GAIN), x)


def _gelu(net: Builder, scope: str, x: str) -> str:
    """x (1 + erf(x / √2)) / 2, written out because Gelu is an operator only from opset 20."""
    y = net.node(scope, "Div", x, net.constant(scope, "sqrt2", np.float32(math.sqrt(2))))
    y = net.node(scope, "Add", net.node(scope, "Erf", y), net.constant(scope, "one", np.float32(1)))
    y = net.node(scope, "Mul", x, y)
    return net.node(f"{scope}/halve", "Mul", y, net.constant(scope, "half", np.float32(0.5)))


def _linear(net: Builder, scope: str, x: str, inputs: int, outputs: int, gain: float = 1.0) -> str:
    product = net.node(scope, "MatMul", x, net.weight(scope, "weight", (inputs, outputs), gain / math.sqrt(inputs)))
    return net.node(scope, "Add", product, net.weight(scope, "bias", (outputs,), 0.02))


def _add_and_norm(net: Builder, scope: str, x: str, y: str) -> str:
    scale = net.weight(scope, "norm.weight", (_HIDDEN,), 0.05, mean=1.0)
    bias = net.weight(scope, "norm.bias", (_HIDDEN,), 0.02)
    return net.node(scope, "LayerNormalization", net.node(scope, "Add", x, y), scale, bias, axis=-1, epsilon=1e-12)
