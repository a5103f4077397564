"""The target's rates for a type of element, on the workers and vectors that its tiles have."""

from ipusim.dtypes import FLOAT16, FLOAT32, DType, device_bytes, is_float
from ipusim.targets import Target


def is_integer(dtype: DType) -> bool:
    """The vector unit has no integer arithmetic, so a worker takes such elements one at a time."""
    return dtype.kind in "iu"


def vector_type(dtype: DType) -> DType:
    """The type whose vector instructions work on these floats or bools."""
    return FLOAT16 if is_float(dtype) and dtype.itemsize <= FLOAT16.itemsize else FLOAT32


def function_cycles(target: Target, name: str, dtype: DType) -> float:
    """Cycles for each element of an entry in the table of functions, with its loads and its store."""
    rates = target.functions[name]
    if is_integer(dtype):
        assert rates.int32 is not None, f"{name} takes only floats"
        return rates.int32 / target.tile.scalar_speedup
    return (rates.float16 if vector_type(dtype) == FLOAT16 else rates.float32) / target.tile.vector_speedup


def instruction_cycles(target: Target, dtype: DType) -> float:
    """An element's share of one instruction, such as a load."""
    if is_integer(dtype):
        return 1 / target.tile.scalar_speedup
    return streaming_cycles(target, device_bytes(vector_type(dtype)))


def streaming_cycles(target: Target, size_bytes: int) -> float:
    """To load or store so many bytes, a vector at a time."""
    return size_bytes / target.tile.vector_bytes / target.tile.scalar_speedup
