"""The window that slides along every axis of a tensor, and its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ipusim.dtypes import Shape, compute_type
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Lane, Primitive, Result
from ipusim.ir.tensor import Axes, Tensor, integers, is_wide
from ipusim.kernels import window as kernels
from ipusim.kernels.reduce import identity
from ipusim.kernels.vertices import Kernel, Vertices
from ipusim.kernels.window import Sliding, count_taps
from ipusim.layout.mappings import blocked, ceil_div
from ipusim.ops.primitives.map import cast
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.sliding import Padding, framed, output_field, padding_widths, sliding_windows
from ipusim.planning.grids import Limits
from ipusim.planning.simple import plan_window

_Widths = tuple[tuple[int, int], ...]

# A tile must hold all that a window spans. One of more elements than this is reduced along one axis at a time.
_LARGEST_WINDOW = 1024


@dataclass(frozen=True)
class Window(Primitive):
    """Reduces each window. Padding counts for nothing."""

    operation: str
    sliding: tuple[Sliding, ...]
    padding: _Widths
    wide: bool = field(repr=False)

    def results(self, x: Tensor) -> Result:
        shape = output_field(x.pad(self.padding).shape, self.sliding)
        return Result(shape, compute_type(x.dtype) if self.wide else x.dtype, self.wide or is_wide(x))

    def lanes(self, x: Tensor) -> list[Lane]:
        return [(axis, (axis,)) for axis in _untouched(self.sliding, self.padding)]

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        """Of elements that tie, the first takes all."""
        values, taps = dy, None if self.operation == "sum" else find_taps(x, y, self.sliding, self.padding)
        cells, kept = [], []
        for axis, (window, (before, _), size) in enumerate(zip(self.sliding, self.padding, x.shape, strict=True)):
            first, skip = divmod(before, window.stride)
            cells.append(ceil_div(skip + size, window.stride))
            kept.append(slice(skip, skip + size))
            reaching = first - window.overlap + 1, first + cells[-1]
            values, taps = framed(values, axis, *reaching), taps and framed(taps, axis, *reaching)
        covering = tuple(min(window.overlap, count or 1) for window, count in zip(self.sliding, y.shape, strict=True))
        primitive = Spread(self.sliding, tuple(cells), covering, is_wide(x))
        (spread,) = x.graph.apply(primitive, *filter(None, (values, taps)))
        return [cast(spread[tuple(kept)], x.dtype)]

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> None:
        x = x.pad(self.padding, identity(self.operation, x.dtype))
        _launch(graph, "window", kernels.Window(self.operation, self.sliding), self.sliding, y, x)


@dataclass(frozen=True)
class FindTaps(Primitive):
    """For each window, the row-major number of the first tap that holds its extreme; -1 if all are padding."""

    sliding: tuple[Sliding, ...]
    padding: _Widths

    def results(self, x: Tensor, extremes: Tensor) -> Result:
        return Result(extremes.shape, np.min_scalar_type(-count_taps(self.sliding) - 1))

    def lanes(self, x: Tensor, extremes: Tensor) -> list[Lane]:
        return [(axis, (axis, axis)) for axis in _untouched(self.sliding, self.padding)]

    def emit(self, graph: Graph, y: Tensor, x: Tensor, extremes: Tensor) -> None:
        real = tuple((before, before + size) for (before, _), size in zip(self.padding, x.shape, strict=True))
        _launch(
            graph, "find extremes", kernels.FindTap(self.sliding, real), self.sliding, y, x.pad(self.padding), extremes
        )


@dataclass(frozen=True)
class Spread(Primitive):
    """Adds each window's value to all its taps, or to the one given, over `cells` strides along each axis."""

    sliding: tuple[Sliding, ...]
    cells: Shape
    covering: Shape = field(repr=False)
    wide: bool = field(repr=False)

    def results(self, values: Tensor, *taps: Tensor) -> Result:
        shape = tuple(count * axis.stride for count, axis in zip(self.cells, self.sliding, strict=True))
        return Result(shape, values.dtype, self.wide)

    def emit(self, graph: Graph, y: Tensor, values: Tensor, *taps: Tensor) -> None:
        strides, overlaps = [axis.stride for axis in self.sliding], tuple(map(Sliding, self.covering))
        lengths = plan_window(self.cells, overlaps, values.view.storage, Limits.of(graph), math.prod(strides))
        shape, block = (
            tuple(n for pair in zip(each, strides, strict=True) for n in pair) for each in (self.cells, lengths)
        )
        kernel = kernels.Spread(self.sliding, self.covering, bool(taps))
        inputs = tuple(each.view for each in (values, *taps))
        graph.launch("spread windows", Vertices(kernel, shape, blocked(shape, block), inputs, (y.reshape(shape).view,)))


