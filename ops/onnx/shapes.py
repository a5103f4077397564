"""Operators that only rearrange elements. They are views, and cost nothing until something reads them."""

import itertools
import math

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, broadcast_shape, concatenate, normal_axis
from ipusim.layout.mappings import ceil_div
from ipusim.ops.registry import Node, operator


def as_list(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """A number for each channel must be a list. Some tools shape it to broadcast along the channels of `x`."""
    column = (parameter.size, *[1] * (x.ndim - 2))
    if parameter.ndim < 2 or parameter.shape not in (column, (1, *column)):
        return parameter
    node.note("parameters that have further axes of size 1")
    return parameter.flatten()


@operator("Identity")
def _identity(node: Node, x: Tensor) -> Tensor:
    return x


@operator("Reshape")
def _reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    sizes = node.required_ints("shape", shape)
    if not node.get("allowzero"):
        sizes = [x.shape[axis] if size == 0 and axis < x.ndim else size for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@operator("Flatten")
def _flatten(node: Node, x: Tensor) -> Tensor:
    axis = node["axis"] if node["axis"] == x.ndim else normal_axis(node["axis"], x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """An empty list of axes is the same as none, as in onnxruntime."""
    return x.squeeze(node.ints("axes", axes) or None)


@operator("Unsqueeze")
def _unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.unsqueeze(node.required_ints("axes", axes))


@operator("Transpose")
def _transpose(node: Node, x: Tensor) -> Tensor:
    return x.transpose(node.get("perm"))


@operator("Expand")
def _expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(broadcast_shape(x.shape, tuple(node.required_ints("shape", shape))))


@operator("Concat")
def _concat(node: Node, *inputs: Tensor) -> Tensor:
    kept = [x for x in inputs if x.shape != (0,)]
    if len(kept) < len(inputs) and any(x.ndim > 1 for x in kept):
        node.note("an empty list among tensors of more axes")  # PyTorch allows that, and exports it.
        return concatenate(kept, node["axis"])
    return concatenate(inputs, node["axis"])


@operator("Split")
def _split(node: Node, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
    axis = normal_axis(node["axis"], x.ndim)
    size, sizes = x.shape[axis], node.ints("split", split)
    if not sizes:
        part = ceil_div(size, node.outputs)
        sizes = [max(0, min(part, size - part * number)) for number in range(node.outputs)]
    if sum(sizes) != size or min(sizes) < 0 or len(sizes) != node.outputs:
        raise Error(f"cannot split an axis of size {size} into {sizes} for {node.outputs} outputs")
    return [x.slice(axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _block_size(node: Node, x: Tensor) -> int:
    size: int = node["blocksize"]
    if x.ndim != 4 or size < 1:
        raise Error(f"it takes images (batch, channel, height, width) and a positive blocksize, not {x.shape}, {size}")
    return size


@operator("DepthToSpace")
def _depth_to_space(node: Node, x: Tensor) -> Tensor:
    size = _block_size(node, x)
    batch, depth, height, width = x.shape
    channels, rest = divmod(depth, size * size)
    if rest:
        raise Error(f"{depth} channels do not divide into blocks of {size} by {size}")
    if node.choice("mode", "DCR", "CRD") == "DCR":
        x = x.reshape(batch, size, size, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, size, size, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * size, width * size)


@operator("SpaceToDepth")
def _space_to_depth(node: Node, x: Tensor) -> Tensor:
    size = _block_size(node, x)
    batch, channels, height, width = x.shape
    if height % size or width % size:
        raise Error(f"images of {height} by {width} do not divide into blocks of {size} by {size}")
    order = (0, 3, 5, 1, 2, 4) if node.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    x = x.reshape(batch, channels, height // size, size, width // size, size).transpose(order)
    return x.reshape(batch, channels * size * size, height // size, width // size)
