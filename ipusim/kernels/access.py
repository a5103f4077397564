"""Says where a window of a view lies, in a group's own slabs and the messages that it was sent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, DType, Shape, saturate
from ipusim.kernels.copies import Copies, copies_between
from ipusim.layout.boxes import Address, Boxes
from ipusim.layout.views import Fill, Variable, View

#: The buffer of a variable's elements that a given group holds or sent.
Buffers = Callable[[Variable, int], Array]


def _everywhere(dims: Shape) -> Boxes:
    """A layout that keeps all elements at one address."""
    whole, none = Boxes.whole(dims), np.empty((0, 1), np.int64)
    return Boxes(dims, whole.label, whole.start, whole.stop, Address(whole.label, whole.start, none, none))


@dataclass(frozen=True)
class Access:
    shape: Shape
    dtype: DType
    pieces: tuple[tuple[Variable | Fill, int, Copies], ...]

    @staticmethod
    def of(view: View, window: Boxes, shape: Shape, layouts: Callable[[Variable], Iterable[Boxes]]) -> Access:
        """`window` gives elements of the view their addresses in an array of `shape`.

        `layouts` says which elements of a variable are at hand, and where.
        """
        pieces = tuple(
            (_as_stored(source, view.storage), holder, copies)
            for source, wanted in view.pull(window)
            for layout in (layouts(source) if isinstance(source, Variable) else [_everywhere(wanted.dims)])
            for holder, copies in copies_between(wanted, layout).items()
        )
        found = sum(copies.count for _, _, copies in pieces)
        assert found == math.prod(shape), "a vertex reaches for elements that its tile neither owns nor was sent"
        return Access(shape, view.storage, pieces)

    def gather(self, buffers: Buffers) -> Array:
        """The window as a new array."""
        window = np.empty(math.prod(self.shape), self.dtype)
        for source, holder, copies in self.pieces:
            copies.read(window, _buffer(buffers, source, holder))
        return window.reshape(self.shape)


def _as_stored(source: Variable | Fill, storage: DType) -> Variable | Fill:
    """Padding is a constant, and is rounded like one, whether or not a window has other elements beside it."""
    return source if isinstance(source, Variable) else Fill(saturate(source.value, storage).tobytes(), storage)


def _buffer(buffers: Buffers, source: Variable | Fill, holder: int) -> Array:
    return buffers(source, holder) if isinstance(source, Variable) else source.value.reshape(1)


def from_messages(messages: Mapping[int, Mapping[Variable, Array]]) -> Buffers:
    return lambda variable, sender: messages[sender][variable]


def read_view(view: View, values: Callable[[Variable], Array]) -> Array:
    """A view's elements, from the whole arrays of its variables."""
    window = Boxes.whole(view.shape).packed()
    access = Access.of(view, window, view.shape, lambda variable: [Boxes.whole((variable.size,)).packed()])
    return access.gather(lambda variable, _: np.ascontiguousarray(values(variable)).reshape(-1))