def _untouched(sliding: tuple[Sliding, ...], padding: _Widths) -> list[int]:
    return [axis for axis, window in enumerate(sliding) if window == Sliding() and not any(padding[axis])]


def _launch(graph: Graph, name: str, kernel: Kernel, sliding: tuple[Sliding, ...], y: Tensor, *inputs: Tensor) -> None:
    if y.size:
        boxes = blocked(y.shape, plan_window(y.shape, sliding, inputs[0].view.storage, Limits.of(graph)))
        graph.launch(name, Vertices(kernel, y.shape, boxes, tuple(x.view for x in inputs), (y.view,)))


def find_taps(x: Tensor, extremes: Tensor, sliding: Sequence[Sliding], padding: Padding) -> Tensor:
    return x.graph.apply(FindTaps(tuple(sliding), tuple(padding)), x, extremes)[0]


def over_all_axes(x: Tensor, sliding: Sequence[Sliding], padding: Padding) -> tuple[tuple[Sliding, ...], _Widths]:
    lead = x.ndim - len(sliding)
    return (Sliding(),) * lead + tuple(sliding), ((0, 0),) * lead + tuple((before, after) for before, after in padding)


def pool_last_axes(
    x: Tensor, operation: str, sliding: Sequence[Sliding], padding: Padding, *, wide: bool = False
) -> Tensor:
    """Windows over the last axes."""
    lead = x.ndim - len(sliding)
    is_global = x.shape[lead:] == tuple(axis.taps for axis in sliding) == tuple(axis.extent for axis in sliding)
    if is_global and not any(any(widths) for widths in padding):
        return reduce(x, operation, range(lead, x.ndim), keepdims=True, wide=wide)
    return _windows(x, operation, *over_all_axes(x, sliding, padding), wide=wide)


def _windows(x: Tensor, operation: str, sliding: tuple[Sliding, ...], padding: _Widths, *, wide: bool) -> Tensor:
    moving = [axis for axis, window in enumerate(sliding) if window.taps > 1]
    if len(moving) > 1 and math.prod(window.extent for window in sliding) > _LARGEST_WINDOW:
        # The last axis goes first, so that of elements that tie the first in row-major order still wins.
        last, still = moving[-1], x.ndim - moving[-1]
        along = over_all_axes(x, sliding[last:], padding[last:])
        lines = _windows(x, operation, *along, wide=wide or operation == "sum")
        y = _windows(
            lines, operation, sliding[:last] + (Sliding(),) * still, padding[:last] + ((0, 0),) * still, wide=wide
        )
        return y if wide else cast(y, x.dtype)
    return x.graph.apply(Window(operation, sliding, padding, wide), x)[0]


@operation
def pool(
    x: Tensor, operation: str, window: Shape, *, strides: Axes = 1, dilations: Axes = 1, padding: int | Padding = 0
) -> Tensor:
    """The "sum", "max" or "min" of each window over the last axes. Padding counts for nothing."""
    window = integers(window, "a window's sizes")
    if operation not in ("sum", "max", "min") or not 0 < len(window) <= x.ndim:
        raise Error(f"cannot take the {operation!r} of {window} windows of {x.shape}; pool takes a sum, max or min")
    sliding = sliding_windows(window, strides, dilations, len(window))
    return pool_last_axes(x, operation, sliding, padding_widths(padding, len(window)))
