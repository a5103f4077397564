"""The geometry that convolutions and pooling share: windows, strides, dilation and padding."""

from collections.abc import Sequence

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.graph.tensor import Axes, integers
from ipusim.kernels.matrix import Sliding
from ipusim.layout.mappings import ceil_div
from ipusim.ops.registry import Node

#: The widths before and after each axis.
Padding = Sequence[tuple[int, int]]


def per_axis(values: Axes, rank: int, what: str) -> Shape:
    """One positive number for each of `rank` axes, from one for all or one for each."""
    given = integers(values, what)
    given = given * rank if isinstance(values, int) else given
    if len(given) != rank or min(given, default=1) < 1:
        raise Error(f"{what} must be {rank} numbers of 1 or more, not {list(given)}")
    return given


def sliding_windows(taps: Axes, strides: Axes, dilations: Axes, rank: int) -> tuple[Sliding, ...]:
    named = (taps, "the window's sizes"), (strides, "strides"), (dilations, "dilations")
    return tuple(map(Sliding, *(per_axis(values, rank, what) for values, what in named)))


def padding_widths(padding: int | Padding, rank: int) -> list[tuple[int, int]]:
    return [(padding, padding)] * rank if isinstance(padding, int) else list(padding)


def output_field(field: Shape, sliding: Sequence[Sliding]) -> Shape:
    """The output's sizes for a padded input's."""
    if any(0 < size < axis.extent for size, axis in zip(field, sliding, strict=True)):
        raise Error(f"the window {tuple(axis.extent for axis in sliding)} is larger than the padded input {field}")
    return tuple(axis.outputs(size) for size, axis in zip(field, sliding, strict=True))


def node_windows(node: Node, taps: Shape, field: Shape) -> tuple[tuple[Sliding, ...], list[tuple[int, int]]]:
    """The windows and padding that a node's attributes give."""
    rank = len(field)
    sliding = sliding_windows(taps, node.get("strides") or 1, node.get("dilations") or 1, rank)
    mode = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    if mode.startswith("SAME"):
        totals = [max(a.span(ceil_div(size, a.stride)) - size, 0) for size, a in zip(field, sliding, strict=True)]
        before = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
        return sliding, [(width, total - width) for width, total in zip(before, totals, strict=True)]
    pads = [0] * 2 * rank if mode == "VALID" else node.get("pads") or [0] * 2 * rank
    if len(pads) != 2 * rank or min(pads, default=0) < 0:
        raise Error(f"pads must be {2 * rank} numbers of 0 or more, not {pads}")
    return sliding, list(zip(pads[:rank], pads[rank:], strict=True))
