"""Constants that follow from shapes."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import INT64, Array, Shape
from ipusim.ir.builder import SMALL_ELEMENTS, Builder
from ipusim.ir.tensor import Tensor, normal_axis


def table(graph: Builder, shape: Shape, dtype: DTypeLike, make: Callable[[], Array]) -> Tensor:
    """A constant that is made now if it is small enough to decide a shape, and otherwise when weights are loaded."""
    if min(shape, default=0) >= 0 and math.prod(shape) <= SMALL_ELEMENTS and 0 not in shape:
        return graph.constant(make(), dtype)
    return graph.lazy_constant(shape, dtype, lambda: make().astype(dtype, copy=False))


def iota(graph: Builder, shape: Shape, axis: int, dtype: DTypeLike = INT64) -> Tensor:
    """Each element's position along an axis. Only one row of positions takes memory."""
    axis = normal_axis(axis, len(shape))
    size = shape[axis]
    positions = table(graph, (size,), dtype, lambda: np.arange(size))
    return positions.reshape((size,) + (1,) * (len(shape) - axis - 1)).broadcast_to(shape)
