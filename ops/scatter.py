"""Writing by indices that are known only at run time. It mirrors a lookup, and each is the other's gradient."""

import numpy as np

from ipusim.dtypes import INT64, DType, Shape, compute_type, device_bytes, is_float
from ipusim.errors import Error
from ipusim.graph.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.kernels.gather import Scatter, scatter_cycles
from ipusim.kernels.reduce import identity
from ipusim.kernels.vertices import Vertices
from ipusim.layout.mappings import blocked, ceil_div
from ipusim.layout.memo import memo
from ipusim.ops.constants import iota
from ipusim.ops.elementwise import cast, map
from ipusim.ops.indexing import lookup
from ipusim.ops.planning import Limits, best_split, combining, exchange_cycles, splits
from ipusim.ops.primitive import Gradients, gradient_of, is_wide, launch, primitive
from ipusim.ops.staging import combine_into


@primitive
def scatter_rows(table: Tensor, indices: Tensor, updates: Tensor, operation: str, *, wide: bool = False) -> Tensor:
    """table (outer, row, inner), with updates (outer, index, inner) applied at indices (outer or 1, index).

    `operation` is sum, product, max, min, or replace, for which the last of equal indices wins.
    """
    graph, (outer, rows, inner), count = table.graph, table.shape, indices.shape[1]
    if not updates.size:
        return map(lambda x: x, table, wide=wide)
    if not rows:
        raise Error("cannot index an axis of size 0")
    shared, replaces = indices.shape[0] == 1, operation == "replace"
    sizes, limits = (count, outer, rows, inner), Limits.of(graph)
    part_indices, *block = _plan(sizes, updates.view.storage, limits, shared_indices=shared, replaces=replaces)
    shape = (ceil_div(count, part_indices), *table.shape)
    if replaces and shape[0] > 1:
        last = _last_updates(indices, rows)
        found = lookup(updates, last)
        return map(lambda old, new, last: expr.where(last < 0, old, new), table, found, last[..., None], wide=wide)
    # The gradient finds an extreme by its value, so that must not be rounded.
    wide = wide or (operation in ("max", "min") and (is_wide(table) or is_wide(updates)))
    result = graph.variable(table.shape, compute_type(table.dtype) if wide else table.dtype, full_precision=wide)
    boxes = blocked(shape, (1, *block), (1, 2, 3, 0))
    if shape[0] == 1:
        start, out = table[None], result[None]
        graph.mappings.suggest(start.view, boxes)
    else:
        start = table[None].pad([(0, shape[0] - 1), *[(0, 0)] * 3], identity(operation, table.dtype))
        out = graph.variable(shape, compute_type(table.dtype), f"{graph.scope_name} partials", full_precision=True)
    kernel = Scatter(operation, rows, part_indices, shared)
    launch(graph, "scatter", Vertices(kernel, shape, boxes, (start.view, indices.view, updates.view), (out.view,)))
    if shape[0] > 1:
        combine_into(result, out, operation)
    return result


@memo
def _plan(sizes: Shape, dtype: DType, limits: Limits, *, shared_indices: bool, replaces: bool) -> Shape:
    """A tile's block: the indices, the outer axis, the table's rows and the inner axis."""
    target, size = limits.target, device_bytes(dtype)
    lengths, parts = splits(sizes, target.tiles, [1] * len(sizes))
    indices, outer, rows, inner = lengths
    table_bytes = outer * rows * inner * size
    index_bytes = indices * (1 if shared_indices else outer) * device_bytes(INT64)
    received_bytes = table_bytes + index_bytes + outer * indices * inner * float(size)
    combine_cycles, combine_bytes = combining(target, table_bytes.astype(float), parts[0])
    cycles = exchange_cycles(target, received_bytes) + scatter_cycles(
        target, table_bytes, outer * indices, inner * size
    )
    # Replacements have no partials to combine. In parts they take a scatter, a lookup and a map.
    cycles = (cycles + combine_cycles) * np.where(replaces & (parts[0] > 1), 3, 1)
    return best_split(limits, lengths, parts, cycles, received_bytes + combine_bytes)


def _last_updates(indices: Tensor, rows: int) -> Tensor:
    """For each row, the position of the last index that names it, or -1."""
    graph = indices.graph
    nothing, positions = graph.full((indices.shape[0], rows, 1), -1, INT64), iota(graph, indices.shape, 1, INT64)
    return scatter_rows(nothing, indices, positions[..., None], "max")[..., 0]


