"""Reading a field between its pixels, at coordinates that are known only at run time."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ipusim.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, Shape, compute_type, extremes, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.lookup import lookup
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator

_TERMS_PER_MAP = 16
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_GRID_CUBIC_A = -0.75


def blend_type(dtype: DType) -> DType:
    """The floats in which elements are interpolated."""
    if dtype == BOOL:
        raise Error("bool elements cannot be interpolated; use the mode nearest")
    return compute_type(dtype) if is_float(dtype) else FLOAT32 if dtype.itemsize < FLOAT32.itemsize else FLOAT64


def clipped(x: Expr, low: float, high: float) -> Expr:
    return expr.minimum(expr.maximum(x, low), high)


def _stored(total: Expr, dtype: DType) -> Expr:
    """Integers are rounded, and saturate."""
    if is_float(dtype):
        return expr.cast(total, dtype)
    low, high = extremes(dtype)
    return expr.where(total >= high, high, expr.cast(expr.maximum(expr.rint(total), low), dtype))


def weighted_sum(values: Tensor, weights: Tensor, dtype: DType) -> Tensor:
    """Sums the products along the first axis."""
    count = values.shape[0]
    if count > _TERMS_PER_MAP:
        total = reduce(map(lambda x, weight: x * weight, values, weights, wide=True), "sum", 0, wide=True)
        return map(lambda total: _stored(total, dtype), total)

    def blend(*operands: Expr) -> Expr:
        first, *rest = (x * weight for x, weight in zip(operands[:count], operands[count:], strict=True))
        return _stored(sum(rest, first), dtype)

    return map(blend, *(each[term] for each in (values, weights) for term in range(count)))


def pixel_rows(x: Tensor) -> Tensor:
    """(batch, channel, *field) as a table (batch, pixel, channel), with a last row of zeros for all that is outside."""
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).transpose(0, 2, 1).pad([(0, 0), (0, 1), (0, 0)])


@dataclass(frozen=True)
class Neighbours:
    """The pixels around points. There is a tensor of coordinates, in pixels, for each axis of the field."""

    field: Shape
    coordinates: Sequence[Tensor]
    mode: str = "linear"
    #: Brings a pixel's position back onto an axis of this size. What it leaves outside reads zero.
    bring_back: Callable[[Expr, int], Expr] = lambda position, size: position

    def rows(self) -> Tensor:
        """(neighbour, *points): the rows of `pixel_rows`."""

        def row(points: Sequence[Expr], offsets: Sequence[Expr]) -> Expr:
            total, is_inside = expr.literal(0, INT64), expr.literal(True, BOOL)
            for point, offset, size in zip(points, offsets, self.field, strict=True):
                position = self.bring_back(
                    expr.rint(point) if self.mode == "nearest" else expr.floor(point) + offset, size
                )
                is_inside &= (position >= 0) & (position < size)
                total = total * size + expr.cast(expr.where(is_inside, position, 0), INT64)
            return expr.where(is_inside, total, math.prod(self.field))

        return self._for_each(row)

    def weights(self, dtype: DType) -> Tensor:
        """(neighbour, *points)."""

        def along(point: Expr, offset: Expr) -> Expr:
            # With abs, the gradient would be zero at a pixel's centre.
            past = point - expr.floor(point) - offset
            d, a = expr.where(offset > 0, -past, past), _GRID_CUBIC_A
            if self.mode == "linear":
                return 1 - d
            return expr.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)

        def weight(points: Sequence[Expr], offsets: Sequence[Expr]) -> Expr:
            factors = (along(point, offset) for point, offset in zip(points, offsets, strict=True))
            return expr.cast(functools.reduce(lambda a, b: a * b, factors), dtype)

        return self._for_each(weight)

    def _for_each(self, function: Callable[[Sequence[Expr], Sequence[Expr]], Expr]) -> Tensor:
        rank, taps, first = len(self.field), _TAPS[self.mode], self.coordinates[0]
        steps = [iota(first.graph, (taps,) * rank + (1,) * first.ndim, axis) for axis in range(rank)]
        found = map(
            lambda *each: function(each[:rank], [step - (taps - 1) // 2 for step in each[rank:]]),
            *self.coordinates,
            *steps,
        )
        return found.reshape(taps**rank, *found.shape[rank:])


def sample(x: Tensor, neighbours: Neighbours) -> Tensor:
    """x (batch, channel, *field) at points (batch, point) gives (batch, channel, point)."""
    rows = neighbours.rows()
    count, batch, points = rows.shape
    found = lookup(pixel_rows(x), rows.transpose(1, 0, 2).reshape(batch, count * points))
    values = found.reshape(batch, count, points, x.shape[1]).transpose(1, 0, 3, 2)
    if neighbours.mode == "nearest":
        return values[0]
    return weighted_sum(values, neighbours.weights(blend_type(x.dtype))[:, :, None], x.dtype)


def _reflected(position: Expr, size: int, *, is_aligned: bool) -> Expr:
    """The mirrors stand on the centres of the outer pixels, or else on their edges."""
    period = max(2 * (size - is_aligned), 1)
    position -= expr.floor(position / period) * period
    return expr.minimum(position, period - (not is_aligned) - position)


@operator("GridSample")
def _grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    field, is_aligned = x.shape[2:], bool(node["align_corners"])
    if not field or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(field)):
        raise Error(f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}")
    new, old = ("linear", "cubic"), ("bilinear", "bicubic")
    modes, others = (new, old) if node.opset >= 20 else (old, new)
    mode, outside = (
        node.choice("mode", *modes, "nearest", synonyms=dict(zip(others, modes, strict=True))).removeprefix("bi"),
        node.choice("padding_mode", "zeros", "border", "reflection"),
    )

    def in_pixels(size: int, point: Expr) -> Expr:
        point = (point + 1) / 2 * (size - 1) if is_aligned else ((point + 1) * size - 1) / 2
        # Further out than a window's width all points read the same, and an infinite one would have no weights.
        return point if outside == "reflection" else clipped(point, -_TAPS[mode], size + _TAPS[mode])

    def bring_back(position: Expr, size: int) -> Expr:
        if outside == "reflection":
            return _reflected(position, size, is_aligned=is_aligned)
        return clipped(position, 0, size - 1) if outside == "border" else position

    points = grid.reshape(grid.shape[0], math.prod(grid.shape[1:-1]), len(field))
    coordinates = [
        map(functools.partial(in_pixels, size), points[..., -1 - axis], wide=True) for axis, size in enumerate(field)
    ]
    return sample(x, Neighbours(field, coordinates, mode, bring_back)).reshape(x.shape[:2] + grid.shape[1:-1])


@operator("AffineGrid")
def _affine_grid(node: Node, theta: Tensor, size: Tensor) -> Tensor:
    sizes = node.required_ints("size", size)
    rank = len(sizes) - 2
    if rank not in (2, 3) or theta.shape != (sizes[0], rank, rank + 1) or min(sizes) < 0:
        raise Error(f"theta of shape {theta.shape} does not suit the size {sizes}, or that is not of 2-D or 3-D images")
    shape, is_aligned = (sizes[0], *sizes[2:], rank), bool(node["align_corners"])

    def transform(*operands: Expr) -> Expr:
        total = operands[-1]
        for position, length, factor in zip(operands[:rank], sizes[:1:-1], operands[rank:-1], strict=True):
            total += (
                expr.cast(2 * position + 1 - length, compute_type(theta.dtype)) / max(length - is_aligned, 1) * factor
            )
        return expr.cast(total, theta.dtype)

    positions = (iota(node.graph, shape, axis) for axis in range(rank, 0, -1))
    factors = (theta[..., column].unsqueeze(range(1, rank + 1)) for column in range(rank + 1))
    return map(transform, *positions, *factors, wide=theta.dtype == FLOAT32)
