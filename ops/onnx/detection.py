"""The operators of object detectors: pooling over regions that are known only at run time."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ipusim.dtypes import INT64, Shape, compute_type
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.onnx.sampling import Neighbours, clipped, pixel_rows
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.primitives.map import cast, map, zeros
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.sliding import per_axis
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator

# Adaptive samples are more than half a pixel apart, so at most four are within a pixel's reach. One more is tried on
# either side, against rounding.
_SAMPLES_NEAR_A_PIXEL = 6


def _check_regions(x: Tensor, rois: Tensor, columns: int) -> None:
    if x.ndim != 4 or 0 in x.shape[2:] or rois.shape[1:] != (columns,):
        raise Error(f"the input must be 2-D images and rois (region, {columns}), not {x.shape} and {rois.shape}")


def _in_image(point: Expr, size: int) -> Expr:
    """A point up to a pixel outside moves to the edge. One further out moves to where all its neighbours are zero."""
    return expr.where((point >= -1) & (point <= size), clipped(point, 0, size - 1), -2)


@dataclass(frozen=True)
class _Bins:
    """RoiAlign's bins. Axis 0 is the height."""

    rois: Tensor
    counts: Shape
    scale: float
    is_shifted: bool

    def map(self, function: Callable[..., Expr], axis: int, shape: Shape, bin_axis: int, *operands: Tensor) -> Tensor:
        """Applies a function to each bin's start and length along an axis, and to the operands."""

        def of_region(low: Expr, high: Expr, number: Expr, *rest: Expr) -> Expr:
            start, end = (each * self.scale - 0.5 * self.is_shifted for each in (low, high))
            length = (end - start if self.is_shifted else expr.maximum(end - start, 1)) / self.counts[axis]
            return function(start + number * length, length, *rest)

        ends = (self.rois[:, column - axis].unsqueeze(range(1, len(shape))) for column in (1, 3))
        return map(of_region, *ends, iota(self.rois.graph, shape, bin_axis), *operands, wide=True)


def _pixels(x: Tensor, images: Tensor, rows: Tensor) -> Tensor:
    """Rows (neighbour, region, ...) of each region's image give (neighbour, region, ..., channel)."""
    table, images = pixel_rows(x), images.unsqueeze(range(1, rows.ndim - 1))
    rows = map(lambda row, image: image * table.shape[1] + row, rows, images)
    return gather(table.reshape(math.prod(table.shape[:2]), x.shape[1]), rows)


def _align_by_samples(x: Tensor, images: Tensor, bins: _Bins, ratio: int, operation: str) -> Tensor:
    def coordinates(axis: int) -> Tensor:
        def place(start: Expr, length: Expr, step: Expr) -> Expr:
            return _in_image(start + (expr.cast(step, start.dtype) + 0.5) * length / ratio, x.shape[2 + axis])

        shape = (images.size, *((ratio, 1, bins.counts[0], 1) if axis == 0 else (1, ratio, 1, bins.counts[1])))
        return bins.map(place, axis, shape, 3 + axis, iota(x.graph, shape, 1 + axis))

    neighbours = Neighbours(x.shape[2:], [coordinates(0), coordinates(1)])
    values, weights = _pixels(x, images, neighbours.rows()), neighbours.weights(compute_type(x.dtype))[..., None]
    # In the mode max, ONNX takes the largest weighted neighbour of any sample, and not the largest sample.
    total = reduce(map(lambda value, weight: value * weight, values, weights), operation, (0, 2, 3), wide=True)
    return map(lambda total: expr.cast(total / ratio**2 if operation == "sum" else total, x.dtype), total).move_axis(
        3, 1
    )


