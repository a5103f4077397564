"""The scan: running sums, products and logarithms of sums along an axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ipusim.dtypes import BOOL, INT64, compute_type, is_float
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Lane, Primitive, Result
from ipusim.ir.precision import storage_of
from ipusim.ir.tensor import Tensor, is_wide, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.kernels.lines import Accumulate
from ipusim.layout.mappings import ceil_div
from ipusim.ops.emitting.lines import as_rows, from_rows, in_segments, launch_lines, segment_length
from ipusim.ops.primitives.map import cast, map, map_to_type_of
from ipusim.ops.primitives.operation import Gradients, operation


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    """Equal infinities are not subtracted."""
    return expr.maximum(a, b) + expr.log1p(expr.exp(expr.where(a == b, 0, expr.minimum(a, b) - expr.maximum(a, b))))


# How two totals combine, and the total of nothing.
_OPERATIONS: dict[str, tuple[Callable[[Expr, Expr], Expr], float]] = {
    "sum": (lambda a, b: a + b, 0),
    "product": (lambda a, b: a * b, 1),
    "log_sum_exp": (_log_add_exp, -math.inf),
}


@dataclass(frozen=True)
class Scan(Primitive):
    """The running totals of each row."""

    operation: str
    wide: bool = field(repr=False)

    def results(self, x: Tensor) -> Result:
        return Result(x.shape, compute_type(x.dtype) if self.wide else x.dtype, self.wide)

    def lanes(self, x: Tensor) -> list[Lane]:
        return [(0, (0,))]

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        operation = self.operation

        def from_the_end(operation: str, term: ExprFunction, *operands: Tensor) -> Tensor:
            return scan_rows(map(term, *operands, wide=True)[:, ::-1], operation, wide=True)[:, ::-1]

        def of_product() -> Tensor:
            """A row's first zero has the gradient that a one in its place would have, and what follows has none."""
            zeros = scan_rows(map(lambda x: expr.cast(x == 0, INT64), x), "sum")
            ones = map(lambda x, zeros: expr.where((x == 0) & (zeros == 1), 1, x), x, zeros)
            plain, patched = (
                from_the_end("sum", lambda dy, y: dy * y, dy, each)
                for each in (y, scan_rows(ones, "product", wide=True))
            )
            return map_to_type_of(
                x,
                lambda x, zeros, plain, patched: expr.where(
                    zeros == 0, plain / x, expr.where((x == 0) & (zeros == 1), patched, 0)
                ),
                *(x, zeros, plain, patched),
            )

        def of_log_sum_exp() -> Tensor:
            """The sum of dy exp(x - y) over what follows, kept in logarithms: its positive and negative terms apart."""
            is_exact = storage_of(y.dtype, y.graph.options, wide=is_wide(y)) == compute_type(y.dtype)
            exact = y if is_exact else scan_rows(x, operation, wide=True)

            def total(sign: int) -> Tensor:
                def term(dy: Expr, y: Expr) -> Expr:
                    return expr.where((sign * dy <= 0) | (y == -math.inf), -math.inf, expr.log(sign * dy) - y)

                return from_the_end(operation, term, dy, exact)

            return map_to_type_of(x, lambda x, up, down: expr.exp(x + up) - expr.exp(x + down), x, total(1), total(-1))

        def of_sum() -> Tensor:
            return cast(scan_rows(dy[:, ::-1], "sum", wide=is_wide(x)), x.dtype)[:, ::-1]

        return [{"sum": of_sum, "product": of_product, "log_sum_exp": of_log_sum_exp}[operation]]

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> Tensor | None:
        """Segments of a long row are scanned apart, and then given the totals before them."""
        (rows, size), (combine, nothing) = x.shape, _OPERATIONS[self.operation]
        if not x.size:
            return None
        if size <= 2 * (length := segment_length(graph, x)):
            launch_lines(graph, "scan", Accumulate(self.operation), [x], [y])
            return None
        count = ceil_div(size, length)
        own = scan_rows(in_segments(x, count, length, nothing), self.operation, wide=True).reshape(rows, count, length)
        before = scan_rows(own[:, :-1, -1], self.operation, wide=True).pad([(0, 0), (1, 0)], nothing)
        terms = (each.reshape(rows, -1)[:, :size] for each in (own, before[..., None].broadcast_to(own.shape)))
        return map(lambda own, before: expr.cast(combine(before, own), y.dtype), *terms, wide=self.wide)


def scan_rows(x: Tensor, operation: str, *, wide: bool = False) -> Tensor:
    return x.graph.apply(Scan(operation, wide), x)[0]


@operation
def scan(x: Tensor, operation: str, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running sum, product or log_sum_exp along an axis. An `exclusive` total leaves its own element out."""
    if operation not in _OPERATIONS:
        raise Error(f"a scan is one of {', '.join(_OPERATIONS)}, not {operation!r}")
    if x.dtype == BOOL or (operation == "log_sum_exp" and not is_float(x.dtype)):
        raise Error(f"the {operation} scan does not take {x.dtype} elements; cast them first")
    axis, step = normal_axis(axis, x.ndim), -1 if reverse else 1
    rows = as_rows(x, axis)[:, ::step]
    if exclusive:
        rows = rows.pad([(0, 0), (1, 0)], _OPERATIONS[operation][1])[:, :-1]
    return from_rows(scan_rows(rows, operation)[:, ::step], x.shape, axis)
