"""Operators that keep some elements, so that the shape of their result depends on values."""

from ipusim.dtypes import INT64, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.boxes import strides_of
from ipusim.ops.emitting.lines import as_rows
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import gather, lookup, scatter_rows
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.scan import scan
from ipusim.ops.primitives.sort import top_k
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator


def positions_of(node: Node, flags: Tensor) -> Tensor:
    """Where a vector of flags is true, in order. The host reads how often that is."""
    ones = cast(flags, INT64)
    return top_k(ones, node.count(reduce(ones, "sum", 0), flags.size) if flags.size else 0)[1]


@operator("NonZero")
def _non_zero(node: Node, x: Tensor) -> Tensor:
    flat = positions_of(node, map(lambda x: x != expr.literal(0, x.dtype), x).flatten())
    if not x.ndim or not flat.size:
        return node.graph.full((x.ndim, flat.size), 0, INT64)
    strides, sizes = (node.graph.constant(each, INT64)[:, None] for each in (strides_of(x.shape), x.shape))
    return map(lambda flat, stride, size: flat / stride % size, flat, strides, sizes) if x.ndim > 1 else flat[None]


@operator("Compress")
def _compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    x, axis = (x, normal_axis(node["axis"], x.ndim)) if "axis" in node.attributes else (x.flatten(), 0)
    if condition.ndim != 1:
        raise Error(f"the condition must be a vector, but has the shape {condition.shape}")
    positions = positions_of(node, condition)
    if condition.size > x.shape[axis] and positions.size:
        positions = checked(positions, "a position at which the condition holds", 0, x.shape[axis] - 1)
    return gather(x, positions, axis)


@operator("Unique")
def _unique(node: Node, x: Tensor) -> list[Tensor]:
    x, axis = (x, normal_axis(node["axis"], x.ndim)) if "axis" in node.attributes else (x.flatten(), 0)
    graph, size = node.graph, x.shape[axis]
    if not size:
        return [x, *[graph.full((0,), 0, INT64)] * 3]
    order, is_first, inverse = (each[0] for each in _grouped(_keys(as_rows(x, axis))))
    starts = positions_of(node, is_first)
    firsts = gather(order, starts)
    counts = map(lambda start, stop: stop - start, starts, starts[1:].pad([(0, 1)], size))
    if not node["sorted"]:
        firsts, moved = top_k(firsts, firsts.size, largest=False)
        places = _scattered(iota(graph, (1, moved.size), 1), moved[None])
        counts, inverse = gather(counts, moved), lookup(places[..., None], inverse[None]).flatten()
    return [gather(x, firsts, axis), firsts, inverse, counts]


def _keys(rows: Tensor) -> Tensor:
    """One row that is ordered as the columns are. The ranks of pairs of rows are joined, until one is left."""
    size = rows.shape[1]
    if not rows.shape[0]:
        return rows.graph.full((1, size), 0, INT64)
    rows = cast(rows, INT64) if rows.dtype.kind == "b" else rows
    while rows.shape[0] > 1:
        ranks = _grouped(rows)[2].pad([(0, rows.shape[0] % 2), (0, 0)], 0)
        rows = map(lambda high, low: high * size + low, ranks[::2], ranks[1::2])
    return rows


def _grouped(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: the order that sorts it, where a new value starts in that, and each element's value's rank."""

    def differ(a: Expr, b: Expr) -> Expr:
        """All NaNs are one value."""
        return (a != b) & ((a == a) | (b == b)) if is_float(a.dtype) else a != b

    values, order = top_k(rows, rows.shape[1], largest=False)
    is_new = map(differ, values[:, 1:], values[:, :-1])
    ranks = scan(cast(is_new, INT64).pad([(0, 0), (1, 0)], 0), "sum", 1)
    return order, concatenate([rows.graph.full((rows.shape[0], 1), True, bool), is_new], 1), _scattered(ranks, order)


def _scattered(values: Tensor, places: Tensor) -> Tensor:
    """Each row's integers, moved to their places, which all differ."""
    nothing = values.graph.full((*values.shape, 1), 0, INT64)
    return scatter_rows(nothing, places, values[..., None], "sum")[..., 0]
