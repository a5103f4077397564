"""Scaled dot-product attention.

ONNX's own body copies the keys, spells out every mask, and has a NaN gradient for a row that sees no key.
"""

import functools
import math
from collections.abc import Callable

import ml_dtypes

from ipusim.dtypes import BOOL, FLOAT32, INT64, Shape, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, broadcast_shape, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.composites.arithmetic import scale
from ipusim.ops.composites.softmax import softmax
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, onnx_type, operator

#: A test of whether a query sees a key, and its two operands.
Rule = tuple[Callable[[Expr, Expr], Expr], Tensor, Tensor]


def _heads(node: Node, x: Tensor, name: str) -> Tensor:
    """As (batch, head, position, feature)."""
    if x.ndim == 4:
        if node.get(name, x.shape[1]) != x.shape[1]:
            raise Error(f"{name} is {node[name]}, but an input of shape {x.shape} has {x.shape[1]} heads")
        return x
    if node[name] < 1 or x.shape[2] % node[name]:
        raise Error(f"{name} is {node[name]}, which does not divide the last axis of {x.shape}")
    return x.reshape(*x.shape[:2], node[name], x.shape[2] // node[name]).transpose(0, 2, 1, 3)


def _window(node: Node, shape: Shape, past: int, lengths: Tensor | None) -> list[Rule]:
    """Each query's last and first key. They are compared where the scores are read, so no mask is stored."""
    graph, (batch, _, queries, keys) = node.graph, shape
    left, right = node.get("left_window_size", -1), node.get("right_window_size", -1)
    if min(left, right) < -1:
        raise Error(f"the window sizes must be -1 or more, not {left} and {right}")
    if lengths and (lengths.shape != (batch,) or past):
        raise Error(f"nonpad_kv_seqlen, of shape {lengths.shape}, must have the shape {(batch,)} and no past_key")
    right = 0 if node["is_causal"] else min(right, keys + queries)
    ends = checked(lengths, "nonpad_kv_seqlen", 0, keys) if lengths else graph.full(1, past + queries, INT64)
    ends, query, key = ends[:, None, None, None], iota(graph, (queries, 1), 0), iota(graph, (keys,), 0)

    def after_last(end: Expr, query: Expr) -> Expr:
        stop = end + query + (right + 1 - queries)
        return expr.minimum(stop, end) if lengths else stop

    rules: list[Rule] = []
    if right >= 0 or lengths:
        rules.append((lambda key, stop: key < stop, key, map(after_last, ends, query) if right >= 0 else ends))
    if left >= 0:
        first = map(lambda end, query: end + query - (queries + min(left, keys + queries)), ends, query)
        rules.append((lambda key, first: key >= first, key, first))
    return rules


def _padded(mask: Tensor, shape: Shape) -> Tensor:
    """A mask hides the keys that it is too short for."""
    mask = mask if mask.dtype == BOOL or is_float(mask.dtype) else cast(mask, FLOAT32)
    if mask.ndim and (missing := shape[-1] - mask.shape[-1]) > 0:
        mask = mask.pad([(0, 0)] * (mask.ndim - 1) + [(0, missing)], False if mask.dtype == BOOL else -math.inf)
    if broadcast_shape(mask.shape, shape) != shape:
        raise Error(f"attn_mask of shape {mask.shape} does not broadcast to the scores, {shape}")
    return mask


def _where_seen(rules: list[Rule], function: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """A map whose function is first given whether all rules hold."""

    def apply(*each: Expr) -> Expr:
        tests = [rule[0](*each[2 * number : 2 * number + 2]) for number, rule in enumerate(rules)]
        return function(functools.reduce(lambda a, b: a & b, tests), *each[2 * len(rules) :])

    return map(apply, *(x for rule in rules for x in rule[1:]), *operands)


def _logits(scores: Tensor, rules: list[Rule], mask: Tensor | None, sees: Tensor | None) -> Tensor:
    """With `sees` no row is all -inf, whose softmax is NaN: one that sees no key is zeros, and no sum overflows."""
    lowest = float(ml_dtypes.finfo(scores.dtype).min) if sees else -math.inf  # type: ignore[no-untyped-call]
    hidden = scores.graph.full((), -math.inf, scores.dtype)
    hidden = map(lambda sees, hidden: expr.where(sees, hidden, 0), sees, hidden) if sees else hidden

    def biased(seen: Expr, score: Expr, hidden: Expr, bias: Expr) -> Expr:
        return expr.cast(expr.where(seen, expr.maximum(score + bias, lowest), hidden), score.dtype)

    if mask and mask.dtype != BOOL:
        return _where_seen(rules, biased, scores, hidden, mask)
    return _where_seen(rules, expr.where, scores, hidden) if rules else scores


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
    rules, sees = _window(node, scores.shape, past_keys.shape[2] if past_keys else 0, lengths), None
    if mask:
        mask = _padded(mask, scores.shape)
        rules.append(
            (lambda a, b: a != b, mask, node.graph.full((), 0 if mask.dtype == BOOL else -math.inf, mask.dtype))
        )
    if mask or lengths or node.get("left_window_size", -1) >= 0:
        seen = _where_seen(rules, lambda seen: seen)
        sees = reduce(seen, "or", -1, keepdims=True) if seen.ndim else seen
    logits = _logits(capped, rules, mask, sees)

    def if_seen(x: Tensor) -> Tensor:
        return map(lambda sees, x: expr.where(sees, x, 0), sees, x) if sees else x

    weights = softmax(cast(logits, onnx_type(node["softmax_precision"])) if node.get("softmax_precision") else logits)
    y = if_seen(cast(product(cast(weights, v.dtype), v), q.dtype))
    y = y if rank == 4 else y.transpose(0, 2, 1, 3).reshape(batch, queries, heads * v.shape[3])
    modes: list[Callable[[], Tensor]] = [
        lambda: scores,
        lambda: capped,
        lambda: _logits(capped, rules, mask, None),
        lambda: if_seen(cast(weights, q.dtype)),
    ]
    return [y, k, v, modes[mode]() if node.outputs > 3 else None]
