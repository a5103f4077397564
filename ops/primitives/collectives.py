"""Work among the chips of a group, which all run one program on their own data.

Where a tensor is shared out, an op sees it as (outer, member, inner), and one member's share as (outer, 1, inner).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ipusim.dtypes import BOOL, Shape
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Lane, Primitive
from ipusim.ir.tensor import Tensor, check_tensors, is_wide, normal_axis
from ipusim.kernels.collective import OPERATIONS, Collective, in_pieces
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


# For tile graphs. Every chip of `tensor_parallel` runs the graph, and the host reads the first one's outputs.


def all_reduce(x: Tensor, operation: str = "sum") -> Tensor:
    """The sum, product, max, min, and or or of every chip's `x`."""
    _check(x, "all_reduce", operation)
    return reduced(x, "tensor_parallel", operation)


def reduce_scatter(x: Tensor, operation: str = "sum", axis: int = 0) -> Tensor:
    """As `shard(all_reduce(x, operation), axis)`, for half the traffic."""
    _check(x, "reduce_scatter", operation)
    inner, shape = _cut_along(x, axis)
    return x if shape == x.shape else scattered(x, "tensor_parallel", inner, shape, operation)


def all_gather(x: Tensor, axis: int = 0) -> Tensor:
    """Every chip's `x`, joined along an axis."""
    _check(x, "all_gather")
    axis, members = normal_axis(axis, x.ndim), x.graph.deployment.tensor_parallel
    shape = (*x.shape[:axis], x.shape[axis] * members, *x.shape[axis + 1 :])
    return x if members == 1 else gathered(x, "tensor_parallel", math.prod(x.shape[axis:]), shape)


def shard(x: Tensor, axis: int = 0) -> Tensor:
    """This chip's part of `x`, which is cut evenly along an axis.

    Of a constant, a chip gets only its part, as a variable that stays on the tiles.
    """
    _check(x, "shard")
    graph, (inner, shape), whole = x.graph, _cut_along(x, axis), x.view.whole
    if whole not in graph.constants or whole is None:
        return x if shape == x.shape else own_share(x, "tensor_parallel", inner, shape)
    members = graph.deployment.tensor_parallel
    share = Share(x.shape, (x.size // inner // members, members, inner), 1, 0, members, "tensor_parallel")
    part = replace(whole, index=graph.next_number(), shape=shape, shares=(share,))
    graph.resident_bytes -= whole.chip_bytes * (not whole.is_offchip)  # It is loaded only if something else reads it.
    return graph.keep(graph.state, part, graph.constants[whole])


def _check(x: Tensor, name: str, operation: str = "max") -> None:
    check_tensors(x)
    if type(x.graph) is not Graph:
        raise Error(f"{name} is for tile graphs; in a model, tensor_parallel places the collectives itself")
    if operation not in OPERATIONS:
        raise Error(f"the operation of {name} is one of {', '.join(OPERATIONS)}, not {operation!r}")
    if operation not in ("max", "min") and (x.dtype == BOOL) != (operation in ("and", "or")):
        raise Error(f"the {operation} of {name} does not take {x.dtype} elements; cast them first")


def _cut_along(x: Tensor, axis: int) -> tuple[int, Shape]:
    """How many elements the chips have in turn, and the shape of a chip's part."""
    axis, members = normal_axis(axis, x.ndim), x.graph.deployment.tensor_parallel
    if x.shape[axis] % members:
        raise Error(f"axis {axis} of {x} is {x.shape[axis]:,} long, so {members} chips cannot share it evenly")
    shape = (*x.shape[:axis], x.shape[axis] // members, *x.shape[axis + 1 :])
    return math.prod(shape[axis:]), shape
