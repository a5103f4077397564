"""What operations do differently on several chips, or where a batch runs in parts."""

from collections.abc import Callable
from functools import partial

from ipusim.dtypes import compute_type, device_bytes
from ipusim.graph.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.layout.mappings import ceil_div
from ipusim.ops.elementwise import map
from ipusim.ops.folding import evaluate

# A constant over the first share of a chip is cut into pieces of the second, which are small enough to pack well.
_LARGE_SHARE, _PIECE_SHARE = 1 / 2, 1 / 5


def in_pieces(run: Callable[[Tensor], Tensor], weight: Tensor, axis: int, result_axis: int) -> Tensor:
    """Runs an operation on a weight or, if that is too large for a chip, on pieces of it, each a layer of its own."""
    graph, length = weight.graph, weight.shape[axis]
    chip_bytes = graph.target.memory_bytes
    size_bytes = min(weight.size, sum(v.size for v in weight.view.variables)) * device_bytes(weight.view.storage)
    is_constant = graph.constants.issuperset(weight.view.variables)
    if graph.deployment.chips == 1 or not is_constant or size_bytes <= _LARGE_SHARE * chip_bytes:
        return run(weight)
    step = ceil_div(length, min(ceil_div(size_bytes, int(_PIECE_SHARE * chip_bytes) + 1), 8 * graph.deployment.chips))
    starts, whole, results = range(0, length, step), graph.origin(), []
    for number, start in enumerate(starts, 1):
        label, source = f" (piece {number} of {len(starts)})", weight.slice(axis, start, start + step)
        name = weight.view.variables[0].name + label
        piece = graph.lazy_constant(source.shape, source.dtype, partial(evaluate, source), name)
        with graph.attributed(None), graph.scope(whole.name + label, whole.type):
            results.append(run(piece))
    return concatenate(results, result_axis)


def total_over_parts(term: Tensor, weight: Tensor | None = None, total: Tensor | None = None) -> Tensor:
    """The sum of `term * weight` over all micro-batches and replicas. It is complete after the last such sum."""
    graph = term.graph
    total = total or graph.variable(term.shape, compute_type(term.dtype), full_precision=True)
    graph.totals += total.view.variables
    weight, dtype = weight or graph.full((), 1), total.dtype
    return map(lambda t, x, w: t + expr.cast(x, dtype) * expr.cast(w, dtype), total, term, weight, out=total)
