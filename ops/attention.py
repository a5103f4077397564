"""Scaled dot-product attention.

ONNX's own body copies the keys, spells out every mask, and has a NaN gradient for a row that sees no key.
"""

import functools
import math
import operator as operators
from collections.abc import Callable

import ml_dtypes

from ipusim.dtypes import BOOL, FLOAT16, INT64, Shape, is_float
from ipusim.errors import Error
from ipusim.graph.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.constants import iota
from ipusim.ops.elementwise import cast, map, scale
from ipusim.ops.indexing import checked
from ipusim.ops.linear import matmul
from ipusim.ops.normalization import softmax
from ipusim.ops.reductions import reduce
from ipusim.ops.registry import Node, onnx_type, operator

#: An expression for what is added to the scores, and its operands.
Bias = tuple[Callable[..., Expr], list[Tensor]]


def _heads(node: Node, x: Tensor, name: str) -> Tensor:
    """As (batch, head, position, feature)."""
    if x.ndim == 4:
        if node.get(name, x.shape[1]) != x.shape[1]:
            raise Error(f"{name} is {node[name]}, but an input of shape {x.shape} has {x.shape[1]} heads")
        return x
    if node[name] < 1 or x.shape[2] % node[name]:
        raise Error(f"{name} is {node[name]}, which does not divide the last axis of {x.shape}")
    return x.reshape(*x.shape[:2], node[name], x.shape[2] // node[name]).transpose(0, 2, 1, 3)


def _bias(node: Node, shape: Shape, mask: Tensor | None, past: int, lengths: Tensor | None) -> Bias:
    """Positions are compared inside the map that reads the scores, so a causal mask takes no memory."""
    graph, (batch, _, queries, keys) = node.graph, shape
    left, right = node.get("left_window_size", -1), node.get("right_window_size", -1)
    if min(left, right) < -1:
        raise Error(f"the window sizes must be -1 or more, not {left} and {right}")
    right = 0 if node["is_causal"] else right
    if lengths and (lengths.shape != (batch,) or past):
        raise Error(
            f"nonpad_kv_seqlen has the shape {lengths.shape}; it must have {(batch,)}, and no past_key beside it"
        )
    ends = checked(lengths, "nonpad_kv_seqlen", 0, keys) if lengths else graph.full(1, past + queries, INT64)
    if mask and mask.ndim:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, max(keys - mask.shape[-1], 0))]
        mask = mask if mask.dtype == BOOL or is_float(mask.dtype) else cast(mask, "float32")
        mask = mask.pad(widths, False if mask.dtype == BOOL else -math.inf)
    if mask:
        mask.broadcast_to(shape)

    def bias(mask: Expr, query: Expr, key: Expr, end: Expr) -> Expr:
        rules = [key < end] if lengths else []
        if left >= 0:
            rules.append(query + end - key <= left + queries)
        if right >= 0:
            rules.append(key - query - end <= right - queries)
        if mask.dtype == BOOL:
            rules, mask = [*rules, mask], expr.literal(0, FLOAT16)
        return expr.where(functools.reduce(operators.and_, rules), mask, -math.inf) if rules else mask

    positions = iota(graph, (queries if max(left, right) >= 0 else 1, 1), 0), iota(graph, (keys,), 0)
    return bias, [mask or graph.full((), 0, FLOAT16), *positions, ends[:, None, None, None]]


@operator("Attention")
def _attention(node: Node, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None) -> list[Tensor | None]:
    mask, past_keys, past_values, lengths = (*optional, *[None] * 4)[:4]
    rank, mode, cap = q.ndim, node["qk_matmul_output_mode"], node["softcap"]
    if not rank == k.ndim == v.ndim in (3, 4):
        raise Error(f"Q, K and V must all have 3 axes or 4, not the shapes {q.shape}, {k.shape} and {v.shape}")
    if mode not in range(4):
        raise Error(f"qk_matmul_output_mode is {mode}, but must be in [0, 3]")
    if bool(past_keys) != bool(past_values):
        raise Error("past_key and past_value must be given together")
    q, k, v = _heads(node, q, "q_num_heads"), _heads(node, k, "kv_num_heads"), _heads(node, v, "kv_num_heads")
    if past_keys and past_values:
        k, v = concatenate([past_keys, k], 2), concatenate([past_values, v], 2)
    (batch, heads, queries, features), (groups, keys) = q.shape, k.shape[1:3]
    if k.shape != (batch, groups, keys, features) or k.shape[:3] != v.shape[:3] or not groups or heads % groups:
        raise Error(f"as (batch, heads, length, size), Q {q.shape}, K {k.shape} and V {v.shape} do not fit together")

    def product(a: Tensor, b: Tensor) -> Tensor:
        """Heads that share their keys are only more rows."""
        rows = a.reshape(batch, groups, heads // groups * queries, a.shape[3])
        return matmul(rows, b).reshape(batch, heads, queries, b.shape[3])

    scores = product(scale(q, node.get("scale", 1 / math.sqrt(features or 1))), k.transpose(0, 1, 3, 2))
    capped = map(lambda score: cap * expr.tanh(score / cap), scores) if cap > 0 else scores
    bias, operands = _bias(node, scores.shape, mask, past_keys.shape[2] if past_keys else 0, lengths)
    logits, sees = capped, node.graph.full((), True, BOOL)
    may_be_blind = mask or lengths or node.get("left_window_size", -1) >= 0
    if may_be_blind:
        sees = reduce(map(lambda *each: bias(*each) != -math.inf, *operands), "or", -1, keepdims=True)
    if may_be_blind or node["is_causal"] or node.get("right_window_size", -1) >= 0:
        logits = map(functools.partial(_logit, bias, _lowest(scores)), capped, sees, *operands)

    def if_seen(x: Tensor) -> Tensor:
        return map(lambda sees, x: expr.where(sees, x, 0), sees, x) if may_be_blind else x

    weights = softmax(cast(logits, onnx_type(node["softmax_precision"])) if node.get("softmax_precision") else logits)
    y = if_seen(cast(product(cast(weights, v.dtype), v), q.dtype))
    y = y if rank == 4 else y.transpose(0, 2, 1, 3).reshape(batch, queries, heads * v.shape[3])
    stages: list[Callable[[], Tensor]] = [
        lambda: scores,
        lambda: capped,
        lambda: map(lambda score, *each: expr.cast(score + bias(*each), q.dtype), capped, *operands),
        lambda: if_seen(cast(weights, q.dtype)),
    ]
    return [y, k, v, stages[mode]() if node.outputs > 3 else None]


def _lowest(x: Tensor) -> float:
    return float(ml_dtypes.finfo(x.view.storage).min)  # type: ignore[no-untyped-call]


def _logit(bias: Callable[..., Expr], lowest: float, score: Expr, sees: Expr, *operands: Expr) -> Expr:
    """A row of -inf has a NaN softmax. So one that sees no key is zeros, and a finite mask does not overflow."""
    added = bias(*operands)
    hidden = expr.where(sees, expr.literal(-math.inf, score.dtype), 0)
    return expr.cast(expr.where(added == -math.inf, hidden, expr.maximum(score + added, lowest)), score.dtype)
