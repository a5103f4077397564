"""What steps move to and from off-chip memory, and how the I/O tiles' memory is shared out."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ipusim.dtypes import bytes_of
from ipusim.graph.tile_graph import TileGraph
from ipusim.kernels.gather import Lookup, Scatter
from ipusim.kernels.vertices import Vertices
from ipusim.layout.mappings import ceil_div
from ipusim.layout.views import View

# The rest of an I/O tile is left for its code.
_BUFFER_SHARE = 7 / 8


class IoTiles(NamedTuple):
    """The last tiles of each chip. The bytes are those of each one's buffers."""

    tiles: int = 0
    #: For the next inputs and the last outputs.
    host_bytes: int = 0
    #: For what is fetched ahead from off-chip memory.
    fetch_bytes: int = 0

    @staticmethod
    def of(graph: TileGraph, count: int) -> "IoTiles":
        if not count:
            return IoTiles()
        usable_bytes = int(_BUFFER_SHARE * max(graph.target.tile_memory_bytes - graph.target.code.base_bytes, 0))
        views = (*map(View.of, graph.inputs.values()), *graph.outputs.values())
        needed_bytes = sum(bytes_of(view.size, view.storage) for view in views)
        users = 1 + any(variable.is_offchip for variable in graph.resident)
        host_bytes = min(ceil_div(needed_bytes, count), usable_bytes // users)
        return IoTiles(count, host_bytes, usable_bytes - host_bytes)


def rows_moved(vertices: Vertices) -> int:
    """The elements that move, if these vertices look rows up in off-chip memory or update them there; or else 0."""
    kernel, inputs = vertices.kernel, vertices.inputs
    if not isinstance(kernel, Lookup | Scatter) or [v.is_offchip for v in inputs[0].variables] != [True]:
        return 0
    if any(inputs[0].variables[0] in other.variables for other in inputs[1:]):
        return 0
    if isinstance(kernel, Lookup):
        return math.prod(vertices.shape[1:])
    return inputs[2].size * (1 if kernel.operation == "replace" else 2) * kernel.in_place


def offchip_bytes(vertices: Iterable[Vertices]) -> int:
    """After streaming, the only other vertices that touch off-chip memory are copies."""
    return sum(
        bytes_of(rows_moved(each) or math.prod(each.shape), each.inputs[0].storage)
        for each in vertices
        if any(variable.is_offchip for view in (*each.inputs, *each.outputs) for variable in view.variables)
    )
