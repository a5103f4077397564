"""Tensors: views of a graph's variables. Making a view moves no data and costs no cycles."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ipusim.dtypes import FLOAT32, DType, Ints, Shape
from ipusim.errors import Error
from ipusim.ir.indexing import Index, indexed, positions_of
from ipusim.layout import views
from ipusim.layout.mappings import to_owners
from ipusim.layout.views import View

if TYPE_CHECKING:
    from ipusim.ir.builder import Builder

Axes = int | Iterable[int]


def integers(values: Axes, what: str) -> Shape:
    try:
        return tuple(map(operator.index, values if isinstance(values, Iterable) else (values,)))
    except TypeError:
        raise Error(f"{what} must be whole numbers, not {values!r}") from None


def check_tensors(*tensors: Tensor) -> None:
    """Refuses arrays, lists and numbers among an operation's operands, and tensors of several graphs."""
    graph = next((tensor.graph for tensor in tensors if isinstance(tensor, Tensor)), None)
    if graph is None:
        raise Error("expected tensors; Graph.constant makes one from an array")
    graph.check(*tensors)


def normal_axes(axes: Axes, rank: int) -> Shape:
    """Counts negative axes from the end, and refuses axes that are out of range or named twice."""
    given = integers(axes, "axes")
    for axis in given:
        if not -rank <= axis < rank:
            allowed = f"[{-rank}, {rank - 1}]" if rank else "a scalar, which has no axes"
            raise Error(f"axis {axis} is out of range for {f'rank {rank}: it must be in ' if rank else ''}{allowed}")
    normal = tuple(axis % rank for axis in given)
    if len(set(normal)) < len(normal):
        raise Error(f"axes {list(given)} name one axis twice")
    return normal


def normal_axis(axis: int, rank: int) -> int:
    return normal_axes(axis, rank)[0]


def broadcast_shape(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(sizes) > 1 for sizes in columns):
        raise Error(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(sizes.pop() if sizes else 1 for sizes in columns)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    graph: Builder
    view: View

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def ndim(self) -> int:
        return len(self.view.shape)

    @property
    def size(self) -> int:
        return self.view.size

    def __repr__(self) -> str:
        names = ", ".join(variable.name for variable in self.view.variables)
        return f"<Tensor {self.dtype}{list(self.shape)} of {names or 'no variable'}>"

    def tile_mapping(self) -> Ints:
        """The tile of each element, or -1 for padding. A variable that has no mapping yet is mapped linearly."""
        return to_owners(self.graph.mapping_of(self.view)).reshape(self.shape)

    def reshape(self, shape: Axes, *more: int) -> Tensor:
        """One size may be -1, for whatever is left."""
        asked = sizes = integers(shape, "sizes") + integers(more, "sizes")
        if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
            sizes = tuple(self.size // rest if size == -1 else size for size in sizes)
        if math.prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise Error(f"cannot reshape {self.shape}, which has {self.size:,} elements, to {asked}")
        return Tensor(self.graph, self.view.reshape(sizes))

    def flatten(self) -> Tensor:
        return self.reshape(self.size)

    def unsqueeze(self, axes: Axes) -> Tensor:
        """Adds axes of size 1, at these positions of the result."""
        rank = self.ndim + len(integers(axes, "axes"))
        new, sizes = normal_axes(axes, rank), iter(self.shape)
        return self.reshape([1 if axis in new else next(sizes) for axis in range(rank)])

    def squeeze(self, axes: Axes | None = None) -> Tensor:
        ones = [axis for axis, size in enumerate(self.shape) if size == 1]
        gone = ones if axes is None else normal_axes(axes, self.ndim)
        if wrong := set(gone) - set(ones):
            raise Error(f"cannot squeeze axis {min(wrong)} of {self.shape}: its size is not 1")
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in gone])

    def transpose(self, order: Axes | None = None, *more: int) -> Tensor:
        """Permutes the axes; without an order, reverses them."""
        given = tuple(reversed(range(self.ndim))) if order is None else integers(order, "axes") + more
        if len(given) != self.ndim:
            raise Error(f"{list(given)} is not an order of the {self.ndim} axes of {self.shape}")
        return Tensor(self.graph, self.view.transpose(normal_axes(given, self.ndim)))

    def move_axis(self, source: int, destination: int) -> Tensor:
        source, destination = normal_axis(source, self.ndim), normal_axis(destination, self.ndim)
        order = [axis for axis in range(self.ndim) if axis != source]
        return self.transpose([*order[:destination], source, *order[destination:]])

    def slice(self, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Tensor:
        """`start:stop:step` along one axis."""
        axis = normal_axis(axis, self.ndim)
        return Tensor(self.graph, self.view.slice(axis, positions_of(slice(start, stop, step), self.shape[axis])))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tensor:
        """NumPy's indexing. Arrays of indices and masks give views too, so they are the host's and not tensors."""
        return Tensor(self.graph, indexed(self.view, index if isinstance(index, tuple) else (index,)))

    __iter__ = None  # without this, Python would iterate until __getitem__ raises

    def broadcast_to(self, shape: Axes) -> Tensor:
        """Stretches axes of size 1. The exchange multicasts each element to the tiles that read it."""
        sizes = integers(shape, "sizes")
        if sizes == self.shape:
            return self
        if min(sizes, default=0) < 0 or broadcast_shape(self.shape, sizes) != sizes:
            raise Error(f"cannot broadcast {self.shape} to {sizes}")
        return Tensor(self.graph, self.view.broadcast(sizes))

    def pad(self, widths: Sequence[tuple[int, int]], value: object = 0) -> Tensor:
        """Adds a constant before and after each axis. Padding takes no memory."""
        if len(widths) != self.ndim or any(
            not isinstance(sides, Sized) or len(sides) != 2 or min(sides) < 0 for sides in widths
        ):
            raise Error(f"padding {self.shape} takes a pair of widths, neither negative, for each axis, not {widths}")
        return Tensor(self.graph, self.view.pad(widths, value))

    def dilate(self, axis: int, step: int) -> Tensor:
        """Puts `step - 1` zeros between neighbours along an axis."""
        axis = normal_axis(axis, self.ndim)
        size = self.shape[axis]
        if step == 1 or size < 2:
            return self
        widths = [(0, step - 1 if position == axis + 1 else 0) for position in range(self.ndim + 1)]
        spaced = (
            self.unsqueeze(axis + 1).pad(widths).reshape((*self.shape[:axis], size * step, *self.shape[axis + 1 :]))
        )
        return spaced.slice(axis, stop=(size - 1) * step + 1)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """A view of tensors joined along an axis."""
    if not tensors:
        raise Error("there is nothing to concatenate")
    first = tensors[0]
    first.graph.check(*tensors)
    axis = normal_axis(axis, first.ndim)
    if len({(t.ndim, t.dtype, t.shape[:axis], t.shape[axis + 1 :]) for t in tensors}) > 1:
        listed = ", ".join(dict.fromkeys(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors))
        raise Error(f"cannot concatenate {listed} along axis {axis}: their types and other sizes must agree")
    return Tensor(first.graph, views.concatenate([tensor.view for tensor in tensors], axis))


def is_wide(x: Tensor) -> bool:
    """Whether a tensor stays float32 in half precision. What follows from it, such as its gradient, often does too."""
    variables = x.view.variables
    return x.dtype == FLOAT32 and (not variables or any(variable.is_wide for variable in variables))
