"""Cuts a constant that is too large for one of several chips, or to be streamed to a chip at once."""

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ipusim.deployment import Deployment
from ipusim.dtypes import bytes_of
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Origin
from ipusim.ir.precision import is_packed, storage_of
from ipusim.ir.tensor import Tensor, concatenate, is_wide
from ipusim.kernels.access import read_view
from ipusim.layout.mappings import ceil_div, round_up
from ipusim.options import Options, target_of

# A weight over the first share of a chip is cut into pieces of the second, which are small enough to pack well.
_LARGE_SHARE, _PIECE_SHARE = 1 / 2, 1 / 5
#: Where the weights crowd the chips, what a chip has no room for is wasted, so both shares are this.
CROWDED_SHARE = 1 / 8
_PIECES_PER_CHIP, _MAX_STREAMED_PIECES = 8, 1024


def in_pieces(run: Callable[[Tensor], Tensor], weight: Tensor, axis: int, result_axis: int) -> Tensor:
    """Runs an operation on a weight or, if that is too large for a chip, on pieces of it, each placed by itself."""
    if not is_too_large(weight):
        return run(weight)
    graph, step = weight.graph, piece_length(weight, axis)
    starts, whole, results = range(0, weight.shape[axis], step), graph.origin(), []
    for number, start in enumerate(starts):
        piece = own_constant(weight.slice(axis, start, start + step), label_of(number, len(starts)))
        with piece_scope(graph, whole, number, len(starts)):
            results.append(run(piece))
    return concatenate(results, result_axis)


def own_constant(x: Tensor, label: str) -> Tensor:
    """A new constant with the values of a view of others."""
    if not x.view.variables:
        return x
    graph, name = x.graph, x.view.variables[0].name + label
    if not is_packed(x.view):
        return graph.lazy_constant(x.shape, x.dtype, partial(copy.copy(graph).value, x), name)
    (codes,) = x.view.variables
    unrounded, load = x.view.swapped({codes: replace(codes, storage=codes.dtype)}), graph.constants[codes]
    return graph.packed_constant(x.shape, x.dtype, codes.storage, lambda: read_view(unrounded, lambda _: load()), name)


def piece_scope(graph: Builder, whole: Origin, number: int, count: int) -> contextlib.AbstractContextManager[None]:
    """Each piece has a row of its own, which is placed as a node is."""
    row = whole.further(whole.name + label_of(number, count), whole.type)
    return graph.attributed(replace(row, number=graph.next_number()))


def may_cut(options: Options) -> bool:
    return Deployment.of(options).chips > 1 or "weights" in options["offload"]


def is_too_large(x: Tensor) -> bool:
    return may_cut(x.graph.options) and x.graph.is_constant(x) and _chips_filled(x) > _shares(x.graph)[0]


def piece_length(weight: Tensor, axis: int, copies: int = 1) -> int:
    """Along an axis of a weight that is held so many times over. It is the whole axis unless that is too large."""
    graph, length, filled = weight.graph, weight.shape[axis], copies * _chips_filled(weight)
    most = _MAX_STREAMED_PIECES if "weights" in graph.options["offload"] else _PIECES_PER_CHIP * graph.deployment.chips
    large, piece = _shares(graph)
    count = min(math.ceil(filled / piece), most) if filled > large else 1
    return round_up(ceil_div(length, count), graph.deployment.tensor_parallel)


def _shares(graph: Builder) -> tuple[float, float]:
    return (CROWDED_SHARE, CROWDED_SHARE) if graph.is_crowded else (_LARGE_SHARE, _PIECE_SHARE)


def label_of(number: int, count: int) -> str:
    return f" (piece {number + 1} of {count})"


def _chips_filled(x: Tensor) -> float:
    """The share that it takes of each chip of tensor parallelism."""
    options, size = x.graph.options, min(x.size, sum(variable.size for variable in x.view.variables))
    size_bytes = bytes_of(size, storage_of(x.view.storage, options, wide=is_wide(x)))
    return size_bytes / (target_of(options).memory_bytes * x.graph.deployment.tensor_parallel)
