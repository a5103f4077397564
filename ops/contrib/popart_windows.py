"""PopART's operators that read or write a window of fixed size, at offsets that are known only at run time."""

import math

from ipusim.dtypes import INT64
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.ops.contrib.signatures import popart, settings, shaped
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import lookup, scatter_rows
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node


class _Window:
    """Sees a tensor as a table whose rows run along the window's axes. `rows` are those inside the window."""

    def __init__(self, node: Node, x: Tensor, offsets: Tensor) -> None:
        settings(node, axes=[0], sizes=[0], noOverlap=0)
        axes, sizes = [normal_axis(axis, x.ndim) for axis in node["axes"]], node["sizes"]
        if offsets.dtype.kind not in "iu" or not 0 < len(set(axes)) == len(axes) == len(sizes) == offsets.size:
            raise Error(f"each of the axes {axes} needs a size and an integer offset, but has {sizes} and {offsets}")
        self.shape = tuple(sizes[axes.index(axis)] if axis in axes else size for axis, size in enumerate(x.shape))
        self._axes, self._others = axes, [axis for axis in range(x.ndim) if axis not in axes]
        rows = node.graph.full((), 0, INT64)
        for number, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
            if not 0 < size <= x.shape[axis]:
                raise Error(f"a size of {size} does not fit axis {axis} of {list(x.shape)}")
            start = checked(offsets.flatten()[number], "an offset", 0, x.shape[axis] - size)
            operands = rows, node.graph.full((), x.shape[axis], INT64), start, iota(node.graph, sizes, number, INT64)
            rows = map(lambda row, length, start, step: row * length + expr.cast(start, INT64) + step, *operands)
        self.rows = rows.reshape(1, -1)

    def table(self, x: Tensor) -> Tensor:
        count, length = (math.prod(x.shape[axis] for axis in axes) for axes in (self._axes, self._others))
        return x.transpose(*self._axes, *self._others).reshape(1, count, length)

    def restored(self, table: Tensor, shape: tuple[int, ...]) -> Tensor:
        order = [*self._axes, *self._others]
        return table.reshape([shape[axis] for axis in order]).transpose(*(order.index(n) for n in range(len(order))))


@popart("DynamicSlice")
def _slice(node: Node, x: Tensor, offsets: Tensor) -> Tensor:
    window = _Window(node, x, offsets)
    return window.restored(lookup(window.table(x), window.rows), window.shape)


@popart("DynamicUpdate", "DynamicAdd")
def _update(node: Node, x: Tensor, offsets: Tensor, update: Tensor) -> Tensor:
    window, operation = _Window(node, x, offsets), "sum" if node.type == "DynamicAdd" else "replace"
    if update.dtype != x.dtype:
        raise Error(f"{x.dtype} data needs such an update, not one of {update.dtype}")
    updates = window.table(shaped("update", update, *window.shape))
    return window.restored(scatter_rows(window.table(x), window.rows, updates, operation), x.shape)


@popart("DynamicZero")
def _zero(node: Node, x: Tensor, offsets: Tensor) -> Tensor:
    window = _Window(node, x, offsets)
    zeros = window.table(node.graph.full(window.shape, 0, x.dtype))
    return window.restored(scatter_rows(window.table(x), window.rows, zeros, "replace"), x.shape)
