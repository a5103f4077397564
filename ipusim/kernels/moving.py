"""Copies and conversions with the results of NumPy's own, where those are slow: float16, and short rows."""

import functools

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT32, Array, DType
from ipusim.kernels.threads import CHUNK_ELEMENTS, chunks, share

# Below this, the calls cost more than they save.
_FEW_ELEMENTS = 4096
_SHORT_ROW_BYTES = 64
_EXPONENT_BITS, _SIGN_BIT = 0x7F800000, 0x8000
# The bits of the float32 values 2**-14, the least normal float16, and 65536, which rounds to infinity.
_LEAST_NORMAL, _BEYOND = np.int32(113 << 23), np.int32(143 << 23)
# Adds 13 to an exponent. The low bits cancel its bias, 126, when it is added to them.
_OFFSET = (13 << 23) + (-126 << 10) % (1 << 16)


def copy(out: Array, values: Array) -> None:
    """`out[...] = values`, which have one shape and do not overlap."""
    if out.size <= CHUNK_ELEMENTS:
        assign(out, values)
    else:
        share(lambda chunk: assign(out[chunk], values[chunk]), chunks(out.shape))


def assign(out: Array, values: Array) -> None:
    """`out[...] = values`, for arrays that fit the cache."""
    if values.size >= _FEW_ELEMENTS:
        values = converted(values, out.dtype)
        row_bytes = out.shape[-1] * out.itemsize
        are_dense = out.strides[-1] == values.strides[-1] == out.itemsize and out.shape == values.shape
        if are_dense and row_bytes <= _SHORT_ROW_BYTES and not (out.flags.c_contiguous and values.flags.c_contiguous):
            # NumPy pays for each row that it starts, so a short one goes as a single element.
            out, values = out.view(f"V{row_bytes}"), values.view(f"V{row_bytes}")
    out[...] = values


def converted(values: Array, dtype: DType) -> Array:
    """`values.astype(dtype, copy=False)`."""
    if values.size >= _FEW_ELEMENTS and values.dtype != dtype:
        if (values.dtype, dtype) == (FLOAT16, FLOAT32):
            return _widened(values)
        if (values.dtype, dtype) == (FLOAT32, FLOAT16):
            return _narrowed(values)
    return values.astype(dtype, copy=False)


@functools.cache
def _every_half() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(FLOAT16).astype(FLOAT32)


def _widened(halves: Array) -> Array:
    """What a broadcast repeats is converted once."""
    distinct = halves[tuple(slice(None if stride else 1) for stride in halves.strides)]
    if distinct.size > CHUNK_ELEMENTS:
        copy(wide := np.empty(distinct.shape, FLOAT32), distinct)
    else:
        wide = _every_half().take(distinct.view(np.uint16), mode="wrap")
    return wide if wide.shape == halves.shape else np.broadcast_to(wide, halves.shape)


def _narrowed(values: Array) -> Array:
    """Adding 2**13 times a value's leading power of two makes the host round it to float16's digits, ties to even.

    Those are then the sum's low bits. Subnormal results, which take NumPy twenty times as long, cost nothing more.
    """
    size = np.abs(values)
    bits = size.view(np.int32)
    if bits.max() > _BEYOND:
        return values.astype(FLOAT16)
    power = bits.clip(_LEAST_NORMAL, _BEYOND)
    power &= _EXPONENT_BITS
    power += _OFFSET
    size += power.view(FLOAT32)
    power >>= 13
    bits += power
    np.right_shift(values.view(np.int32), 16, out=power)
    power &= _SIGN_BIT
    bits ^= power
    return bits.astype(np.uint16).view(FLOAT16)
