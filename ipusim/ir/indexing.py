"""NumPy's indexing, as a view: by integers, slices, and arrays that are known when compiling."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from ipusim.dtypes import Array, Ints, Shape
from ipusim.errors import Error
from ipusim.layout.indices import Indices
from ipusim.layout.views import View, check_size

Index = int | slice | EllipsisType | Array | Sequence[Any] | None
_Item = int | slice | EllipsisType | Array | None


def positions_of(where: slice, size: int) -> range:
    try:
        return range(size)[where]
    except (TypeError, ValueError):
        text = f"{where.start}:{where.stop}:{1 if where.step is None else where.step}"
        raise Error(f"cannot slice {text}; use whole numbers, and a step that is not 0") from None


def indexed(view: View, index: Sequence[Index]) -> View:
    items, shape = [_item(each) for each in index], view.shape
    spare = len(shape) - sum(map(_axes_of, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise Error(f"too many indices for a tensor of shape {shape}")
    # `source` counts the tensor's own axes, which errors name, and `axis` those of the view so far.
    source = axis = 0
    arrays: dict[int, Ints] = {}
    for item in items:
        if item is ...:
            source, axis = source + spare, axis + spare
        elif item is None:
            view, axis = view.reshape((*view.shape[:axis], 1, *view.shape[axis:])), axis + 1
        elif isinstance(item, slice):
            view, axis = view.slice(axis, positions_of(item, shape[source])), axis + 1
        elif isinstance(item, int):
            if not -shape[source] <= item < shape[source]:
                raise _out_of_range(item, source, shape)
            position = item % shape[source]
            view = view.slice(axis, range(position, position + 1)).reshape(view.shape[:axis] + view.shape[axis + 1 :])
        else:
            for positions in _masked(item, source, shape) if item.dtype == bool else [_checked(item, source, shape)]:
                arrays[axis], axis = positions, axis + 1
        source += _axes_of(item)
    if not arrays:
        return view
    # As in NumPy, the arrays' axes come first if anything but an integer stands between the arrays and integers.
    places = [place for place, item in enumerate(items) if isinstance(item, int | np.ndarray)]
    return _taken(view, arrays, min(arrays) if places[-1] - places[0] < len(places) else 0)


def _item(index: Index) -> _Item:
    if index is None or index is ... or isinstance(index, slice):
        return index
    if isinstance(index, int | np.integer) and not isinstance(index, bool):
        return int(index)
    try:
        array = np.asarray(index)
    except ValueError:
        raise Error("the rows of a list of indices must have one length") from None
    if not array.size and isinstance(index, Sequence):
        return array.astype(np.int64)
    if array.dtype.kind not in "iubf" or (array.dtype == bool and not array.ndim):
        raise Error(
            f"a tensor is indexed by integers, slices, and arrays of integers or booleans, not {_first(array)!r}; "
            "for indices that are a tensor, and so known only when the program runs, use ops.gather"
        )
    return int(array) if array.dtype.kind in "iu" and not array.ndim else array


def _first(array: Array) -> object:
    """The element that best shows what is wrong with an array of another type."""
    return next((each for each in array.reshape(-1).tolist() if type(each) is not int), array)


def _axes_of(item: _Item) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return int(item is not None and item is not ...)


def _out_of_range(index: int, axis: int, shape: Shape) -> Error:
    return Error(f"index {index} is out of range for axis {axis}, which has size {shape[axis]:,}")


def _checked(array: Array, axis: int, shape: Shape) -> Ints:
    """Counts negative indices from the end."""
    size = shape[axis]
    if array.dtype.kind == "f":
        example = f" such as {array.flat[np.argmax(array != np.floor(array))]}" if array.size else ""
        raise Error(f"the indices of axis {axis}, which has size {size:,}, must be integers, not floats{example}")
    if (outside := (array < -size) | (array >= size)).any():
        raise _out_of_range(array[outside][0], axis, shape)
    signed = array.astype(np.int64)
    return np.where(signed < 0, signed + size, signed)


def _masked(mask: Array, axis: int, shape: Shape) -> tuple[Ints, ...]:
    if mask.shape != (sizes := shape[axis : axis + mask.ndim]):
        raise Error(f"a mask at axis {axis} of {shape} must have the shape {sizes}, not {mask.shape}")
    return np.nonzero(mask)


def _taken(view: View, arrays: dict[int, Ints], axis: int) -> View:
    """The axes that have arrays become one, at `axis`, and the arrays one index into that."""
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = " and ".join(str(array.shape) for array in arrays.values())
        raise Error(f"arrays of indices of the shapes {shapes} do not broadcast together") from None
    others = [each for each in range(len(view.shape)) if each not in arrays]
    before, after, sizes = (tuple(view.shape[n] for n in axes) for axes in (others[:axis], others[axis:], arrays))
    check_size(result := (*before, *shape, *after))
    flat = np.zeros(shape, np.int64)
    for array, size in zip(arrays.values(), sizes, strict=True):
        flat = flat * size + array
    view = view.transpose((*others[:axis], *arrays, *others[axis:])).reshape((*before, math.prod(sizes), *after))
    return view.take(axis, Indices(flat)).reshape(result)