def _align_adaptively(x: Tensor, images: Tensor, bins: _Bins) -> Tensor:
    """The number of samples depends on the region, but their mean is a product with a matrix along each axis."""
    (batch, channels, height, width), (rows, columns), regions = x.shape, bins.counts, images.size

    def shares(axis: int) -> Tensor:
        """(region, bin, pixel)."""
        size = x.shape[2 + axis]

        def share(start: Expr, length: Expr, pixel: Expr) -> Expr:
            samples, total = expr.ceil(length), expr.literal(0, start.dtype)
            gap = length / samples
            first = expr.maximum(expr.floor((pixel - 1 - start) / gap - 0.5), 0)
            for later in range(_SAMPLES_NEAR_A_PIXEL):
                distance = abs(_in_image(start + (first + (later + 0.5)) * gap, size) - pixel)
                total += expr.where((first + later < samples) & (distance < 1), 1 - distance, 0)
            return expr.where(samples > 0, total / samples, 0)

        shape = (regions, bins.counts[axis], size)
        return cast(bins.map(share, axis, shape, 1, iota(x.graph, shape, 2)), x.dtype)

    own = shares(0)[:, :, None], images.reshape(regions, 1, 1, 1), iota(x.graph, (batch, 1), 0)
    down = map(lambda share, image, each: expr.where(image == each, share, 0), *own).reshape(
        regions * rows, batch * height
    )
    strips = matmul(down, x.transpose(0, 2, 1, 3).reshape(batch * height, channels * width))
    y = matmul(strips.reshape(regions, rows * channels, width), shares(1).transpose(0, 2, 1))
    return y.reshape(regions, rows, channels, columns).transpose(0, 2, 1, 3)


@operator("RoiAlign")
def _roi_align(node: Node, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
    _check_regions(x, rois, 4)
    if images.shape != rois.shape[:1]:
        raise Error(f"batch_indices must have the shape {rois.shape[:1]}, not {images.shape}")
    counts = per_axis((node["output_height"], node["output_width"]), 2, "output_height and output_width")
    transform = node.opset >= 16 and node.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    bins = _Bins(rois, counts, node["spatial_scale"], transform == "half_pixel")
    images, is_max = checked(images, "a batch index", 0, x.shape[0] - 1), node.choice("mode", "avg", "max") == "max"
    if node["sampling_ratio"] > 0:
        return _align_by_samples(x, images, bins, node["sampling_ratio"], "max" if is_max else "sum")
    if is_max:
        raise Error("with the mode max, sampling_ratio must be above 0: the number of samples would depend on the data")
    return _align_adaptively(x, images, bins)


def _doubling_maxima(x: Tensor, axis: int) -> Tensor:
    """The maxima of all runs of 1, 2, 4, ... along an axis, one length after another."""
    levels = [x]
    for level in range(x.shape[axis].bit_length() - 1):
        levels.append(map(expr.maximum, levels[-1].slice(axis, stop=-(2**level)), levels[-1].slice(axis, 2**level)))
    return concatenate(levels, axis)


def _covering_runs(size: int, count: int, scale: float, low: Expr, high: Expr, number: Expr, which: Expr) -> Expr:
    """Where `_doubling_maxima` has the first or the second of two runs that cover a bin; -1 if the bin is empty."""
    low, high = (expr.sign(each) * expr.floor(abs(each * scale) + 0.5) for each in (low, high))
    length = expr.maximum(high - low + 1, 1) / count
    start = clipped(expr.floor(number * length) + low, 0, size)
    stop = clipped(expr.ceil((number + 1) * length) + low, 0, size)
    place, before = expr.literal(-1, start.dtype), 0
    for run in (2**level for level in range(size.bit_length())):
        place = expr.where(stop - start >= run, before + expr.where(which == 0, start, stop - run), place)
        before += size - run + 1
    return place


@operator("MaxRoiPool")
def _max_roi_pool(node: Node, x: Tensor, rois: Tensor) -> Tensor:
    """A bin of any size is four overlapping rectangles whose sides are powers of two, and those are in a table."""
    _check_regions(x, rois, 5)
    counts, regions, places = per_axis(node["pooled_shape"], 2, "pooled_shape"), rois.shape[0], []
    if not regions * x.shape[1]:
        return zeros(x, (regions, x.shape[1], *counts))
    for axis, shape in enumerate([(regions, 2, 1, counts[0], 1), (regions, 1, 2, 1, counts[1])]):
        runs = functools.partial(_covering_runs, x.shape[2 + axis], counts[axis], node["spatial_scale"])
        ends = (rois[:, column - axis].reshape(regions, 1, 1, 1, 1) for column in (2, 4))
        places.append(map(runs, *ends, iota(x.graph, shape, 3 + axis), iota(x.graph, shape, 1 + axis), wide=True))
    maxima = _doubling_maxima(_doubling_maxima(x, 2), 3)
    images = checked(cast(rois[:, 0], INT64), "a batch index", 0, x.shape[0] - 1)
    values = _pixels(maxima, images, Neighbours(maxima.shape[2:], places, "nearest").rows())
    return reduce(values, "max", (0, 2, 3)).move_axis(3, 1)
