"""The windows, strides, dilation and padding that a node's attributes give."""

from collections.abc import Sequence

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.ir.tensor import Axes
from ipusim.kernels.window import Sliding
from ipusim.layout.mappings import ceil_div
from ipusim.ops.primitives.sliding import sliding_windows
from ipusim.ops.registry import Node


def _auto_pad(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


def node_sliding(node: Node, taps: Axes, rank: int) -> tuple[Sliding, ...]:
    return sliding_windows(taps, node.get("strides") or 1, node.get("dilations") or 1, rank)


def node_windows(node: Node, taps: Shape, field: Shape) -> tuple[tuple[Sliding, ...], list[tuple[int, int]]]:
    """The windows and padding that a node's attributes give."""
    rank = len(field)
    sliding, mode = node_sliding(node, taps, rank), _auto_pad(node)
    if mode.startswith("SAME"):
        totals = [max(a.span(ceil_div(size, a.stride)) - size, 0) for size, a in zip(field, sliding, strict=True)]
        before = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
        return sliding, [(width, total - width) for width, total in zip(before, totals, strict=True)]
    return sliding, [(0, 0)] * rank if mode == "VALID" else node_padding(node, rank)


def node_padding(node: Node, rank: int) -> list[tuple[int, int]]:
    pads = node.get("pads") or [0] * 2 * rank
    if len(pads) != 2 * rank or min(pads, default=0) < 0:
        raise Error(f"pads must be {2 * rank} numbers of 0 or more, not {pads}")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def transposed_frame(node: Node, field: Shape, sliding: Sequence[Sliding]) -> tuple[list[int], Shape]:
    """Where the output starts in the whole transposed convolution, and its sizes."""
    rank, mode = len(field), _auto_pad(node)
    extra = node.get("output_padding") or [0] * rank
    if len(extra) != rank or min(extra) < 0:
        raise Error(f"output_padding must be {rank} numbers of 0 or more, not {extra}")
    whole = [axis.span(size) + more for axis, size, more in zip(sliding, field, extra, strict=True)]
    if (sizes := node.get("output_shape")) or mode.startswith("SAME"):
        sizes = sizes or [size * axis.stride for size, axis in zip(field, sliding, strict=True)]
        if len(sizes) not in (rank, rank + 2):  # some exporters put the batch and the channels in front
            raise Error(f"output_shape must be {rank} numbers, not {sizes}")
        sizes = sizes[-rank:]
        spare = [max(total - size, 0) for total, size in zip(whole, sizes, strict=True)]
        starts = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in spare]
    else:
        padding = [(0, 0)] * rank if mode == "VALID" else node_padding(node, rank)
        starts = [before for before, _ in padding]
        sizes = [total - sum(widths) for total, widths in zip(whole, padding, strict=True)]
    if min(sizes) < 0:
        raise Error(f"pads or output_shape give the output's field the sizes {sizes}")
    return starts, tuple(sizes)
