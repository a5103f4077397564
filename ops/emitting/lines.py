"""Deals whole lines out to tiles, for the kernels that need them so."""

import math
from collections.abc import Sequence

from ipusim.dtypes import Shape
from ipusim.eager.graph import Graph
from ipusim.ir.tensor import Tensor
from ipusim.kernels.vertices import Kernel, Vertices
from ipusim.layout.mappings import blocked, ceil_div

# A level more costs a superstep, which only pays for segments of this many times the smallest mapping.
_LEAST_SEGMENTS = 4


def launch_lines(graph: Graph, name: str, kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Runs a kernel on each item along the operands' first axis. The outputs are mapped to where that happens."""
    first = inputs[0]
    count = first.shape[0]
    least = ceil_div(graph.mappings.least_elements(first.view.storage), math.prod(first.shape[1:]))
    boxes = blocked((count,), (max(ceil_div(count, graph.target.tiles), least),))
    reads, writes = (tuple(x.move_axis(0, -1).view for x in operands) for operands in (inputs, outputs))
    graph.launch(name, Vertices(kernel, (count,), boxes, reads, writes))


def segment_length(graph: Graph, lines: Tensor) -> int:
    """The length of the segments that would spread a matrix's lines over all tiles."""
    least = _LEAST_SEGMENTS * graph.mappings.least_elements(lines.view.storage)
    return max(ceil_div(lines.shape[1], max(graph.target.tiles // lines.shape[0], 1)), least)


def in_segments(lines: Tensor, segments: int, length: int, filler: object) -> Tensor:
    """Cuts each line into so many segments of one length, filling up the end."""
    return lines.pad([(0, 0), (0, segments * length - lines.shape[1])], filler).reshape(-1, length)


def as_rows(x: Tensor, axis: int) -> Tensor:
    """A matrix whose rows are the lines along an axis."""
    x = x.move_axis(axis, -1)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def from_rows(rows: Tensor, shape: Shape, axis: int) -> Tensor:
    """Undoes `as_rows` for a tensor of this shape. The rows may have changed their length."""
    return rows.reshape((*shape[:axis], *shape[axis + 1 :], rows.shape[1])).move_axis(-1, axis)
