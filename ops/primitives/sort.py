"""The sort, which finds the largest or smallest elements along an axis."""

import math
from dataclasses import dataclass

from ipusim.dtypes import INT64, device_bytes, extremes, is_float
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Lane, Primitive, Result
from ipusim.ir.tensor import Tensor, concatenate, is_wide, normal_axis
from ipusim.kernels import lines
from ipusim.layout.mappings import ceil_div
from ipusim.ops.emitting.lines import as_rows, from_rows, in_segments, launch_lines, segment_length
from ipusim.ops.primitives.lookup import scatter_rows
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.tables import iota
from ipusim.planning.grids import Limits

#: Values, and where each stood in its line at the start.
Pair = tuple[Tensor, Tensor]


# A round of selection keeps one element in this many.
_FAN_IN = 4


# A network of merges has so many levels that it only pays for a line of more segments than this.
_FEW_SEGMENTS = 8


@dataclass(frozen=True)
class Sort(Primitive):
    """The first `keep` elements of each row in sorted order, and their positions. The sort is stable."""

    keep: int
    descending: bool

    def results(self, x: Tensor) -> tuple[Result, Result]:
        return Result((x.shape[0], self.keep), x.dtype), Result((x.shape[0], self.keep), INT64)

    def lanes(self, x: Tensor) -> list[Lane]:
        return [(0, (0,))]

    def gradient(self, incoming: Pair, results: Pair, x: Tensor) -> Gradients:
        nothing = x.graph.full((*x.shape, 1), 0, x.dtype)
        return [lambda: scatter_rows(nothing, results[1], incoming[0][..., None], "sum", wide=is_wide(x))[..., 0]]

    def emit(self, graph: Graph, _values: Tensor, _positions: Tensor, x: Tensor) -> Pair | None:
        """Tiles choose the best of their segments of a row in rounds. A network of merges sorts what stays long."""
        (rows, size), keep, descending = x.shape, self.keep, self.descending
        if not rows * keep:
            return None
        lowest, highest = extremes(x.dtype)
        fillers = lowest if descending else math.nan if is_float(x.dtype) else highest, size
        longest = max(Limits.of(graph).temporary_bytes // (2 * (device_bytes(x.view.storage) + device_bytes(INT64))), 2)

        def cut(pair: Pair, segments: int, length: int) -> Pair:
            return in_segments(pair[0], segments, length, fillers[0]), in_segments(
                pair[1], segments, length, fillers[1]
            )

        pair = x, iota(graph, x.shape, 1)
        while (
            2 * keep
            <= (length := min(max(segment_length(graph, pair[0]), _FAN_IN * keep), longest))
            <= pair[0].shape[1] // 2
        ):
            values, positions = _sorted(
                graph, cut(pair, ceil_div(pair[0].shape[1], length), length), lines.Sort(keep, descending)
            )
            pair = values.reshape(rows, -1), positions.reshape(rows, -1)
        left, length = pair[0].shape[1], segment_length(graph, pair[0])
        if left <= min(_FEW_SEGMENTS * length, longest):
            return _sorted(graph, pair, lines.Sort(keep, descending))
        segments = 1 << (ceil_div(left, min(length, longest // 2)) - 1).bit_length()
        values, positions = _merged(
            graph, cut(pair, segments, ceil_div(left, segments)), segments, descending=descending
        )
        values, positions = values.reshape(rows, -1)[:, :keep], positions.reshape(rows, -1)[:, :keep]
        return map(lambda x: x, values), map(lambda x: x, positions)


def _sorted(graph: Graph, pair: Pair, kernel: lines.Sort) -> Pair:
    values, positions = (graph.variable((x.shape[0], kernel.keep), x.dtype) for x in pair)
    launch_lines(graph, "merge" if kernel.merges else "sort", kernel, pair, (values, positions))
    return values, positions


def _merged(graph: Graph, pair: Pair, segments: int, *, descending: bool) -> Pair:
    """Sorts each run of `segments` rows by a bitonic network, whose comparators merge two rows and split the result."""
    length = pair[0].shape[1]

    def partners(x: Tensor, distance: int, *, mirrored: bool) -> Tensor:
        x = x.reshape(-1, 2, distance, length)
        x = concatenate([x[:, :1], x[:, 1:, ::-1]], 1) if mirrored else x
        return x.transpose(0, 2, 1, 3).reshape(-1, 2 * length)

    pair = _sorted(graph, pair, lines.Sort(length, descending))
    for sweep in range(segments.bit_length() - 1):
        for level in range(sweep, -1, -1):
            values, positions = (partners(x, 1 << level, mirrored=level == sweep) for x in pair)
            pair = _sorted(graph, (values, positions), lines.Sort(2 * length, descending, merges=True))
            values, positions = (x.reshape(-1, 1 << level, 2, length).transpose(0, 2, 1, 3) for x in pair)
            pair = values, positions
    return pair


@operation
def top_k(x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, in order, and their indices. Ties keep their order."""
    axis = normal_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise Error(f"k is {k}, but must be in [0, {x.shape[axis]}] for axis {axis} of {x.shape}")
    values, indices = x.graph.apply(Sort(int(k), bool(largest)), as_rows(x, axis))
    return from_rows(values, x.shape, axis), from_rows(indices, x.shape, axis)
