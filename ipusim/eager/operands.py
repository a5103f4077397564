"""The operands of users' vertices, and the tiles and workers that those vertices run on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import Array, Ints
from ipusim.errors import Error
from ipusim.graph.mappings import Mappings
from ipusim.ir.tensor import Tensor, check_tensors
from ipusim.kernels.vertices import operand_boxes
from ipusim.layout.boxes import Boxes
from ipusim.layout.indices import Indices
from ipusim.layout.mappings import blocked, ceil_div, from_owners, to_owners
from ipusim.layout.regions import meet
from ipusim.layout.views import View


class Ragged:
    """An operand of uneven lengths: vertex `i` has `tensor[offsets[i]:offsets[i + 1]]`, as with CSR's `indptr`."""

    def __init__(self, tensor: Tensor, offsets: ArrayLike) -> None:
        check_tensors(tensor)
        array = _whole_numbers(offsets, "the offsets of a Ragged")
        if not tensor.ndim or array.ndim != 1 or not array.size:
            raise Error(
                "a Ragged takes a tensor with an axis, and a row of offsets that has one more than there are vertices, "
                f"not the shapes {tensor.shape} and {array.shape}"
            )
        if (outside := (array < 0) | (array > tensor.shape[0])).any():
            raise Error(f"offset {array[outside][0]} is out of range for axis 0, which has size {tensor.shape[0]:,}")
        if len(falls := np.flatnonzero(array[1:] < array[:-1])):
            raise Error(f"offsets must not fall, but {array[falls[0]]} at {falls[0]} is before {array[falls[0] + 1]}")
        self._tensor, self._offsets = tensor[array[0] : array[-1]], Indices(array - array[0])

    def __repr__(self) -> str:
        return f"<Ragged of {len(self._offsets) - 1:,} rows of {self._tensor}>"


@dataclass(frozen=True)
class Operand:
    """A tensor whose first axis numbers the vertices or, with `offsets`, holds their elements end to end."""

    tensor: Tensor
    offsets: Indices | None

    @staticmethod
    def of(given: Tensor | Ragged) -> Operand:
        return Operand(given._tensor, given._offsets) if isinstance(given, Ragged) else Operand(given, None)

    @property
    def count(self) -> int | None:
        """How many vertices it is for."""
        return len(self.offsets) - 1 if self.offsets is not None else next(iter(self.tensor.shape), None)

    @property
    def view(self) -> View:
        """As a kernel takes it, with the vertices last."""
        return self.tensor.move_axis(0, -1).view

    def boxes(self, vertices: Boxes) -> Boxes:
        """The elements of `view` that these vertices have."""
        return operand_boxes(vertices, self.offsets, self.tensor.shape[1:])


def vertex_tiles(outputs: Sequence[Operand], count: int, mappings: Mappings, tiles: int) -> Boxes:
    """Vertices run where their outputs lie. If none is mapped, they are dealt out evenly. The others then follow."""
    boxes = blocked((count,), (ceil_div(count, tiles),))
    outputs = [each for each in outputs if each.tensor.size]
    if not any(mappings.is_mapped(each.view) for each in outputs):
        for each in outputs:
            mappings.offer(each.view, each.boxes(boxes))
    leaders = [each for each in outputs if mappings.is_mapped(each.view)] or outputs
    if not all(_is_at_home(each, boxes, mappings) for each in leaders):
        boxes = _tiles_of(leaders, count, mappings)
    for each in outputs:
        mappings.offer(each.view, each.boxes(boxes))
    for each in outputs:
        if not _is_at_home(each, boxes, mappings):
            beside = ", which is that of the vertex's other outputs" * (len(outputs) > 1)
            raise Error(
                f"a vertex writes to its own tile, so each row of {each.tensor} must be mapped to one tile{beside}"
            )
    return boxes


def _is_at_home(output: Operand, vertices: Boxes, mappings: Mappings) -> bool:
    at_home, _ = meet(output.boxes(vertices), mappings.of_view(output.view), same_label=True)
    return int(at_home.volumes.sum()) == output.tensor.size


def _tiles_of(outputs: Sequence[Operand], count: int, mappings: Mappings) -> Boxes:
    """The tile of each vertex's first element. A vertex that has none goes with the one before it."""
    tiles = np.full(count, -1)
    for tensor, offsets in ((each.tensor, each.offsets) for each in outputs):
        firsts = mappings.of_view(tensor.reshape(tensor.shape[0], -1)[:, 0].view)
        if offsets is None:
            return firsts.reshape((count,))
        filled = np.flatnonzero(np.diff(offsets.array))
        tiles[filled] = to_owners(firsts)[offsets.array[filled]]
    is_known = tiles >= 0
    return from_owners(tiles[np.maximum.accumulate(np.where(is_known, np.arange(count), is_known.argmax()))])


def checked_workers(worker: ArrayLike, count: int, workers: int) -> Indices:
    array = _whole_numbers(worker, "workers")
    if array.shape not in ((), (count,)):
        raise Error(f"worker takes a number, or one for each of the {count:,} vertices, not the shape {array.shape}")
    if (outside := (array < 0) | (array >= workers)).any():
        raise Error(f"there is no worker {array[outside][0]}; a tile's workers are 0 to {workers - 1}")
    return Indices(np.broadcast_to(array, count))


def _whole_numbers(values: ArrayLike, what: str) -> Ints:
    try:
        array: Array = np.asarray(values)
    except ValueError:
        raise Error(f"{what} must be whole numbers, not lists of uneven lengths") from None
    if array.dtype.kind not in "iu" and array.size:
        found = "a tensor" if isinstance(values, Tensor) else array.dtype
        raise Error(f"{what} must be whole numbers that are known when compiling, not {found}")
    return array
