"""onnxruntime's embeddings: BERT's with their norm, and T5's bias for relative positions."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ipusim.dtypes import INT64, Array
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.composites.norms import normalize
from ipusim.ops.composites.packed import dequantize
from ipusim.ops.contrib.signatures import contrib, floats, integers, needed, per_tensor, settings, shaped
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.tables import table
from ipusim.ops.registry import Node

_QUANTIZED = "word_embedding", "position_embedding", "segment_embedding", "gamma", "beta"


def _rows(name: str, ids: Tensor, embedding: Tensor) -> Tensor:
    """A lookup would count a negative id from the table's end."""
    integers(**{name: ids})
    return gather(embedding, checked(ids, name, 0, embedding.shape[0] - 1))


def _embedded(
    node: Node,
    ids: Tensor,
    segment_ids: Tensor | None,
    weights: Sequence[Tensor | None],
    mask: Tensor | None,
    position_ids: Tensor | None,
) -> list[Tensor]:
    """The result, the number of tokens in each row's mask, and the sum before the norm."""
    epsilon, named = (
        settings(node, epsilon=1e-12, mask_index_type=0)["epsilon"],
        dict(zip(_QUANTIZED, weights, strict=True)),
    )
    floats(**named)
    (rows, length), words = shaped("input_ids", ids, None, None).shape, shaped("word_embedding", weights[0], None, None)
    size = words.shape[1]
    positions = shaped("position_embedding", named["position_embedding"], None, size)
    if position_ids:
        positions = _rows("position_ids", shaped("position_ids", position_ids, None, length), positions)
    elif length > positions.shape[0]:
        raise Error(f"there are {length:,} tokens, but position_embedding has {positions.shape[0]:,} rows")
    terms = [(positions if position_ids else positions[:length]).broadcast_to((rows, length, size))]
    if segment_ids or named["segment_embedding"]:
        segments = shaped("segment_embedding", named["segment_embedding"], None, size)
        terms.append(_rows("segment_ids", shaped("segment_ids", segment_ids, rows, length), segments))
    total = map(lambda word, *terms: sum(terms, word), _rows("input_ids", ids, words), *terms)
    gamma, beta = (shaped(name, named[name], size).broadcast_to(total.shape) for name in ("gamma", "beta"))
    integers(mask=mask)
    mask = shaped("mask", mask, rows, length) if mask else node.graph.full((rows, 1), 0, np.int32)
    counts = reduce(map(lambda mask: expr.cast(mask == 1, np.int32), mask), "sum", 1)
    return [normalize(total, gamma, beta, (2,), epsilon)[0], counts, total]


@contrib("EmbedLayerNormalization")
def _embed(
    node: Node,
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor]:
    weights = word_embedding, position_embedding, segment_embedding, gamma, beta
    return _embedded(node, input_ids, segment_ids, weights, mask, position_ids)


def _dequantized(name: str, x: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    """In the form that stays packed on the tiles."""
    parts = per_tensor(name, x, needed(f"{name}_scale", scale), zero)
    return dequantize(x.shape, parts[0].dtype, x, *(each.reshape([1] * x.ndim) for each in parts))


@contrib("QEmbedLayerNormalization")
def _quantized_embed(node: Node, input_ids: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    if len(inputs) != 17:
        raise Error(f"it takes 18 inputs, not {len(inputs) + 1}")
    parts = zip(_QUANTIZED, inputs[1:6], inputs[7:12], inputs[12:], strict=True)
    weights = [x and _dequantized(name, x, scale, zero) for name, x, scale, zero in parts]
    return _embedded(node, input_ids, inputs[0], weights, inputs[6], None)[:2]


def _buckets(length: int, count: int, reach: int, is_bidirectional: bool) -> Array:
    """Near keys have a bucket for each distance. The others share buckets that widen until they span `reach`."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    count //= 2 if is_bidirectional else 1
    distance, exact = np.abs(ahead) if is_bidirectional else np.maximum(-ahead, 0), count // 2
    # In float32, as T5 has it, since the rounding decides where a bucket ends.
    logs = np.log(np.maximum(distance, exact).astype(np.float32) / exact)
    far = np.minimum(exact + (logs / math.log(reach / exact) * (count - exact)).astype(INT64), count - 1)
    buckets: Array = np.where(distance < exact, distance, far) + count * (is_bidirectional & (ahead > 0))
    return buckets


@contrib("RelativePositionBias")
def _relative_position_bias(node: Node, bias_table: Tensor, query_length: Tensor, key_length: Tensor) -> Tensor:
    given = settings(node, max_distance=0, is_bidirectional=0)
    floats(bias_table=bias_table)
    integers(query_length=query_length, key_length=key_length)
    count, heads = shaped("bias_table", bias_table, None, None).shape
    length, keys = (int(node.value(single(x, "a length")).item()) for x in (query_length, key_length))
    if length != keys:
        raise Error(f"query_length and key_length must be equal, not {length} and {keys}")
    is_bidirectional, reach = bool(given["is_bidirectional"]), node["max_distance"]
    if not 0 < count // (4 if is_bidirectional else 2) < reach:
        raise Error(f"{count} buckets do not suit a max_distance of {reach}")
    buckets = table(node.graph, (length, length), INT64, partial(_buckets, length, count, reach, is_bidirectional))
    # Whatever its shape says, the table is stored head by head.
    return gather(bias_table.reshape(heads, count), buckets, 1)[None]
