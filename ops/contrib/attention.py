"""onnxruntime's GroupQueryAttention, which attends over a decoder's cache."""

import math

from ipusim.dtypes import INT64
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.composites.attention import Scoring, attend, rotated
from ipusim.ops.contrib.rotary import given_positions, turns_at
from ipusim.ops.contrib.signatures import MICROSOFT, floats, in_heads, needed, refuse_inputs, settings, shaped
from ipusim.ops.onnx.slicing import Expecting
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator

_FIXED = {"causal": 1, "smooth_softmax": 0, "qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}
_REFUSED = "head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"


@operator("GroupQueryAttention", domain=MICROSOFT, since=1)
def _group_query_attention(node: Node, *inputs: Tensor | None) -> list[Tensor]:
    query, key, value, past_key, past_value, lasts, total, cosines, sines, ids, bias = (*inputs, *[None] * 11)[:11]
    refuse_inputs(_REFUSED, inputs[11:])
    given = settings(
        node,
        _FIXED,
        num_heads=0,
        kv_num_heads=0,
        scale=0.0,
        softcap=0.0,
        local_window_size=-1,
        sliding_window_cache=0,
        do_rotary=0,
        rotary_interleaved=0,
    )
    floats(query=query, key=key, value=value, past_key=past_key, past_value=past_value, attention_bias=bias)
    query, key, value = _grouped(query, key, value, node["num_heads"], node["kv_num_heads"])
    graph, (rows, length, groups, size), window = node.graph, key.shape, given["local_window_size"]
    if window < 1 and window != -1:
        raise Error(f"local_window_size is {window}, but must be -1 or at least 1")
    if not past_key and not past_value:
        past_key = past_value = graph.full((rows, groups, 0, size), 0, key.dtype)
    past_key = shaped("past_key", past_key, rows, groups, None, size)
    pasts = past_key, shaped("past_value", past_value, *past_key.shape)
    total = needed("total_sequence_length", total)
    room = _room(node, total, past_key.shape[2], length)
    if room > past_key.shape[2] and given["sliding_window_cache"]:
        raise Error(f"with sliding_window_cache the past must have room for all {room} tokens, as none is evicted")
    positions = _positions(needed("seqlens_k", lasts), rows, length, room)
    if given["do_rotary"]:
        angles = given_positions(_own_ids(ids, total, rows, length), cosines) if ids else positions
        turns, is_interleaved = turns_at(angles, cosines, sines, query), bool(given["rotary_interleaved"])
        query, key = (rotated(x, *turns, is_interleaved=is_interleaved) for x in (query, key))
    if bias:
        bias = _lengthened(shaped("attention_bias", bias, None, None, length, None)[..., :room], 3, room)
        bias = bias.broadcast_to((rows, query.shape[2], length, room))
    scoring = Scoring(given["scale"] or 1 / math.sqrt(size), max(given["softcap"], 0), max(window, 0))
    y, *presents = attend(query, (key, value), [_lengthened(x, 2, room) for x in pasts], positions, scoring, bias)
    return [y.reshape(rows, length, -1), *presents]


def _grouped(query: Tensor | None, key: Tensor | None, value: Tensor | None, heads: int, groups: int) -> list[Tensor]:
    """As [row, token, head, element]. Without keys and values, the query has all three."""
    if min(heads, groups) < 1 or heads % groups:
        raise Error(f"num_heads is {heads}, which must be a multiple of kv_num_heads, {groups}")
    if not key and not value:
        packed = in_heads("query", query, heads + 2 * groups)
        return [packed[:, :, :heads], packed[:, :, heads:-groups], packed[:, :, -groups:]]
    query = in_heads("query", query, heads)
    rows, length, _, size = query.shape
    pairs = ("key", key), ("value", value)
    return [query, *(shaped(name, x, rows, length, groups * size).reshape(rows, length, -1, size) for name, x in pairs)]


def _room(node: Node, total: Tensor, past: int, length: int) -> int:
    """The length of the present. A past with room for all tokens is one buffer with it, whatever their number is."""
    graph = node.graph
    if total.size != 1 or total.dtype.kind != "i":
        raise Error(f"total_sequence_length must be one integer, not {total.dtype}{list(total.shape)}")
    if isinstance(graph, Expecting) and not graph.is_constant(total) and past >= length:
        with graph.body():
            is_within = checked(total, "total_sequence_length", 0, past)
        if graph.expect(is_within):
            return past
    room = max(past, int(node.value(total).item()))
    if room < length:
        raise Error(f"total_sequence_length is less than the {length} new tokens")
    return room


def _positions(lasts: Tensor, rows: int, length: int, room: int) -> Tensor:
    """The new tokens end at each row's last position. Where there are too many for that, they are a padded prompt."""
    if lasts.size != rows or lasts.dtype.kind != "i":
        raise Error(f"seqlens_k must have an integer for each of {rows} rows, not {lasts.dtype}{list(lasts.shape)}")
    lasts, numbers = checked(lasts.reshape(rows, 1), "seqlens_k", 0, room - 1), iota(lasts.graph, (length,), 0, INT64)
    return map(lambda last, number: expr.maximum(last + (1 - length), 0) + number, lasts, numbers)


def _own_ids(ids: Tensor, total: Tensor, rows: int, length: int) -> Tensor:
    """In a first prompt, every row counts on from the very first of the ids."""
    ids = shaped("position_ids", ids, rows, length)
    operands = total.reshape(()), ids[0, 0], iota(ids.graph, (length,), 0, INT64), ids
    return map(lambda total, first, number, own: expr.where(total == length, first + number, own), *operands)


def _lengthened(x: Tensor, axis: int, size: int) -> Tensor:
    return x.pad([(0, size - own if number == axis else 0) for number, own in enumerate(x.shape)])
