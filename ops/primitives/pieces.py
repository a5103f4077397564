"""Cuts a constant that is too large for one of several chips."""

import copy
from collections.abc import Callable
from functools import partial

from ipusim.dtypes import device_bytes
from ipusim.ir.precision import storage_of
from ipusim.ir.tensor import Tensor, concatenate, is_wide
from ipusim.layout.mappings import ceil_div
from ipusim.options import target_of

# A constant over the first share of a chip is cut into pieces of the second, which are small enough to pack well.
_LARGE_SHARE, _PIECE_SHARE = 1 / 2, 1 / 5


def in_pieces(run: Callable[[Tensor], Tensor], weight: Tensor, axis: int, result_axis: int) -> Tensor:
    """Runs an operation on a weight or, if that is too large for a chip, on pieces of it, each placed by itself."""
    if not is_too_large(weight):
        return run(weight)
    graph, length = weight.graph, weight.shape[axis]
    size_bytes, chip_bytes = _size_bytes(weight), target_of(graph.options).memory_bytes
    step = ceil_div(length, min(ceil_div(size_bytes, int(_PIECE_SHARE * chip_bytes) + 1), 8 * graph.deployment.chips))
    starts, whole, results = range(0, length, step), graph.origin(), []
    for number, start in enumerate(starts, 1):
        label, source = f" (piece {number} of {len(starts)})", weight.slice(axis, start, start + step)
        name = weight.view.variables[0].name + label
        piece = graph.lazy_constant(source.shape, source.dtype, partial(copy.copy(graph).value, source), name)
        with graph.attributed(None), graph.scope(whole.name + label, whole.type):
            results.append(run(piece))
    return concatenate(results, result_axis)


def is_too_large(x: Tensor) -> bool:
    graph = x.graph
    if graph.deployment.chips == 1 or not graph.is_constant(x):
        return False
    return _size_bytes(x) > _LARGE_SHARE * target_of(graph.options).memory_bytes


def _size_bytes(x: Tensor) -> int:
    storage = storage_of(x.dtype, x.graph.options, wide=is_wide(x))
    return min(x.size, sum(variable.size for variable in x.view.variables)) * device_bytes(storage)
