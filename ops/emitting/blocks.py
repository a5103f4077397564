"""Launches a planned grid of blocks: lays out the operands for it, and adds up its partials."""

import numpy as np

from ipusim.dtypes import DType, Shape
from ipusim.eager.graph import Graph
from ipusim.eager.programs import Execute
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.elementwise import Rearrange
from ipusim.kernels.vertices import Kernel, Reach, Reaches, Vertices, reached
from ipusim.layout.boxes import Boxes, column
from ipusim.layout.mappings import blocked, shared_out
from ipusim.layout.memo import memo
from ipusim.layout.steps import Transpose
from ipusim.layout.views import Variable, View
from ipusim.ops.emitting.reduction_tree import combine_into


def launch_blocks(
    graph: Graph,
    name: str,
    kernel: Kernel,
    result: Tensor,
    operands: tuple[Tensor, ...],
    shape: Shape,
    block: Shape | Boxes,
    partials: DType,
    summed: int = 1,
) -> None:
    """Runs a kernel whose work has the parts of a split sum as its first `summed` axes. Their sum goes to `result`.

    Tiles count along those axes fastest, so that an output's partials are on neighbouring tiles, unless
    `block` is a table that says where each lies.
    """
    dtype = result.dtype
    boxes = block if isinstance(block, Boxes) else blocked(shape, block, (*range(summed, len(shape)), *range(summed)))
    for operand, reaches in zip(operands, kernel.reaches(), strict=True):
        if not graph.mappings.is_mapped(operand.view):
            graph.mappings.offer(operand.view, _home(boxes, shape, operand.shape, reaches))
    is_split = max(shape[:summed]) > 1
    is_result = not is_split and partials == result.view.storage
    parts = None if is_result else graph.variable(shape, partials, f"{graph.scope_name} partials", full_precision=True)
    out = parts or result.reshape(shape)
    graph.launch(name, Vertices(kernel, shape, boxes, tuple(operand.view for operand in operands), (out.view,)))
    if parts and is_split:
        combine_into(graph, result, parts, "or" if dtype == np.bool_ else "sum")
    elif parts:
        rounding = graph.compute_set("round partials")
        rounding.map(lambda x: expr.cast(x, dtype), parts.reshape(result.shape), out=result)
        graph.add(Execute(rounding))


def rearranged(graph: Graph, *operands: Tensor, always: bool = False) -> tuple[Tensor, ...]:
    """Operands whose elements lie in the order that the matrix unit reads them.

    What is already on the tiles in another order is transposed there first, before it is multicast. A small slice
    of a large tensor is picked out by the exchange instead.
    """
    copies = {}
    for x in operands:
        for part in x.view.parts:
            variable, is_moved = (
                part.source,
                always or any(isinstance(step, Transpose) and step.breaks_rows for step in part.steps),
            )
            if not is_moved or not isinstance(variable, Variable) or variable in copies or variable.size > 4 * x.size:
                continue
            if graph.mappings.is_mapped(View.of(variable)) and (always or variable not in graph.in_product_order):
                name, wide = f"{variable.name} rearranged", variable.is_wide
                copies[variable] = graph.variable(variable.shape, variable.dtype, name, full_precision=wide).view
    vertices = (
        Vertices(Rearrange(), v.shape, graph.mappings.of(v), (View.of(v),), (new,)) for v, new in copies.items()
    )
    graph.launch("rearrange", *vertices)
    return tuple(Tensor(graph, x.view.substitute(lambda v: copies.get(v, View.of(v)))) for x in operands)


@memo
def _home(boxes: Boxes, work_shape: Shape, shape: Shape, reaches: Reaches) -> Boxes:
    """A mapping that puts each element of an operand on one of the tiles that need it."""
    without_halo = tuple(reach and Reach(reach.axis, reach.stride, reach.stride) for reach in reaches)
    label, start, stop = reached(boxes, work_shape, shape, without_halo).corners(shape)
    stop = np.where(stop == stop.max(axis=1, keepdims=True), column(shape), stop)
    return shared_out(Boxes.of(shape, label, start, stop))


def launch_beside(graph: Graph, name: str, kernel: Kernel, x: Tensor, y: Tensor) -> None:
    """Runs a kernel of one element at a time, on the tiles that hold `x` if those are spread well."""
    if x.size:
        boxes = graph.mappings.best_spread([x.view], x.shape, y.dtype)
        graph.launch(name, Vertices(kernel, x.shape, boxes, (x.view,), (y.view,)))
