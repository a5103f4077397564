"""Work among the chips of a group, which all run one program on their own data.

Where a tensor is shared out, an op sees it as (outer, member, inner), and one member's share as (outer, 1, inner).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ipusim.dtypes import Shape
from ipusim.eager.graph import Graph
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Lane, Primitive
from ipusim.ir.tensor import Tensor, is_wide
from ipusim.kernels.collective import Collective, in_pieces
from ipusim.kernels.elementwise import copy_vertices
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.shares import Group, Share
from ipusim.ops.primitives.lookup import Lookup


@dataclass(frozen=True)
class _Together(Primitive):
    group: Group

    is_pure = False

    def lanes(self, x: Tensor) -> list[Lane]:
        return [(0, (0,)), (2, (2,))]


@dataclass(frozen=True)
class AllReduce(_Together):
    operation: str

    is_elementwise = True

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> None:
        boxes = graph.mappings.best_spread([x.view], x.shape, x.view.storage)
        first, second = in_pieces(self.group, members_of(graph, self.group), self.operation)
        graph.launch(first.kind, Vertices(first, y.shape, boxes, (_laid_out(graph, x, boxes).view,), (y.view,)))
        graph.launch(second.kind, Vertices(second, y.shape, boxes, (y.view,), (y.view,)))


@dataclass(frozen=True)
class ReduceScatter(_Together):
    operation: str

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> None:
        members, y = x.shape[1], _in_own_shape(y)
        shares = x.move_axis(1, 0).reshape(members, *y.shape)
        boxes = graph.mappings.best_spread([shares[0].view], y.shape, y.view.storage)
        terms = _laid_out(graph, shares, boxes.prefix((members,)))
        kernel = Collective("reduce-scatter", self.group, members, self.operation)
        graph.launch(kernel.kind, Vertices(kernel, y.shape, boxes, (terms.view,), (y.view,)))


@dataclass(frozen=True)
class AllGather(_Together):
    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> None:
        members, x = y.shape[1], _in_own_shape(x)
        boxes = graph.mappings.best_spread([x.view], x.shape, x.view.storage)
        kernel, shares = Collective("all-gather", self.group, members), y.move_axis(1, 0).reshape(members, *x.shape)
        graph.launch(kernel.kind, Vertices(kernel, x.shape, boxes, (_laid_out(graph, x, boxes).view,), (shares.view,)))


@dataclass(frozen=True)
class OwnShare(Lookup):
    """A lookup at the chip's position in its group."""

    is_pure = False

    def gradient(self, *arguments: Any, **keywords: Any) -> Any:
        return NotImplemented


def _in_own_shape(x: Tensor) -> Tensor:
    return x.reshape(x.view.whole.shape) if x.view.whole else x


def _laid_out(graph: Graph, x: Tensor, boxes: Boxes) -> Tensor:
    """The tensor as one variable with this mapping, so that each tile deals only with its like on the other chips."""
    if x.view.whole:
        graph.mappings.suggest(x.view, boxes)
        if graph.mappings.of_view(x.view) == boxes:
            return x
    copy = graph.new(x.shape, x.dtype, f"{graph.scope_name} buffer", wide=is_wide(x))
    graph.launch("lay out", copy_vertices(x.view, copy.view, boxes))
    return copy


def members_of(graph: Builder, group: Group) -> int:
    return graph.deployment.replicas if group == "replicas" else graph.deployment.tensor_parallel


@contextmanager
def _row(graph: Builder, name: str) -> Iterator[None]:
    """Within a node, a collective has a row of its own."""
    kind = name.title().replace("-", "").replace(" ", "")
    node = graph.origin(name, kind)
    with graph.attributed(node.further(f"{node.name} ({name})", kind) if graph.scope_name else node):
        yield


def reduced(x: Tensor, group: Group, operation: str = "sum", out: Tensor | None = None) -> Tensor:
    """The all-reduce. `out` is a variable for the result that nothing has written."""
    graph = x.graph
    if members_of(graph, group) == 1 or not x.size:
        return x
    with _row(graph, "all-reduce"):
        y = out or graph.new(x.shape, x.dtype, wide=is_wide(x))
        graph.append(graph.op(AllReduce(group, operation), [x], [y]))
    return y


def scattered(x: Tensor, group: Group, inner: int, shape: Shape, operation: str = "sum") -> Tensor:
    """The reduce-scatter. The members have `inner` elements of `x` in turn, and a share has this shape."""
    with _row(x.graph, "reduce-scatter"):
        return _resized(ReduceScatter(group, operation), x, inner, shape)


def gathered(x: Tensor, group: Group, inner: int, shape: Shape) -> Tensor:
    """The all-gather, which is the inverse of `own_share`."""
    with _row(x.graph, "all-gather"):
        return _resized(AllGather(group), x, inner, shape)


def own_share(x: Tensor, group: Group, inner: int, shape: Shape) -> Tensor:
    graph, members = x.graph, members_of(x.graph, group)
    with _row(graph, "own share"):
        (position,) = graph.new((1, 1), np.int32, "(position in the group)").view.variables
        position = replace(position, shares=(Share((members,), (1, members, 1), 1, 0, members, group),))
        held = graph.keep(graph.state, position, partial(np.arange, members, dtype=np.int32))
        return _resized(OwnShare(), x, inner, shape, held)


def _resized(primitive: Primitive, x: Tensor, inner: int, shape: Shape, *others: Tensor) -> Tensor:
    graph = x.graph
    y = graph.new(shape, x.dtype, wide=is_wide(x))
    if x.size:
        outer = min(x.size, y.size) // inner
        graph.append(graph.op(primitive, [x.reshape(outer, -1, inner), *others], [y.reshape(outer, -1, inner)]))
    return y
