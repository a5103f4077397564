"""Runs one kernel on strided arrays that lie against unreadable pages, so that a step outside one ends the process."""

import contextlib
import ctypes
import functools
import mmap
import platform
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from ipusim.jit import code, llvm, routines
from ipusim.jit.regions import Region
from ipusim.jit.spares import Spares
from ipusim.jit.threads import using_threads
from ipusim.kernels.vertices import Slab

_NO_ACCESS = 0
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

#: Changes to this host. LLVM splits vectors that are too wide for it.
HOSTS = {
    "own": {},
    "wide": {"vector_bytes": 64, "vector_registers": 32},
    "oldest": {"cpu": "x86-64", "features": "", "vector_bytes": 16, "vector_registers": 16}
    | {"converts_float16": False, "has_fma": False},
}


@contextlib.contextmanager
def on_host(name):
    if name == "oldest" and platform.machine() != "x86_64":
        pytest.skip("this is no x86")
    host, written = llvm.host()._replace(**HOSTS[name]), functools.cache(code.written.__wrapped__)
    compiled = functools.cache(lambda recipe, is_optimised: llvm.compile_function(written(recipe), is_optimised))
    with (
        mock.patch.object(llvm, "host", return_value=host),
        mock.patch.multiple(routines, written=written, compiled=compiled),
    ):
        yield


def guarded(size, dtype, *, at_end):
    length = size * dtype.itemsize
    inner = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for first in (0, mmap.PAGESIZE + inner):
        assert _protect(pages.ctypes.data + first, mmap.PAGESIZE, _NO_ACCESS) == 0
    start = mmap.PAGESIZE + (inner - length) * at_end
    return pages[start : start + length].view(dtype)


class Placed(NamedTuple):
    buffer: np.ndarray
    region: Region

    @property
    def array(self):
        return self.region.of(self.buffer)


def placed(values, random=None, *, may_repeat=False):
    """The values in a buffer that has just room for them. With `random`, axes are permuted, spread out and reversed.

    Where they may repeat, some axes have only their first values.
    """
    strides, step = [0] * values.ndim, 1
    is_plain = random is None or random.random() < 0.3
    for axis in reversed(range(values.ndim)) if is_plain else random.permutation(values.ndim):
        if is_plain or not may_repeat or random.random() < 0.8:
            step *= 1 if is_plain else int(random.choice([1, 1, 1, 1, 2, 3]))
            strides[axis] = step * (1 if is_plain or random.random() < 0.85 else -1)
            step *= max(values.shape[axis], 1)
    offset = sum(-stride * max(size - 1, 0) for size, stride in zip(values.shape, strides, strict=True) if stride < 0)
    region = Region(0, values.dtype, values.shape, offset * bool(values.size), tuple(strides))
    at_end = random is None or random.random() < 0.7
    found = Placed(guarded(region.reach_bytes() // values.itemsize, values.dtype, at_end=at_end), region)
    if values.size:
        found.array[...] = values[tuple(slice(None if stride else 1) for stride in strides)]
    return found


def run_kernel(kernel, inputs, out, *, is_optimised=False, threads=1):
    """Gives the output, and checks that no gap between its elements was written to."""
    operands = [*inputs, out]
    *regions, result = (each.region._replace(buffer=number) for number, each in enumerate(operands))
    limits = {"_OPTIMISED_CYCLES": 0 if is_optimised else 1 << 62, "_SHARED_CYCLES": 0}
    with mock.patch.multiple(routines, **limits), using_threads(threads):
        kernel.record(recorder := routines.Recorder(len(operands)), Slab(regions, [result], (0,) * result.ndim))
        out.buffer.view(np.uint8)[:] = 1
        recorder.finished().run([each.buffer for each in operands], Spares())
    if not result.size:
        return np.empty(result.shape, result.dtype)
    found = out.array.copy()
    out.array[...] = np.ones(result.dtype.itemsize, np.uint8).view(result.dtype)[0]
    assert (out.buffer.view(np.uint8) == 1).all()
    return found


def assert_equal_bits(found, expected):
    """Any NaN is as good as another."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    bits = f"u{found.itemsize}"
    with np.errstate(invalid="ignore"):
        is_same = (found.view(bits) == expected.view(bits)) | ((found != found) & (expected != expected))
    assert is_same.all(), f"{found[~is_same][:8]} != {expected[~is_same][:8]} at {np.argwhere(~is_same)[:8].tolist()}"
