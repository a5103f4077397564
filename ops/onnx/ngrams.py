"""Counting n-grams of integer tokens."""

import itertools

import numpy as np

from ipusim.dtypes import FLOAT32, INT64
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.lookup import scatter_rows
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.registry import Node, operator


def _counts(x: Tensor, grams: Tensor, max_skip: int) -> Tensor:
    """How often each row of `grams` occurs in each row of `x`, its tokens at any one of the allowed distances."""
    (rows, tokens), (count, size) = x.shape, grams.shape
    steps = range(1, 2 if size == 1 else min(max_skip + 1, (tokens - 1) // (size - 1)) + 1)
    if not steps:
        return x.graph.full((rows, count), 0, INT64)
    places = [concatenate([x[:, n * step : tokens - (size - 1 - n) * step] for step in steps], 1) for n in range(size)]

    def matches(*each: Expr) -> Expr:
        return expr.cast(sum(expr.cast(a == b, INT64) for a, b in zip(each, each[size:], strict=False)) == size, INT64)

    return reduce(map(matches, *(at[..., None] for at in places), *(grams[:, n] for n in range(size))), "sum", 1)


@operator("TfIdfVectorizer")
def _tf_idf_vectorizer(node: Node, x: Tensor) -> Tensor:
    graph, mode, pool = node.graph, node.choice("mode", "TF", "IDF", "TFIDF"), np.array(node["pool_int64s"], INT64)
    indices, low, high, skip = (
        node[n] for n in ("ngram_indexes", "min_gram_length", "max_gram_length", "max_skip_count")
    )
    if x.ndim not in (1, 2):
        raise Error(f"the input must have 1 or 2 axes, not the shape {x.shape}")
    if not 1 <= low <= high or skip < 0:
        raise Error(
            f"the gram lengths {low} to {high} must be a range from 1 up, and max_skip_count {skip} not negative"
        )
    rows, counts = x if x.ndim == 2 else x[None], []
    for size, (start, stop) in enumerate(itertools.pairwise([*node["ngram_counts"], len(pool)]), 1):
        if not 0 <= start <= stop <= len(pool) or (stop - start) % size:
            raise Error(f"ngram_counts {node['ngram_counts']} does not cut a pool of {len(pool)} into whole n-grams")
        grams = graph.constant(pool[start:stop].reshape(-1, size))
        is_used = low <= size <= high
        counts.append(_counts(rows, grams, skip) if is_used else graph.full((rows.shape[0], grams.shape[0]), 0, INT64))
    found = concatenate(counts, 1)
    weights = node.get("weights") if mode != "TF" and node.get("weights") else [1] * len(indices)
    if not 0 < found.shape[1] == len(indices) == len(weights) or min(indices) < 0:
        raise Error(
            f"ngram_indexes and weights must have an entry, the first from 0, for each of {found.shape[1]} n-grams"
        )
    scores = map(lambda n, w: w * (expr.minimum(n, 1) if mode == "IDF" else n), found, graph.constant(weights, FLOAT32))
    nothing = graph.full((rows.shape[0], max(indices) + 1, 1), 0, FLOAT32)
    y = scatter_rows(nothing, graph.constant([indices], INT64), scores[..., None], "sum")
    return y.reshape((*x.shape[:-1], max(indices) + 1))
