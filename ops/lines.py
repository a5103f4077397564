"""Deals whole lines out to tiles, for the kernels that need them so."""

import math
from collections.abc import Sequence

from ipusim.graph.tensor import Tensor
from ipusim.kernels.vertices import Kernel, Vertices
from ipusim.layout.mappings import blocked, ceil_div
from ipusim.ops.primitive import launch

# A stage more costs a superstep, which only pays for pieces of this many times the smallest mapping.
_LEAST_PIECES = 4


def launch_lines(name: str, kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Runs a kernel on each item along the operands' first axis. The outputs are mapped to where that happens."""
    first = inputs[0]
    graph, count = first.graph, first.shape[0]
    least = ceil_div(graph.mappings.least_elements(first.view.storage), math.prod(first.shape[1:]))
    boxes = blocked((count,), (max(ceil_div(count, graph.target.tiles), least),))
    reads, writes = (tuple(x.move_axis(0, -1).view for x in operands) for operands in (inputs, outputs))
    launch(graph, name, Vertices(kernel, (count,), boxes, reads, writes))


def piece_length(lines: Tensor) -> int:
    """The length of the pieces that would spread a matrix's lines over all tiles."""
    graph = lines.graph
    least = _LEAST_PIECES * graph.mappings.least_elements(lines.view.storage)
    return max(ceil_div(lines.shape[1], max(graph.target.tiles // lines.shape[0], 1)), least)


def in_pieces(lines: Tensor, pieces: int, length: int, filler: object) -> Tensor:
    """Cuts each line into so many pieces of one length, filling up the end."""
    return lines.pad([(0, 0), (0, pieces * length - lines.shape[1])], filler).reshape(-1, length)
