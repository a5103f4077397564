"""Finding the largest and smallest elements along an axis."""

import math

from ipusim.dtypes import INT64, device_bytes, extremes, is_float
from ipusim.errors import Error
from ipusim.graph.tensor import Tensor, concatenate, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.lines import Sort
from ipusim.layout.mappings import ceil_div
from ipusim.ops.constants import iota
from ipusim.ops.elementwise import map, single
from ipusim.ops.indexing import as_rows, from_rows
from ipusim.ops.lines import in_pieces, launch_lines, piece_length
from ipusim.ops.planning import Limits
from ipusim.ops.primitive import Gradients, composite, gradient_of, is_wide, primitive
from ipusim.ops.reductions import reduce
from ipusim.ops.registry import Node, operator
from ipusim.ops.scatter import scatter_rows

#: Values, and where each stood in its line at the start.
Pair = tuple[Tensor, Tensor]

# A round of selection keeps one element in this many.
_FAN_IN = 4
# A network of merges has so many stages that it only pays for a line of more pieces than this.
_FEW_PIECES = 8


@composite
def arg_extreme(x: Tensor, operation: str, axis: int, *, last: bool = False) -> Tensor:
    """Where the max or min stands along an axis, which is kept. As in NumPy, a NaN wins."""
    size = x.shape[normal_axis(axis, x.ndim)]
    if not size:
        raise Error(f"axis {axis} of {x.shape} has no elements to choose from")
    best, positions = reduce(x, operation, axis, keepdims=True, wide=True), iota(x.graph, x.shape, axis)
    found = map(lambda x, best, at: expr.where((x == best) | (x != x), at, -1 if last else size), x, best, positions)
    return reduce(found, "max" if last else "min", axis, keepdims=True)


@operator("ArgMax", "ArgMin")
def _arg_extreme(node: Node, x: Tensor) -> Tensor:
    y = arg_extreme(x, node.type[3:].lower(), node["axis"], last=bool(node.get("select_last_index")))
    return y if node["keepdims"] else y.squeeze(node["axis"])


@operator("Hardmax")
def _hardmax(node: Node, x: Tensor) -> Tensor:
    axis = normal_axis(node["axis"], x.ndim)
    if not x.size:
        return x
    lines = x if node.opset >= 13 else x.reshape(*x.shape[:axis], -1)
    positions, best = iota(node.graph, lines.shape, axis), arg_extreme(lines, "max", axis)
    return map(lambda at, best: expr.cast(at == best, x.dtype), positions, best).reshape(x.shape)


@primitive
def sort_rows(x: Tensor, keep: int, *, descending: bool) -> tuple[Tensor, Tensor]:
    """The first `keep` elements of each row in sorted order, and their positions. The sort is stable.

    Tiles choose the best of their pieces of a long row in rounds, and a network of merges sorts what stays long.
    """
    graph, (rows, size) = x.graph, x.shape
    if not rows * keep:
        return graph.variable((rows, keep), x.dtype), graph.variable((rows, keep), INT64)
    lowest, highest = extremes(x.dtype)
    fillers = lowest if descending else math.nan if is_float(x.dtype) else highest, size
    longest = max(Limits.of(graph).temporary_bytes // (2 * (device_bytes(x.view.storage) + device_bytes(INT64))), 2)

    def cut(pair: Pair, pieces: int, length: int) -> Pair:
        return in_pieces(pair[0], pieces, length, fillers[0]), in_pieces(pair[1], pieces, length, fillers[1])

    pair = x, iota(graph, x.shape, 1)
    while 2 * keep <= (length := min(max(piece_length(pair[0]), _FAN_IN * keep), longest)) <= pair[0].shape[1] // 2:
        values, positions = _sorted(cut(pair, ceil_div(pair[0].shape[1], length), length), Sort(keep, descending))
        pair = values.reshape(rows, -1), positions.reshape(rows, -1)
    left, length = pair[0].shape[1], piece_length(pair[0])
    if left <= min(_FEW_PIECES * length, longest):
        return _sorted(pair, Sort(keep, descending))
    pieces = 1 << (ceil_div(left, min(length, longest // 2)) - 1).bit_length()
    values, positions = _merged(cut(pair, pieces, ceil_div(left, pieces)), pieces, descending=descending)
    values, positions = values.reshape(rows, -1)[:, :keep], positions.reshape(rows, -1)[:, :keep]
    return map(lambda x: x, values), map(lambda x: x, positions)


def _sorted(pair: Pair, kernel: Sort) -> Pair:
    values, positions = (x.graph.variable((x.shape[0], kernel.keep), x.dtype) for x in pair)
    launch_lines("merge" if kernel.merges else "sort", kernel, pair, (values, positions))
    return values, positions


def _merged(pair: Pair, pieces: int, *, descending: bool) -> Pair:
    """Sorts each run of `pieces` rows by a bitonic network, whose comparators merge two rows and split the result."""
    length = pair[0].shape[1]

    def partners(x: Tensor, distance: int, *, mirrored: bool) -> Tensor:
        x = x.reshape(-1, 2, distance, length)
        x = concatenate([x[:, :1], x[:, 1:, ::-1]], 1) if mirrored else x
        return x.transpose(0, 2, 1, 3).reshape(-1, 2 * length)

    pair = _sorted(pair, Sort(length, descending))
    for stage in range(pieces.bit_length() - 1):
        for level in range(stage, -1, -1):
            values, positions = (partners(x, 1 << level, mirrored=level == stage) for x in pair)
            pair = _sorted((values, positions), Sort(2 * length, descending, merges=True))
            values, positions = (x.reshape(-1, 1 << level, 2, length).transpose(0, 2, 1, 3) for x in pair)
            pair = values, positions
    return pair


@gradient_of(sort_rows)
def _sort_gradient(incoming: Pair, results: Pair, x: Tensor, keep: int, *, descending: bool) -> Gradients:
    nothing = x.graph.full((*x.shape, 1), 0, x.dtype)
    return [lambda: scatter_rows(nothing, results[1], incoming[0][..., None], "sum", wide=is_wide(x))[..., 0]]


@composite
def top_k(x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, in order, and their indices. Ties keep their order."""
    axis = normal_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise Error(f"k is {k}, but must be in [0, {x.shape[axis]}] for axis {axis} of {x.shape}")
    values, indices = sort_rows(as_rows(x, axis), k, descending=largest)
    return from_rows(values, x.shape, axis), from_rows(indices, x.shape, axis)


@operator("TopK")
def _top_k(node: Node, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count = node["k"] if k is None else int(node.value(single(k, "K")))
    return top_k(x, count, node["axis"], largest=bool(node.get("largest", 1)))
