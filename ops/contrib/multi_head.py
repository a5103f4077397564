"""onnxruntime's attention with as many heads of keys as of queries, alone or with its projections."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ipusim.dtypes import largest
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.composites.arithmetic import add, scale
from ipusim.ops.composites.softmax import softmax
from ipusim.ops.contrib.integer_products import scaled_matmul
from ipusim.ops.contrib.signatures import contrib, floats, in_heads, integers, refuse_inputs, settings, shaped
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node

_DEFAULTS = {"num_heads": 0, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}
_FIXED = {"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0}


def _seen(name: str, mask: Tensor, rows: int, length: int, count: int) -> Tensor:
    """Any form of mask as [row, 1, query, key], or what broadcasts to that. It is positive where a key is seen."""
    integers(**{name: mask})
    if mask.shape in ((rows,), (2 * rows,)):
        keys, bounds = iota(mask.graph, (count,), 0, mask.dtype), mask.reshape(-1, rows, 1, 1, 1)
        if mask.size == rows:
            return map(lambda key, end: key < end, keys, bounds[0])
        return map(lambda key, end, start: (key < end) & (key >= start), keys, bounds[0], bounds[1])
    if mask.shape in ((rows, count), (rows, length, count)):
        return mask.reshape(rows, 1, -1, count)
    if mask.ndim == 4 and mask.shape[:2] == (rows, 1) and mask.shape[2] == mask.shape[3] >= count >= length:
        return mask[:, :, count - length : count, :count]
    forms = f"[{rows}], [{2 * rows}], [{rows}, {count}], [{rows}, {length}, {count}] or [{rows}, 1, most, most]"
    raise Error(f"its input {name} must have the shape {forms}, not {list(mask.shape)}")


def _attended(
    given: Mapping[str, Any], three: Sequence[Tensor], mask: Tensor | None, mask_name: str, bias: Tensor | None
) -> Tensor:
    """Queries, keys and values are [row, head, token, element], and the result is [row, token, feature]."""
    query, key, value = three
    graph, (rows, _, length, size), count = query.graph, query.shape, key.shape[2]
    mask = _seen(mask_name, mask, rows, length, count) if mask else graph.full((), 1)
    bias = shaped("attention_bias", bias, None, None, length, count) if bias else graph.full((), 0, query.dtype)
    # A model that was converted to float16 keeps the lowest float32 here.
    filtered = max(given["mask_filter_value"], -largest(query.dtype))

    def logit(score: Expr, bias: Expr, mask: Expr, key: Expr, query: Expr) -> Expr:
        score = score if bias.constant == 0 else score + bias
        if mask.constant != 1:
            score = expr.where(mask if mask.dtype.kind == "b" else mask > 0, score, score + filtered)
        return expr.where(key <= query + (count - length), score, -math.inf) if given["unidirectional"] else score

    scores = matmul(scale(query, given["scale"] or 1 / math.sqrt(size)), key.transpose(0, 1, 3, 2))
    numbers = iota(graph, (count,), 0), iota(graph, (length, 1), 0)
    y = matmul(softmax(map(logit, scores, bias.broadcast_to(scores.shape), mask, *numbers)), value)
    return y.transpose(0, 2, 1, 3).reshape(rows, length, -1)


def _in_three(query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None, heads: int) -> list[Tensor]:
    """Any form of MultiHeadAttention's inputs, with their bias, as [row, token, head, element]."""
    if bias and not value:
        raise Error("the input bias is not supported with packed keys and values")
    if not key and not value:
        return [shaped("query", query, None, None, heads, 3, None)[:, :, :, n] for n in range(3)]
    query = in_heads("query", query, heads)
    rows, _, _, size = query.shape
    if not value:
        return [query, *(shaped("key", key, rows, None, heads, 2, size)[:, :, :, n] for n in range(2))]
    if is_cached := value.ndim == 4:  # A decoder's keys and values of the encoder's output have their bias already.
        key = shaped("key", key, rows, heads, None, size).transpose(0, 2, 1, 3)
        value = shaped("value", value, rows, heads, key.shape[1], None).transpose(0, 2, 1, 3)
    else:
        key = in_heads("key", shaped("key", key, rows, None, heads * size), heads)
        value = in_heads("value", value, heads, rows, key.shape[1])
    three = [query, key, value]
    if bias:
        bias = shaped("bias", bias, sum(heads * x.shape[3] for x in three))
        for n, x in enumerate(three[: 1 if is_cached else 3]):
            three[n] = add(x, bias[n * heads * size :][: heads * x.shape[3]].reshape(heads, -1))
    return three


