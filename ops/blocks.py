"""Launches a planned grid of blocks: lays out the operands for it, and adds up its partials."""

import numpy as np

from ipusim.dtypes import DType, Shape
from ipusim.graph.tensor import Tensor
from ipusim.kernels.vertices import Kernel, Reach, Reaches, Vertices, reached
from ipusim.layout.boxes import Boxes, column
from ipusim.layout.mappings import blocked, shared_out
from ipusim.layout.memo import memo
from ipusim.ops.primitive import launch
from ipusim.ops.staging import combine_into


def launch_blocks(
    name: str,
    kernel: Kernel,
    operands: tuple[Tensor, ...],
    shape: Shape,
    block: Shape,
    partials: DType,
    summed: int = 1,
) -> Tensor:
    """Runs a kernel whose work has the parts of a split sum as its first `summed` axes, and returns their sum.

    Tiles count along those axes fastest, so that an output's partials are on neighbouring tiles.
    """
    graph, dtype = operands[0].graph, operands[0].dtype
    boxes = blocked(shape, block, (*range(summed, len(shape)), *range(summed)))
    for operand, reaches in zip(operands, kernel.reaches(), strict=True):
        if not graph.mappings.is_mapped(operand.view):
            graph.mappings.suggest(operand.view, _home(boxes, shape, operand.shape, reaches))
    is_split = max(shape[:summed]) > 1
    parts = graph.variable(shape, partials, f"{graph.scope_name} partials", full_precision=True) if is_split else None
    result = graph.variable(shape[summed:], dtype)
    out = parts or result.reshape(shape)
    launch(graph, name, Vertices(kernel, shape, boxes, tuple(operand.view for operand in operands), (out.view,)))
    if parts:
        combine_into(result, parts, "or" if dtype == np.bool_ else "sum")
    return result


@memo
def _home(boxes: Boxes, work_shape: Shape, shape: Shape, reaches: Reaches) -> Boxes:
    """A mapping that puts each element of an operand on one of the tiles that need it."""
    without_halo = tuple(reach and Reach(reach.axis, reach.stride, reach.stride) for reach in reaches)
    label, start, stop = reached(boxes, work_shape, shape, without_halo).corners(shape)
    stop = np.where(stop == stop.max(axis=1, keepdims=True), column(shape), stop)
    return shared_out(Boxes.of(shape, label, start, stop))
