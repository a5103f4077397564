"""The primitives that slide a window along every axis of a tensor, and their gradients."""

import math

import numpy as np

from ipusim.dtypes import Shape, compute_type
from ipusim.graph.tensor import Tensor
from ipusim.kernels.reduce import identity
from ipusim.kernels.vertices import Vertices
from ipusim.kernels.window import FindTap, Sliding, Spread, Window, count_taps
from ipusim.layout.mappings import blocked, ceil_div
from ipusim.ops.elementwise import cast
from ipusim.ops.planning import Limits, plan_window
from ipusim.ops.primitive import Gradients, gradient_of, is_wide, launch, primitive
from ipusim.ops.sliding import Padding, framed, output_field


@primitive
def slide(x: Tensor, operation: str, sliding: tuple[Sliding, ...], padding: Padding, *, wide: bool = False) -> Tensor:
    """Reduces each window. Padding counts for nothing."""
    x = x.pad(padding, identity(operation, x.dtype))
    graph, shape = x.graph, output_field(x.shape, sliding)
    y = graph.variable(shape, compute_type(x.dtype) if wide else x.dtype, full_precision=wide or is_wide(x))
    if y.size:
        boxes = blocked(shape, plan_window(shape, sliding, x.view.storage, Limits.of(graph)))
        launch(graph, "window", Vertices(Window(operation, sliding), shape, boxes, (x.view,), (y.view,)))
    return y


@primitive
def find_taps(x: Tensor, extremes: Tensor, sliding: tuple[Sliding, ...], padding: Padding) -> Tensor:
    """For each window, the row-major number of the first tap that holds its extreme; -1 if all are padding."""
    graph, shape = x.graph, extremes.shape
    real = tuple((before, before + size) for (before, _), size in zip(padding, x.shape, strict=True))
    taps = graph.variable(shape, np.min_scalar_type(-count_taps(sliding) - 1))
    if taps.size:
        boxes = blocked(shape, plan_window(shape, sliding, x.view.storage, Limits.of(graph)))
        inputs = (x.pad(padding).view, extremes.view)
        launch(graph, "find extremes", Vertices(FindTap(sliding, real), shape, boxes, inputs, (taps.view,)))
    return taps


@primitive
def spread(values: Tensor, taps: Tensor | None, sliding: tuple[Sliding, ...], cells: Shape, *, wide: bool) -> Tensor:
    """Adds each window's value to all its taps, or to the one given, over so many strides along each axis."""
    graph, strides = values.graph, tuple(axis.stride for axis in sliding)
    y = graph.variable(
        [count * stride for count, stride in zip(cells, strides, strict=True)], values.dtype, full_precision=wide
    )
    overlaps = tuple(Sliding(axis.overlap) for axis in sliding)
    lengths = plan_window(cells, overlaps, values.view.storage, Limits.of(graph), math.prod(strides))
    shape, block = (tuple(n for pair in zip(each, strides, strict=True) for n in pair) for each in (cells, lengths))
    kernel, inputs = Spread(sliding, taps is not None), tuple(each.view for each in (values, taps) if each)
    launch(graph, "spread windows", Vertices(kernel, shape, blocked(shape, block), inputs, (y.reshape(shape).view,)))
    return y


@gradient_of(slide)
def _slide_gradient(
    dy: Tensor, y: Tensor, x: Tensor, operation: str, sliding: tuple[Sliding, ...], padding: Padding, **_: bool
) -> Gradients:
    def gradient() -> Tensor:
        """Of elements that tie, the first takes all."""
        values, taps = dy, None if operation == "sum" else find_taps(x, y, sliding, padding)
        cells, kept = [], []
        for axis, (window, (before, _), size) in enumerate(zip(sliding, padding, x.shape, strict=True)):
            first, skip = divmod(before, window.stride)
            cells.append(ceil_div(skip + size, window.stride))
            kept.append(slice(skip, skip + size))
            reaching = first - window.overlap + 1, first + cells[-1]
            values, taps = framed(values, axis, *reaching), taps and framed(taps, axis, *reaching)
        return cast(spread(values, taps, sliding, tuple(cells), wide=is_wide(x))[tuple(kept)], x.dtype)

    return [gradient]
