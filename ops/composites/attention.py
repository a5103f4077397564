"""A decoder's attention over its cache, and the rotation that gives queries and keys their positions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import FLOAT32
from ipusim.ir.builder import Builder
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.mappings import ceil_div
from ipusim.ops.composites.softmax import softmax
from ipusim.ops.primitives.lookup import scatter_rows
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.tables import iota
from ipusim.ops.primitives.update import Update
from ipusim.options import target_of

# A block has one score for so many bytes of a chip. Two arrays of them in float32 then take a sixth of it.
_CHIP_BYTES_PER_SCORE = 48
_LEAST_KEYS_IN_BLOCK = 128
# Each block has steps of its own, and a cache that needed more blocks would not fit its chip anyway.
_MAX_BLOCKS = 32
_LOWEST = float(np.finfo(FLOAT32).min)


class Scoring(NamedTuple):
    scale: float
    #: Scores stay below this through a tanh, unless it is 0.
    cap: float = 0.0
    #: How many tokens a query sees, with its own. 0 is all.
    window: int = 0


def capped(cap: float, x: Expr) -> Expr:
    return cap * expr.tanh(x / cap) if cap else x


def rotated(x: Tensor, cosine: Tensor, sine: Tensor, *, is_interleaved: bool) -> Tensor:
    """Turns pairs of elements of the last axis, as many as there are angles. The pairs are neighbours, or halves."""
    pairs = cosine.shape[-1]
    a, b = (x[..., n : 2 * pairs : 2] if is_interleaved else x[..., n * pairs :][..., :pairs] for n in (0, 1))
    first = map(lambda a, b, cosine, sine: a * cosine - b * sine, a, b, cosine, sine)
    second = map(lambda a, b, cosine, sine: b * cosine + a * sine, a, b, cosine, sine)
    axis = -1 if is_interleaved else -2
    turned = concatenate([first.unsqueeze(axis), second.unsqueeze(axis)], axis)
    return concatenate([turned.reshape(*x.shape[:-1], 2 * pairs), x[..., 2 * pairs :]], -1)


def written(cache: Tensor, new: Tensor, positions: Tensor) -> Tensor:
    """The cache [row, head, place, element] with new tokens at `positions`. A carried cache changes in place."""
    graph, (rows, heads, length, size) = cache.graph, new.shape
    places = positions[:, None].broadcast_to((rows, heads if rows > 1 else 1, length)).reshape(-1, length)
    operands = cache.reshape(rows * heads, cache.shape[2], size), places, new.reshape(rows * heads, length, size)
    if all(each.variable != cache.view.whole for each in graph.carried.values()):
        return scatter_rows(*operands, "replace").reshape(cache.shape)
    graph.append(graph.op(Update("replace", is_cache=True), operands, operands[:1], overwrites=True))
    return cache


def attend(
    query: Tensor,
    new: Sequence[Tensor],
    caches: Sequence[Tensor],
    positions: Tensor,
    scoring: Scoring,
    bias: Tensor | None = None,
) -> list[Tensor]:
    """Tokens at consecutive `positions` [row, token] attend to those before them, and join the caches.

    The query, and the `new` keys and values, are [row, token, head, element]. The `caches` of keys and values are
    [row, head, place, element], and a `bias` is [row, head, token, place]. Returns the result, and the two caches.
    """
    graph, (rows, length, heads, size), (_, groups, room, _) = query.graph, query.shape, caches[0].shape
    keys, values = (written(cache, x.transpose(0, 2, 1, 3), positions) for cache, x in zip(caches, new, strict=True))
    # The queries that share a key are the columns of one product, so the cache is read as it lies.
    columns = map(lambda x: x * scoring.scale, query).transpose(0, 2, 1, 3).reshape(rows, groups, -1, size)
    places, own = iota(graph, (1, 1, room, 1, 1), 2, positions.dtype), positions.reshape(rows, 1, 1, 1, length)
    by_place = [places, *([bias.reshape(rows, groups, -1, length, room).move_axis(4, 2)] if bias else [])]

    def masked(score: Expr, position: Expr, place: Expr, *bias: Expr) -> Expr:
        is_seen = place <= position
        is_seen = is_seen & (place > position - scoring.window) if 0 < scoring.window < room else is_seen
        return expr.where(is_seen, sum(bias, capped(scoring.cap, score)), -math.inf)

    def logits(block: slice) -> Tensor:
        """[row, group, place, query]"""
        scores = matmul(keys[:, :, block], columns.transpose(0, 1, 3, 2))
        by_token = scores.reshape(*scores.shape[:3], -1, length)
        return map(masked, by_token, own, *(x[:, :, block] for x in by_place)).reshape(scores.shape)

    first, *others = _blocks(graph, room, rows * heads * length)
    if not others:
        mixed = matmul(softmax(logits(first), 2).transpose(0, 1, 3, 2), values)
    else:
        running = _with_block(None, logits(first), values[:, :, first])
        for block in others:
            running = _with_block(running, logits(block), values[:, :, block])
        mixed = map(lambda mixed, total: expr.cast(mixed / total, query.dtype), running.mixed, running.total)
    return [mixed.reshape(rows, heads, length, -1).transpose(0, 2, 1, 3), keys, values]


def _blocks(graph: Builder, keys: int, queries: int) -> list[slice]:
    most = target_of(graph.options).memory_bytes // (_CHIP_BYTES_PER_SCORE * queries)
    width = ceil_div(keys, ceil_div(keys, max(most, _LEAST_KEYS_IN_BLOCK, ceil_div(keys, _MAX_BLOCKS))))
    return [slice(start, start + width) for start in range(0, keys, width)]


class _Running(NamedTuple):
    """For each query: the greatest score so far, the sum of exp(score - top), and the values weighted by those."""

    top: Tensor
    total: Tensor
    mixed: Tensor


def _with_block(old: _Running | None, logits: Tensor, values: Tensor) -> _Running:
    """A block's shares add up to 1, so that its product cannot overflow in half precision. The sums are wide."""
    # Where a block is all masked, the top stays finite and every power is 0.
    top = map(lambda top: expr.maximum(expr.cast(top, FLOAT32), _LOWEST), reduce(logits, "max", 2), wide=True)
    powers = map(lambda x, top: expr.cast(expr.exp(x - top), x.dtype), logits, top[:, :, None])
    total = reduce(powers, "sum", 2, wide=True)
    inverse = map(lambda total: 1 / expr.maximum(total, 1), total, wide=True)
    shares = map(lambda power, inverse: expr.cast(power * inverse, power.dtype), powers, inverse[:, :, None])
    mean, top, total = matmul(shares.transpose(0, 1, 3, 2), values), top[..., None], total[..., None]
    if old is None:
        return _Running(top, total, map(lambda mean, total: mean * total, mean, total, wide=True))
    decay = map(lambda old, top: expr.exp(old - expr.maximum(old, top)), old.top, top, wide=True)
    weight = map(lambda old, top, total: total * expr.exp(top - expr.maximum(old, top)), old.top, top, total, wide=True)
    return _Running(
        map(expr.maximum, old.top, top, wide=True),
        map(lambda old, decay, weight: old * decay + weight, old.total, decay, weight, wide=True),
        map(lambda old, decay, mean, weight: old * decay + mean * weight, old.mixed, decay, mean, weight, wide=True),
    )