@contrib("MultiHeadAttention")
def _multi_head_attention(node: Node, query: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    key, value, shift, mask, bias, past_key, past_value = (*inputs, *[None] * 7)[:7]
    refuse_inputs(("past_sequence_length", "cache_indirection"), inputs[7:])
    given = settings(node, None, **_DEFAULTS)
    floats(query=query, key=key, value=value, bias=shift, attention_bias=bias, past_key=past_key, past_value=past_value)
    query, key, value = (x.transpose(0, 2, 1, 3) for x in _in_three(query, key, value, shift, node["num_heads"]))
    if not (query.size and key.size and value.size):
        raise Error("its queries, keys and values must not be empty")
    rows, heads, length, size = query.shape
    if given["unidirectional"] and key.shape[2] != length:
        raise Error(f"unidirectional needs as many new keys as queries, not {key.shape[2]} and {length}")
    if past_key or past_value:
        past_key = shaped("past_key", past_key, rows, heads, None, size)
        past_value = shaped("past_value", past_value, *past_key.shape[:3], value.shape[3])
        key, value = concatenate([past_key, key], 2), concatenate([past_value, value], 2)
    return [_attended(given, (query, key, value), mask, "key_padding_mask", bias), key, value]


def _self_attention(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor | None]:
    """`projected` has the queries, keys and values side by side."""
    given = settings(node, _FIXED, **_DEFAULTS, qkv_hidden_sizes=[projected.shape[2] // 3] * 3)
    floats(input=projected, past=past, attention_bias=bias)
    sizes, columns = given["qkv_hidden_sizes"], projected.shape[2]
    if len(sizes) != 3 or min(sizes) < 1 or sizes[0] != sizes[1] or sum(sizes) != columns:
        raise Error(f"the {columns} columns of the weights do not divide as qkv_hidden_sizes, {sizes}")
    parts = (projected[..., n * sizes[0] :][..., :size] for n, size in enumerate(sizes))
    query, key, value = (in_heads("weights", x, node["num_heads"]).transpose(0, 2, 1, 3) for x in parts)
    rows, heads, _, size = key.shape
    if key.shape != value.shape and (past or node.outputs > 1):
        raise Error(f"a past or a present needs keys and values of one size, but qkv_hidden_sizes is {sizes}")
    if past:
        past = shaped("past", past, 2, rows, heads, None, size)
        key, value = concatenate([past[0], key], 2), concatenate([past[1], value], 2)
    if mask and mask.shape in ((rows, 1), (1, 1)):  # It would move all scores alike, and onnxruntime drops it.
        mask = None
    y = _attended(given, (query, key, value), mask, "mask_index", bias)
    return [y, concatenate([key[None], value[None]]) if node.outputs > 1 else None]


@contrib("Attention")
def _attention(node: Node, x: Tensor, weights: Tensor, *inputs: Tensor | None) -> list[Tensor | None]:
    shift, mask, past, bias = (*inputs, *[None] * 4)[:4]
    refuse_inputs(("past_sequence_length",), inputs[4:])
    floats(input=x, weights=weights, bias=shift)
    projected = matmul(x, shaped("weights", weights, shaped("input", x, None, None, None).shape[2], None))
    projected = add(projected, shaped("bias", shift, weights.shape[1])) if shift else projected
    return _self_attention(node, projected, mask, past, bias)


@contrib("QAttention")
def _quantized_attention(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
) -> list[Tensor | None]:
    weight = shaped("weight", weight, shaped("input", x, None, None, None).shape[2], None)
    projected = scaled_matmul(x, weight, input_scale, weight_scale, input_zero_point, weight_zero_point, bias)
    return _self_attention(node, projected, mask_index, past, None)
