"""Encoders with the shapes of BERT-base and BERT-large, for one segment of text."""

import math

import numpy as np
import onnx
from onnx import TensorProto

from ipusim.examples.builder import Builder

_HEAD_SIZE = 64
_VOCABULARY = 30522
_POSITIONS = 512
_TOKENS = 128
_BRANCH_GAIN = 0.5  # At 1, twelve random layers would average the tokens until all were nearly alike.


def bert_base(seed: int) -> onnx.ModelProto:
    return bert(Builder("bert", seed), layers=12, hidden=768)


def bert_large(seed: int) -> onnx.ModelProto:
    return bert(Builder("bert_large", seed), layers=24, hidden=1024)


def bert(net: Builder, layers: int, hidden: int) -> onnx.ModelProto:
    x = _embeddings(net, "/embeddings", net.input("input_ids", [_TOKENS], TensorProto.INT64), hidden)
    mask = _additive_mask(net, "/mask", net.input("attention_mask", [_TOKENS], TensorProto.INT64))
    for layer in range(layers):
        x = _attention(net, f"/layer.{layer}/attention", x, mask, hidden)
        x = _feed_forward(net, f"/layer.{layer}/ffn", x, hidden)
    x = net.output("last_hidden_state", [_TOKENS, hidden])
    first_token = net.node("/pooler", "Gather", x, net.constant("/pooler", "token", np.int64(0)), axis=1)
    net.node("/pooler", "Tanh", net.gemm("/pooler/dense", first_token, hidden, hidden))
    net.output("pooler_output", [hidden])
    return net.model


def _embeddings(net: Builder, scope: str, ids: str, hidden: int) -> str:
    def look_up(table: str, rows: int, indices: str) -> str:
        return net.node(table, "Gather", net.weight(table, "weight", (rows, hidden), 1.0), indices)

    position_ids = net.constant(scope, "position_ids", np.arange(_TOKENS, dtype=np.int64)[None])
    words = look_up(f"{scope}/word", _VOCABULARY, ids)
    return _add_and_norm(net, scope, words, look_up(f"{scope}/position", _POSITIONS, position_ids), hidden)


def _additive_mask(net: Builder, scope: str, mask: str) -> str:
    """0 for a token and, for padding, the original BERT's -10,000, which float16 can hold."""
    mask = net.node(scope, "Unsqueeze", mask, net.constant(scope, "axes", np.array([1, 2], np.int64)))
    mask = net.node(scope, "Cast", mask, to=TensorProto.FLOAT)
    padding = net.node(scope, "Sub", net.constant(scope, "one", np.float32(1)), mask)
    return net.node(scope, "Mul", padding, net.constant(scope, "penalty", np.float32(-10_000)))


def _attention(net: Builder, scope: str, x: str, mask: str, hidden: int) -> str:
    split = net.constant(scope, "split_shape", np.array([0, 0, hidden // _HEAD_SIZE, _HEAD_SIZE], np.int64))
    merged = net.constant(scope, "merged_shape", np.array([0, 0, hidden], np.int64))

    def heads(part: str, permutation: list[int]) -> str:
        projected = _linear(net, part, x, hidden, hidden)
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
    return _add_and_norm(net, scope, _linear(net, f"{scope}/output", context, hidden, hidden, _BRANCH_GAIN), x, hidden)


def _feed_forward(net: Builder, scope: str, x: str, hidden: int) -> str:
    y = _gelu(net, f"{scope}/gelu", _linear(net, f"{scope}/intermediate", x, hidden, 4 * hidden))
    return _add_and_norm(net, scope, _linear(net, f"{scope}/output", y, 4 * hidden, hidden, _BRANCH_GAIN), x, hidden)


def _gelu(net: Builder, scope: str, x: str) -> str:
    """x (1 + erf(x / √2)) / 2, written out because Gelu is an operator only from opset 20."""
    y = net.node(scope, "Div", x, net.constant(scope, "sqrt2", np.float32(math.sqrt(2))))
    y = net.node(scope, "Add", net.node(scope, "Erf", y), net.constant(scope, "one", np.float32(1)))
    y = net.node(scope, "Mul", x, y)
    return net.node(f"{scope}/halve", "Mul", y, net.constant(scope, "half", np.float32(0.5)))


def _linear(net: Builder, scope: str, x: str, inputs: int, outputs: int, gain: float = 1.0) -> str:
    product = net.node(scope, "MatMul", x, net.weight(scope, "weight", (inputs, outputs), gain / math.sqrt(inputs)))
    return net.node(scope, "Add", product, net.weight(scope, "bias", (outputs,), 0.02))


def _add_and_norm(net: Builder, scope: str, x: str, y: str, hidden: int) -> str:
    scale = net.weight(scope, "norm.weight", (hidden,), 0.05, mean=1.0)
    bias = net.weight(scope, "norm.bias", (hidden,), 0.02)
    return net.node(scope, "LayerNormalization", net.node(scope, "Add", x, y), scale, bias, axis=-1, epsilon=1e-12)
