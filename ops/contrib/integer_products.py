"""onnxruntime's products of 8-bit integers, and those that first quantise their activations by their range."""

from functools import partial

import numpy as np

from ipusim.dtypes import FLOAT32
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.composites.arithmetic import add
from ipusim.ops.contrib.signatures import codes, contrib, floats, integers, per_tensor, settings, shaped, split_settings
from ipusim.ops.contrib.standard import standard, standard_node
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.onnx.quantization import dynamically_quantized, integer_matmul, requantized
from ipusim.ops.onnx.recurrent import Products, recurrent
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import Node


def _scaled(total: Tensor, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """A product of integers with the scales `first` and `second`, in their type."""
    floats(a_scale=first, b_scale=second, bias=bias)
    factor = map(lambda a, b: expr.cast(a, FLOAT32) * b, first, second, wide=True)
    operands = (each.broadcast_to(total.shape) for each in (factor, *([bias] if bias else [])))
    return map(
        lambda x, factor, *bias: expr.cast(sum(bias, expr.cast(x, FLOAT32) * factor), first.dtype), total, *operands
    )


def _total(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    codes("A", a, a_zero)
    codes("B", b, b_zero)
    return integer_matmul(a, b, a_zero and single(a_zero, "A's zero point"), b_zero)


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a_scale, b_scale = (each.reshape(()) if each.size == 1 else each for each in (a_scale, b_scale))
    return _scaled(_total(a, b, a_zero, b_zero), a_scale, b_scale, bias)


def _dynamic_matmul(a: Tensor, b: Tensor, scale: Tensor, zero: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if a.dtype != FLOAT32:
        raise Error(f"it quantises only float32, not {a.dtype}")
    a, a_scale, a_zero = dynamically_quantized(a)
    return scaled_matmul(a, b, a_scale, scale, a_zero, zero, bias)


@contrib("MatMulIntegerToFloat")
def _matmul_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    settings(node)
    return scaled_matmul(a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@contrib("DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    settings(node)
    return _dynamic_matmul(a, b, b_scale, b_zero_point, bias)


@contrib("QGemm")
def _quantized_gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
) -> Tensor:
    given = settings(node, alpha=1.0, transA=0, transB=0)
    floats(a_scale=a_scale, b_scale=b_scale)
    if c and c.dtype != np.int32:
        raise Error(f"its input C must be int32, not {c.dtype}")
    a, b = (
        shaped(name, x, None, None).move_axis(0, int(bool(given[f"trans{name}"]))) for name, x in (("A", a), ("B", b))
    )
    total = _total(a, b, a_zero_point, b_zero_point)
    total = add(total, c.broadcast_to(total.shape)) if c else total
    a_scale = map(lambda scale: scale * given["alpha"], single(a_scale, "a_scale"), wide=True)
    b_scale = b_scale.reshape(()) if b_scale.size == 1 else shaped("b_scale", b_scale, b.shape[1])
    if not y_scale and not y_zero_point:
        return _scaled(total, a_scale, b_scale)
    if not y_scale or not y_zero_point:
        raise Error("y_scale and y_zero_point must be given together")
    return requantized(total, a_scale, b_scale, *per_tensor("Y", y_zero_point, y_scale, y_zero_point))


@contrib("QLinearConv")
def _quantized_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    b: Tensor | None = None,
) -> Tensor:
    """ONNX's, whose input and output may have their channels last."""
    given, others = split_settings(node, channels_last=0)
    codes("w", w, w_zero_point)
    floats(w_scale=w_scale)
    integers(B=b)
    channels = -1 if given["channels_last"] else 1
    inputs = x.move_axis(channels, 1), *per_tensor("x", x, x_scale, x_zero_point), w, w_scale, w_zero_point
    y = standard(node, "QLinearConv", others, *inputs, *per_tensor("y", x, y_scale, y_zero_point), b)
    return y.move_axis(1, channels)


def _by_column(name: str, parameter: Tensor, weights: Tensor) -> Tensor:
    """A scale or zero point of an LSTM's weights, as [direction, column]."""
    count, _, columns = weights.shape
    if parameter.ndim == 1:
        return shaped(name, parameter, count)[:, None].broadcast_to((count, columns))
    return shaped(name, parameter, count, columns)


@contrib("DynamicQuantizeLSTM")
def _dynamic_lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
) -> list[Tensor]:
    """The whole input is quantised at once, and the hidden state anew in each step."""
    floats(X=x, B=b, initial_h=initial_h, initial_c=initial_c, P=p)
    integers(sequence_lens=sequence_lens)
    w, r = shaped("W", w, None, None, None), shaped("R", r, w.shape[0], None, None)
    w_scale, w_zero = _by_column("W_scale", w_scale, w), _by_column("W_zero_point", w_zero_point, w)
    r_scale, r_zero = _by_column("R_scale", r_scale, r), _by_column("R_zero_point", r_zero_point, r)
    products = Products(
        partial(_dynamic_matmul, scale=w_scale.flatten(), zero=w_zero.flatten()),
        [partial(_dynamic_matmul, scale=r_scale[n], zero=r_zero[n]) for n in range(r.shape[0])],
    )
    inputs = x, w.transpose(0, 2, 1), r.transpose(0, 2, 1), b, sequence_lens, initial_h, initial_c, p
    return recurrent(standard_node(node, "LSTM", node.attributes, opset=13), products, *inputs)
