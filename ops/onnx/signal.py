"""Fourier transforms, as matmuls with a constant basis, and the mel filter bank."""

import math

import numpy as np

from ipusim.dtypes import FLOAT64, Array
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.mappings import ceil_div
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, onnx_type, operator

#: The basis grows with the square of the length. At this one, a complex float32 transform's takes 256 MiB.
MAX_LENGTH = 4096


def _number(node: Node, x: Tensor, name: str, least: int = 1) -> int:
    if (value := int(node.value(single(x, name)))) < least:
        raise Error(f"{name} is {value}, but must be {least} or more")
    return value


def _transform(x: Tensor, length: int, *, inverse: bool = False, onesided: bool = False) -> Tensor:
    """Along the last axis but one. The last holds the real and, if there is one, the imaginary part."""
    if x.shape[-1] not in ((1, 2) if not onesided else (2,) if inverse else (1,)):
        wanted = "1 (real) or 2 (complex)" if not onesided else "2 (complex)" if inverse else "1 (real)"
        raise Error(
            f"with onesided={int(onesided)} the input's last axis must have the size {wanted}, not {x.shape[-1]}"
        )
    if not 1 <= length <= MAX_LENGTH:
        raise Error(f"the transform's length is {length:,}, but must be in [1, {MAX_LENGTH:,}]: it is one matmul")
    half, is_real = length // 2 + 1, inverse and onesided
    x = x[..., : half if is_real else length, :]
    given, result = x.shape[-2:], (half if onesided and not inverse else length, 1 if is_real else 2)

    def basis() -> Array:
        angles = np.arange(length) * (2 if inverse else -2) * np.pi / length
        # sin(π) stays 1e-16, not 0. Exporters write a phase as atan(imaginary / real), and the real part of the
        # highest bin often rounds to 0.
        roots = np.stack([np.cos(angles), np.sin(angles)], -1)
        # What a real and an imaginary unit become under each rotation.
        turns = np.stack([roots, roots[:, ::-1] * [-1, 1]], 1)[:, : given[1], : result[1]] / (length if inverse else 1)
        rows = np.arange(given[0])
        matrix: Array = turns.astype(x.dtype)[np.outer(rows, np.arange(result[0])) % length].transpose(0, 2, 1, 3)
        if is_real:
            matrix[2 * rows % length != 0] *= 2  # each stands for its mirror image too
        return matrix.reshape(math.prod(given), math.prod(result))

    matrix = x.graph.lazy_constant((math.prod(given), math.prod(result)), x.dtype, basis)
    return matmul(x.reshape((*x.shape[:-2], math.prod(given))), matrix).reshape(x.shape[:-2] + result)


def _as_real(node: Node, x: Tensor) -> Tensor:
    node.note("a real signal that lacks its last axis of size 1")
    return x[..., None]


@operator("DFT")
def _dft(node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    along = normal_axis(int(node.value(single(axis, "axis"))) if axis else node.get("axis", -2), x.ndim)
    if along == x.ndim - 1 and x.shape[-1] > 2:
        x = _as_real(node, x)
    if along == x.ndim - 1:
        raise Error(f"axis {along} holds the real and imaginary parts, and cannot be transformed")
    inverse, onesided = bool(node["inverse"]), bool(node["onesided"])
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    size = _number(node, length, "dft_length") if length else natural
    return _transform(x.move_axis(along, -2), size, inverse=inverse, onesided=onesided).move_axis(-2, along)


@operator("STFT")
def _stft(node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None) -> Tensor:
    if x.ndim == 2 and x.shape[1] > 2:  # A last axis of 1 or 2 may as well be the parts of a signal without a batch.
        x = _as_real(node, x)
    if x.ndim != 3:
        raise Error(f"the signal must be (batch, samples, 1 or 2), not {x.shape}")
    (batch, samples, parts), hop = x.shape, _number(node, step, "frame_step")
    size = _number(node, length, "frame_length") if length else window.size if window else samples
    if window and window.shape != (size,):
        raise Error(f"the window has the shape {window.shape}, but must have {(size,)}")
    if not 1 <= size <= min(samples, MAX_LENGTH):
        raise Error(f"a frame has {size:,} samples; the signal has {samples:,}, and the limit is {MAX_LENGTH:,}")
    # Frames overlap, so each is put together from the hops that it covers.
    count, hop = (samples - size) // hop + 1, min(hop, samples)
    spans = ceil_div(size, hop)
    total = (count + spans - 1) * hop
    hops = x.pad([(0, 0), (0, max(total - samples, 0)), (0, 0)])[:, :total].reshape(batch, total // hop, hop, parts)
    frames = concatenate([hops[:, first : first + count] for first in range(spans)], 2)[:, :, :size]
    frames = map(lambda x, weight: x * weight, frames, window[:, None]) if window else frames
    return _transform(frames, size, onesided=bool(node["onesided"]))


@operator("MelWeightMatrix")
def _mel_weight_matrix(node: Node, bands: Tensor, length: Tensor, rate: Tensor, low: Tensor, high: Tensor) -> Tensor:
    count, size = _number(node, bands, "num_mel_bins", 0), _number(node, length, "dft_length", 0)
    dtype = onnx_type(node["output_datatype"])

    def edge(number: Expr, rate: Expr, *hertz: Expr) -> Expr:
        """The bin of each corner. Corners are evenly spaced in mels, a multiple of log(1 + hertz / 700)."""
        first, last = (expr.log1p(expr.cast(each, FLOAT64) / 700) for each in hertz)
        return expr.floor((size + 1) * 700 * expr.expm1(first + number * (last - first) / (count + 2)) / rate)

    def triangle(at: Expr, left: Expr, peak: Expr, right: Expr) -> Expr:
        slope = expr.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return expr.cast(expr.where(at == peak, 1, expr.where((left < at) & (at < right), slope, 0)), dtype)

    numbers = single(rate, "sample_rate"), single(low, "lower_edge_hertz"), single(high, "upper_edge_hertz")
    edges = map(edge, iota(node.graph, (count + 2,), 0), *numbers)
    return map(triangle, iota(node.graph, (size // 2 + 1, 1), 0), edges[:-2], edges[1:-1], edges[2:])
