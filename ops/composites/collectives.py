"""The collectives of tile graphs. Every chip of `tensor_parallel` runs the graph.

The host reads the first chip's outputs.
"""

import math
from dataclasses import replace

from ipusim.dtypes import BOOL, Shape
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, check_tensors, normal_axis
from ipusim.kernels.collective import OPERATIONS
from ipusim.layout.shares import Share
from ipusim.ops.primitives.collectives import gathered, own_share, reduced, scattered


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
