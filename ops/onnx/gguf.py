"""DequantizePacked: blocks of weights in the formats of GGUF files.

Each decoder takes bytes (block, byte) and gives float32 (block, ...). The layouts are in ONNX's DequantizePacked.md.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT32, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.bit_cast import bit_cast
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, onnx_type, operator

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _half(x: Tensor, offset: int) -> Tensor:
    """The little-endian float16 at an offset of each block, as (block, 1)."""
    low, high = x[:, offset, None], x[:, offset + 1, None]
    return bit_cast(map(lambda low, high: expr.cast(high, np.uint16) << 8 | low, low, high), FLOAT16)


def _fields(x: Tensor, bits: int, run: int) -> Tensor:
    """Cuts bytes into fields: the lowest of each of `run` bytes, then their next, and so on for each run."""
    shape = (x.shape[0], x.shape[1] // run, 8 // bits, run)
    runs, field = x.reshape(*shape[:2], 1, run), iota(x.graph, shape, 2, np.uint8)
    return map(lambda x, field: x >> field * bits & (1 << bits) - 1, runs, field).reshape(x.shape[0], -1)


def _joined(low: Tensor, high: Tensor, bits: int, zero: int = 0) -> Tensor:
    """Signed codes, from their low `bits` and the rest."""
    return map(lambda low, high: expr.cast(low | high << bits, np.int8) - zero, low, high)


def _levels(codes: Tensor, levels: tuple[int, ...]) -> Tensor:
    """Looks 4-bit codes up in 16 signed bytes, which the map holds as two words."""
    low, high = (expr.literal(word, np.int64) for word in np.array(levels, np.int8).view("<i8"))
    return map(lambda code: expr.cast(expr.where(code < 8, low, high) >> (code & 7) * 8, np.int8), codes)


def _times(a: Tensor, b: Tensor) -> Tensor:
    return map(lambda a, b: expr.cast(a, FLOAT32) * b, a, b, wide=True)


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None, *, sign: int = 1) -> Tensor:
    """Each block has as many equal groups of codes as it has scales."""

    def value(code: Expr, scale: Expr, *offset: Expr) -> Expr:
        product = expr.cast(code, FLOAT32) * scale
        return product + sign * offset[0] if offset else product

    parameters = (each[..., None] for each in (scales, offsets) if each)
    return map(value, codes.reshape(*scales.shape, -1), *parameters, wide=True)


def _small_blocks(x: Tensor, *, bits: int, has_offset: bool) -> Tensor:
    codes = _fields(x[:, -16:], 4, 16)
    fifth = _fields(x[:, -20:-16], 1, 1) if bits == 5 else x.graph.full((), 0, np.uint8)
    codes = _joined(codes, fifth, 4, 0 if has_offset else 1 << bits - 1)
    return _scaled(codes, _half(x, 0), _half(x, 2) if has_offset else None)


def _q8(x: Tensor) -> Tensor:
    return _scaled(cast(x[:, -32:], np.int8), _half(x, 0))


def _mxfp4(x: Tensor) -> Tensor:
    def half_power(exponent: Expr) -> Expr:
        wide = expr.cast(exponent, np.uint32)
        return expr.where(exponent < 2, expr.literal(1 << 21, np.uint32) << wide, wide - 1 << 23)

    return _scaled(_levels(_fields(x[:, 1:], 4, 16), _TWICE_FP4), bit_cast(map(half_power, x[:, :1]), FLOAT32))


def _q2_k(x: Tensor) -> Tensor:
    nibbles = _fields(x[:, :16], 4, 16)
    scales, offsets = _times(_half(x, 80), nibbles[:, :16]), _times(_half(x, 82), nibbles[:, 16:])
    return _scaled(_fields(x[:, 16:80], 2, 32), scales, offsets, sign=-1)


def _q3_k(x: Tensor) -> Tensor:
    scales = _joined(_fields(x[:, 96:104], 4, 8), _fields(x[:, 104:108], 2, 4), 4, 32)
    codes = _joined(_fields(x[:, 32:96], 2, 32), _fields(x[:, :32], 1, 32), 2, 4)
    return _scaled(codes, _times(_half(x, 108), scales))


def _q4_or_5_k(x: Tensor, *, bits: int) -> Tensor:
    # Eight bytes hold four scales and four offsets of 6 bits, and the top 2 bits of as many more.
    first = map(lambda x: x & 63, x[:, 4:12])
    second = map(lambda low, x: low | x >> 6 << 4, _fields(x[:, 12:16], 4, 4), x[:, 4:12])
    both = concatenate([first.reshape(-1, 2, 4), second.reshape(-1, 2, 4)], 2)
    codes = _fields(x[:, -128:], 4, 32)
    codes = _joined(codes, _fields(x[:, 16:48], 1, 32), 4) if bits == 5 else codes
    return _scaled(codes, _times(_half(x, 0), both[:, 0]), _times(_half(x, 2), both[:, 1]), sign=-1)


def _q6_k(x: Tensor) -> Tensor:
    codes = _joined(_fields(x[:, :128], 4, 64), _fields(x[:, 128:192], 2, 32), 4, 32)
    return _scaled(codes, _times(_half(x, 208), cast(x[:, 192:208], np.int8)))


def _iq4_xs(x: Tensor) -> Tensor:
    scales = _joined(_fields(x[:, 4:8], 4, 1), _fields(x[:, 2:4], 2, 1), 4, 32)
    return _scaled(_levels(_fields(x[:, 8:], 4, 16), _IQ4_LEVELS), _times(_half(x, 0), scales))


#: The elements and bytes of a block, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[Tensor], Tensor]]] = {
    "gguf:q4_0": (32, 18, partial(_small_blocks, bits=4, has_offset=False)),
    "gguf:q4_1": (32, 20, partial(_small_blocks, bits=4, has_offset=True)),
    "gguf:q5_0": (32, 22, partial(_small_blocks, bits=5, has_offset=False)),
    "gguf:q5_1": (32, 24, partial(_small_blocks, bits=5, has_offset=True)),
    "gguf:q8_0": (32, 34, _q8),
    "gguf:q8_1": (32, 36, _q8),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_5_k, bits=4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_5_k, bits=5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:iq4_nl": (32, 18, lambda x: _scaled(_levels(_fields(x[:, 2:], 4, 16), _IQ4_LEVELS), _half(x, 0))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


@operator("DequantizePacked")
def _dequantize_packed(node: Node, x: Tensor) -> Tensor:
    name, shape, dtype = node.choice("format", *FORMATS), tuple(node["shape"]), onnx_type(node["output_dtype"])
    elements, block_bytes, decode = FORMATS[name]
    if not is_float(dtype):
        raise Error(f"output_dtype must be a float type, not {dtype}")
    if min(shape, default=-1) < 0 or shape[-1] % elements:
        raise Error(f"shape is {list(shape)}, but its rows must be whole blocks of {elements} elements")
    blocks = math.prod(shape) // elements
    if x.shape != (blocks * block_bytes,):
        raise Error(f"{list(shape)} in {name} takes a vector of {blocks * block_bytes:,} bytes, not {x.shape}")
    if not blocks:
        return node.graph.full(shape, 0, dtype)
    return map(lambda y: expr.cast(y, dtype), decode(x.reshape(blocks, block_bytes))).reshape(shape)