@gradient_of(lookup)
def _lookup_gradient(dy: Tensor, y: Tensor, table: Tensor, indices: Tensor) -> Gradients:
    nothing = y.graph.full(table.shape, 0, table.dtype)
    return [lambda: scatter_rows(nothing, indices, dy, "sum", wide=is_wide(table)), None]


@gradient_of(scatter_rows)
def _scatter_gradient(
    dy: Tensor, y: Tensor, table: Tensor, indices: Tensor, updates: Tensor, operation: str, **_: bool
) -> Gradients:
    graph = y.graph

    def beside_updates(x: Tensor) -> Tensor:
        return lookup(x, indices)

    def narrowed(function: ExprFunction, *operands: Tensor) -> Tensor:
        return map(lambda *each: expr.cast(function(*each), table.dtype), *operands)

    def of_replacements() -> Tensor:
        last = beside_updates(_last_updates(indices, table.shape[1])[..., None])
        positions = iota(graph, last.shape, 1, INT64)
        return narrowed(lambda dy, last, own: expr.where(last == own, dy, 0), beside_updates(dy), last, positions)

    def count(in_table: Tensor, in_updates: Tensor) -> Tensor:
        first, rest = (map(lambda flag: expr.cast(flag, INT64), each) for each in (in_table, in_updates))
        return scatter_rows(first, indices, rest, "sum")

    def of_extreme(x: Tensor, *, is_update: bool) -> Tensor:
        """Elements that tie share the gradient equally."""
        ties = count(map(lambda x, y: x == y, table, y), map(lambda x, y: x == y, updates, beside_updates(y)))
        operands = [beside_updates(each) if is_update else each for each in (y, dy, ties)]
        return narrowed(lambda x, y, dy, ties: expr.where(x == y, dy / ties, 0), x, *operands)

    def of_product(x: Tensor, *, is_update: bool) -> Tensor:
        """The product of the other factors, without dividing by a zero."""
        first, others = (map(lambda x: expr.where(x == 0, 1, x), each) for each in (table, updates))
        rest = scatter_rows(first, indices, others, "product")
        zeros = count(*(map(lambda x: x == 0, each) for each in (table, updates)))
        return narrowed(
            lambda x, dy, rest, zeros: (
                dy * expr.where(zeros == 0, rest / x, expr.where((zeros == 1) & (x == 0), rest, 0))
            ),
            x,
            *(beside_updates(each) if is_update else each for each in (dy, rest, zeros)),
        )

    if operation == "sum":
        return [lambda: cast(dy, table.dtype), None, lambda: cast(beside_updates(dy), table.dtype)]
    if operation == "replace":
        nothing = graph.full(updates.shape, 0, dy.dtype)
        return [lambda: cast(scatter_rows(dy, indices, nothing, "replace"), table.dtype), None, of_replacements]
    rule = of_product if operation == "product" else of_extreme
    return [lambda: rule(table, is_update=False), None, lambda: rule(updates, is_update=True)]


def scatter_mean(table: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The mean of each element and its updates. Terms are divided before they are added, so no sum overflows."""
    graph, dtype = table.graph, table.dtype
    if dtype == np.bool_:
        raise Error("the mean reduction does not take bool elements")
    ones = (graph.full((indices.shape[0], size, 1), 1, INT64) for size in (table.shape[1], indices.shape[1]))
    counts = scatter_rows(next(ones), indices, next(ones), "sum")
    pairs = (table, counts), (updates, lookup(counts, indices))

    def total(term: ExprFunction) -> Tensor:
        first, rest = (map(term, *pair, wide=True) for pair in pairs)
        return scatter_rows(first, indices, rest, "sum", wide=True)

    if is_float(dtype):
        return cast(total(lambda x, count: x / count), dtype)
    long = dtype if dtype == np.uint64 else INT64

    def floored(quotients: Expr, remainders: Expr, count: Expr) -> Expr:
        count = expr.cast(count, long)
        return expr.cast(quotients + (remainders - remainders % count) / count, dtype)

    quotients = total(lambda x, count: expr.cast(x, long) / expr.cast(count, long))
    return map(
        floored, quotients, total(lambda x, count: expr.fmod(expr.cast(x, long), expr.cast(count, long))), counts
    )
