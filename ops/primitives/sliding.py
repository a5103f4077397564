"""The geometry that convolutions and pooling share: windows, strides, dilation and padding."""

from collections.abc import Sequence, Sized
from typing import TypeVar

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.ir.tensor import Axes, Tensor, integers
from ipusim.kernels.window import Sliding

T = TypeVar("T")

#: The widths before and after each axis.
Padding = Sequence[tuple[int, int]]


def per_axis(values: Axes, rank: int, what: str) -> Shape:
    """One positive number for each of `rank` axes, from one for all or one for each."""
    given = integers(values, what)
    given = given * rank if isinstance(values, int) else given
    if len(given) != rank or min(given, default=1) < 1:
        raise Error(f"{what} must be {rank} numbers of 1 or more, not {list(given)}")
    return given


def replaced(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    """Values for each axis, with another for one of them."""
    return (*values[:axis], value, *values[axis + 1 :])


def sliding_windows(taps: Axes, strides: Axes, dilations: Axes, rank: int) -> tuple[Sliding, ...]:
    named = (taps, "the window's sizes"), (strides, "strides"), (dilations, "dilations")
    return tuple(map(Sliding, *(per_axis(values, rank, what) for values, what in named)))


def padding_widths(padding: int | Padding, rank: int) -> list[tuple[int, int]]:
    widths = [(padding, padding)] * rank if isinstance(padding, int) else list(padding)
    if len(widths) != rank or not all(isinstance(sides, Sized) for sides in widths):
        raise Error(f"padding must be one width, or a pair for each of {rank} axes, not {padding}")
    return widths


def padded(x: Tensor, padding: Padding, value: object = 0) -> Tensor:
    """Pads the last axes."""
    return x.pad([(0, 0)] * (x.ndim - len(padding)) + list(padding), value)


def cropped(x: Tensor, axis: int, start: int, stop: int) -> tuple[Tensor, tuple[int, int]]:
    """The part of `start:stop` that lies inside an axis, and the widths of the parts before and after it."""
    inside = x.slice(axis, max(start, 0), max(stop, 0))
    before = min(max(-start, 0), stop - start)
    return inside, (before, stop - start - before - inside.shape[axis])


def framed(x: Tensor, axis: int, start: int, stop: int, value: object = 0) -> Tensor:
    """`start:stop` of an axis that goes on with a constant at both ends."""
    inside, widths = cropped(x, axis, start, stop)
    return inside.pad([widths if each == axis else (0, 0) for each in range(x.ndim)], value)


def output_field(field: Shape, sliding: Sequence[Sliding]) -> Shape:
    """The output's sizes for a padded input's."""
    if any(0 < size < axis.extent for size, axis in zip(field, sliding, strict=True)):
        raise Error(f"the window {tuple(axis.extent for axis in sliding)} is larger than the padded input {field}")
    return tuple(axis.outputs(size) for size, axis in zip(field, sliding, strict=True))
