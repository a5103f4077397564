"""Element types: how each is stored, computed and charged."""

import functools
import importlib
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ipusim.errors import Error

Array = NDArray[Any]
Ints = NDArray[np.int64]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Count = TypeVar("Count", int, Ints)

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

_EXTRA_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_WIDEST_BYTES = 4


def _ml_dtypes() -> ModuleType:
    """Importing it takes longer than all else that a Ray actor imports, and few models need it."""
    return importlib.import_module("ml_dtypes")


def element_type(dtype: DTypeLike) -> DType:
    """Returns the NumPy type, if tiles can hold it."""
    if dtype is FLOAT32 or dtype is FLOAT16 or dtype is INT64 or dtype is BOOL:
        return dtype
    if isinstance(dtype, str) and dtype in _EXTRA_FLOATS:
        dtype = getattr(_ml_dtypes(), dtype)
    try:
        found = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):  # NumPy parses some names as Python.
        raise Error(f"{dtype!r:.80} is not an element type; use a name such as 'float32'") from None
    if found.kind not in "biu" and not is_float(found):
        name = "string" if found.kind in "OSU" else found.name
        raise Error(f"tiles cannot hold {name} elements, only bool, integers of 8 to 64 bits and floats")
    return np.dtype(found.type)


@functools.cache
def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT16, FLOAT32, FLOAT64) or dtype.name in _EXTRA_FLOATS


def compute_type(dtype: DType) -> DType:
    """Floats narrower than 32 bits are computed in float32 and rounded when they are stored."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < FLOAT32.itemsize else dtype


def device_bytes(dtype: DType) -> int:
    """The chip has no 64-bit types. Such values are kept exact and charged as 32-bit."""
    return min(dtype.itemsize, _WIDEST_BYTES)


def is_foreign(dtype: DType) -> bool:
    """Whether it comes from ml_dtypes, so that NumPy's files and PyTorch do not know it."""
    return dtype.type.__module__ == "ml_dtypes"


def packed_type(name: str) -> DType:
    """int8, int4 or uint4. The last two are only ever the storage of a constant."""
    return np.dtype(np.int8 if name == "int8" else getattr(_ml_dtypes(), name))


@functools.cache
def device_bits(dtype: DType) -> int:
    return 4 if dtype.name in ("int4", "uint4") else 8 * device_bytes(dtype)


def bytes_of(count: Count, dtype: DType) -> Count:
    """What so many elements take on the chip, where two of 4 bits share a byte."""
    bits = device_bits(dtype)
    return count * (bits // 8) if bits >= 8 else (count + 1) // 2


def extremes(dtype: DType) -> tuple[float, float]:
    """The values that nothing is below and above: the identities of max and min."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


@functools.cache
def largest(dtype: DType) -> float:
    """The greatest finite value."""
    if not is_float(dtype):
        return extremes(dtype)[1]
    return float(float_limits(dtype).max)


def float_limits(dtype: DType) -> "np.finfo[Any]":
    limits: np.finfo[Any] = (_ml_dtypes() if dtype.name in _EXTRA_FLOATS else np).finfo(dtype)
    return limits


def saturate(values: Array, dtype: DType) -> Array:
    """Rounds to a narrower type, keeping finite values finite."""
    if values.dtype == dtype:
        return values
    if not is_float(dtype) and dtype != BOOL:
        limits = _ml_dtypes().iinfo(dtype)
        return (np.rint(values).clip(limits.min, limits.max) if is_float(values.dtype) else values).astype(dtype)
    limit = largest(dtype)
    return np.where(np.isinf(values), values, np.clip(values, -limit, limit)).astype(dtype)
