"""Padding, cropping and tiling. All are views."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate, normal_axes
from ipusim.layout.mappings import ceil_div
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.registry import Node, operator


def repeated(x: Tensor, axis: int, count: int) -> Tensor:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    return x.unsqueeze(axis).broadcast_to((*before, count, size, *after)).reshape((*before, count * size, *after))


@operator("Tile")
def _tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = node.required_ints("repeats", repeats)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise Error(f"repeats is {counts}, but must be a count for each axis of {x.shape}")
    for axis, count in enumerate(counts):
        x = repeated(x, axis, count)
    return x


def _continued(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Pads an axis with its own elements."""
    size = x.shape[axis]
    if not size:
        raise Error(f"cannot pad axis {axis} in {mode} mode: it has no elements left")
    if mode == "edge" or size == 1:
        first, last = x.slice(axis, 0, 1), x.slice(axis, -1)
        return concatenate([repeated(first, axis, before), x, repeated(last, axis, after)], axis)
    if mode == "reflect" and max(before, after) < size:
        return concatenate([x.slice(axis, before, 0, -1), x, x.slice(axis, -2, -2 - after, -1)], axis)
    period = x if mode == "wrap" else concatenate([x, x.slice(axis, -2, 0, -1)], axis)
    length = period.shape[axis]
    head = repeated(period, axis, ceil_div(before, length)).slice(axis, -before)
    tail = repeated(period, axis, ceil_div(size + after, length)).slice(axis, size, size + after)
    return concatenate([head, x, tail], axis)


def _bordered(x: Tensor, axis: int, before: int, after: int, fill: Tensor) -> Tensor:
    head, tail = (fill.broadcast_to((*x.shape[:axis], width, *x.shape[axis + 1 :])) for width in (before, after))
    return concatenate([head, x, tail], axis)


def _padded(x: Tensor, axis: int, before: int, after: int, mode: str, fill: Tensor) -> Tensor:
    """A negative width crops, before the other side is padded."""
    size = before + x.shape[axis] + after
    if size < 0:
        raise Error(f"pads of {before} and {after} take more than the {x.shape[axis]} elements of axis {axis}")
    x = x.slice(axis, max(-before, 0), after if after < 0 else None)
    before = min(max(before, 0), size)
    after = size - before - x.shape[axis]
    if not before + after:
        return x
    return _bordered(x, axis, before, after, fill) if mode == "constant" else _continued(x, axis, before, after, mode)


@operator("Pad")
def _pad(
    node: Node, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    graph, mode = node.graph, node.choice("mode", "constant", "reflect", "edge", "wrap")
    widths, given = node.required_ints("pads", pads), node.ints("axes", axes)
    chosen = normal_axes(range(x.ndim) if given is None else given, x.ndim)
    if len(widths) != 2 * len(chosen):
        raise Error(f"pads is {widths}, but must have two numbers for each of {len(chosen)} axes")
    fill = single(value, "constant_value") if value and value.size else graph.full((), node.get("value", 0), x.dtype)
    if (known := graph.scalar(fill)) is not None:
        fill = graph.full((), known.reshape(()), x.dtype)
    for axis, before, after in zip(chosen, widths, widths[len(chosen) :], strict=False):
        x = _padded(x, axis, before, after, mode, fill)
    return x


@operator("CenterCropPad")
def _center_crop_pad(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    sizes, axes = node.required_ints("shape", shape), normal_axes(node.get("axes", range(x.ndim)), x.ndim)
    if len(sizes) != len(axes) or min(sizes, default=0) < 0:
        raise Error(f"shape is {sizes}, but must have a size for each of {len(axes)} axes")
    for axis, size in zip(axes, sizes, strict=True):
        change = size - x.shape[axis]
        before = change // 2 if change > 0 else -(-change // 2)
        x = _padded(x, axis, before, change - before, "constant", node.graph.full((), 0, x.dtype))
    return x
