"""Converts between types with NumPy's results. Floats of under 32 bits are bits in memory, and float32 in registers."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, DType, device_bits, float_limits, is_float
from ipusim.jit import llvm
from ipusim.jit.code import INT32, Value, bits_type

_UINT32, _UINT64 = bits_type(INT32), bits_type(INT64)
# Of a float32.
_FRACTION_BITS, _BIAS, _SIZE_BITS, _INFINITY = 23, 127, 0x7FFFFFFF, 0x7F800000


class _Format(NamedTuple):
    """A narrow float. The last four are the bits that these values are stored as."""

    fraction_bits: int
    least_exponent: int
    largest: int
    infinity: int
    nan: int
    negative_zero: int


@functools.cache
def _format(dtype: DType) -> _Format:
    limits = float_limits(dtype)
    codes = np.array([limits.max, math.inf, math.nan, -0.0]).astype(dtype).view(bits_type(dtype))
    return _Format(int(limits.nmant), int(limits.minexp), *codes.tolist())


def _is_narrow(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize < FLOAT32.itemsize


def memory_type(dtype: DType) -> DType:
    """What loads and stores of a type move."""
    return bits_type(dtype) if dtype == BOOL or _is_narrow(dtype) or device_bits(dtype) < 8 else dtype


def decoded(stored: Value, dtype: DType) -> Value:
    """From the type's `memory_type` to the one that it is computed in."""
    if dtype == BOOL:
        return stored.differs(0)
    if device_bits(dtype) < 8:
        return (stored << 4).view(np.dtype(np.int8 if dtype.name == "int4" else np.uint8)) >> 4
    if dtype == FLOAT16 and llvm.host().converts_float16:
        return stored.view(FLOAT16).changed("fpext", FLOAT32)
    return _widened(stored, dtype) if _is_narrow(dtype) else stored


def encoded(value: Value, dtype: DType) -> Value:
    """From any value to the type's `memory_type`."""
    if not _is_narrow(dtype):
        return converted(value, dtype).resized(memory_type(dtype)) if dtype == BOOL else converted(value, dtype)
    value = to_float32_for_rounding(value)
    if dtype == FLOAT16 and llvm.host().converts_float16:
        return value.changed("fptrunc", FLOAT16).view(memory_type(dtype))
    return _narrowed(value, dtype)


def converted(value: Value, dtype: DType) -> Value:
    """The value that storing it in this type, and loading it again, would give."""
    if value.dtype == dtype:
        return value
    if _is_narrow(dtype):
        return decoded(encoded(value, dtype), dtype)
    if dtype == BOOL:
        return value.differs(0)
    if is_float(dtype):
        between_floats = "fpext" if dtype == FLOAT64 else "fptrunc"
        return value.changed({"f": between_floats, "i": "sitofp"}.get(value.dtype.kind, "uitofp"), dtype)
    return _truncated(value, dtype) if value.is_float else value.resized(dtype)


def _truncated(value: Value, dtype: DType) -> Value:
    """As on x86, where a NaN, and what does not fit 32 or 64 signed bits, becomes the lowest of those."""
    through = INT32 if np.can_cast(dtype, INT32) else INT64
    limit = 2.0 ** (8 * through.itemsize - 1)
    if dtype == _UINT64:
        return _truncated(((value >= limit) & (value < 2 * limit)).select(value - 2 * limit, value), INT64).view(dtype)
    return (abs(value) < limit).select(value, -limit).changed("fptosi", through).resized(dtype)


def to_float32_for_rounding(value: Value) -> Value:
    """A float64 is cut short, and its last bit set if that lost anything, so that a second rounding is still right."""
    near = converted(value, FLOAT32)
    if value.dtype != FLOAT64:
        return near
    back = converted(near, FLOAT64)
    bits = near.view(_UINT32) - (abs(back) > abs(value)).resized(_UINT32)
    return (bits | back.differs(value).resized(_UINT32)).view(FLOAT32)


def _widened(stored: Value, dtype: DType) -> Value:
    form, width, code = _format(dtype), 8 * dtype.itemsize, stored.resized(_UINT32)
    size = code & ((1 << width - 1) - 1)
    value = (size << _FRACTION_BITS - form.fraction_bits).view(FLOAT32) * 2.0 ** (form.least_exponent + _BIAS - 1)
    value = (code.equals(form.nan) | (size > form.largest)).select(math.nan, value)
    if form.infinity != form.nan:
        value = size.equals(form.infinity).select(math.inf, value)
    return (value.view(_UINT32) | (code ^ size) << 32 - width).view(FLOAT32)


def _narrowed(value: Value, dtype: DType) -> Value:
    """Rounds to the nearest, and ties to even."""
    form, width, bits = _format(dtype), 8 * dtype.itemsize, value.view(_UINT32)
    size, dropped = bits & _SIZE_BITS, _FRACTION_BITS - form.fraction_bits
    rounded = size + ((1 << dropped - 1) - 1) + (size >> dropped & 1)
    normal = (rounded >> dropped) - ((form.least_exponent + _BIAS - 1) << form.fraction_bits)
    # The last place of this number is the format's least, so the host's own addition rounds to that.
    offset = value.like(2.0 ** (form.least_exponent + dropped))
    subnormal = (abs(value) + offset).view(_UINT32) - offset.view(_UINT32)
    code = (abs(value) < 2.0**form.least_exponent).select(subnormal, normal)
    code = (size > _INFINITY).select(form.nan, (code > form.largest).select(form.infinity, code))
    signed = code | (bits ^ size) >> 32 - width
    return (signed if form.negative_zero else code.equals(0).select(code, signed)).resized(bits_type(dtype))
