"""Conv and ConvTranspose."""

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.composites.arithmetic import add
from ipusim.ops.onnx.shapes import as_list
from ipusim.ops.onnx.window_attributes import node_sliding, node_windows, transposed_frame
from ipusim.ops.primitives.convolution import conv, in_groups, transposed
from ipusim.ops.registry import Node, operator


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise Error(f"the bias has shape {bias.shape}, but there are {y.shape[1]} output channels")
    return y if bias is None else add(y, bias, axis=1)


def kernel_shape(node: Node, x: Tensor, w: Tensor) -> Shape:
    if x.ndim < 3 or x.ndim != w.ndim or tuple(node.get("kernel_shape") or w.shape[2:]) != w.shape[2:]:
        raise Error(f"weights of shape {w.shape} do not suit kernel_shape or the input of shape {x.shape}")
    return w.shape[2:]


def node_conv(node: Node, x: Tensor, w: Tensor) -> Tensor:
    """The convolution that a node's attributes describe."""
    sliding, padding = node_windows(node, kernel_shape(node, x, w), x.shape[2:])
    strides, dilations = [axis.stride for axis in sliding], [axis.dilation for axis in sliding]
    return conv(x, w, strides=strides, dilations=dilations, padding=padding, groups=node["group"])


@operator("Conv")
def _conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(node_conv(node, x, w), bias and as_list(node, bias, x))


@operator("ConvTranspose")
def _conv_transpose(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    groups, sliding = node["group"], node_sliding(node, kernel_shape(node, x, w), x.ndim - 2)
    if groups < 1 or x.shape[1] != w.shape[0] or w.shape[0] % groups:
        raise Error(f"weights of shape {w.shape} in {groups} group(s) do not suit an input of shape {x.shape}")
    starts, field = transposed_frame(node, x.shape[2:], sliding)
    y = transposed(in_groups(x, 1, groups), in_groups(w, 0, groups), sliding, starts, field)
    return with_bias(y.reshape(x.shape[0], groups * w.shape[1], *field), bias and as_list(node, bias, x))
