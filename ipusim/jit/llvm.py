"""The one file that imports llvmlite. It does so when the first kernel is compiled, since most estimates need none."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ipusim.errors import RunError

#: Takes two tables and a range of items. ctypes releases the interpreter's lock meanwhile.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
# Each function takes two of a process's mappings of memory, of which Linux allows 65,530.
_FUNCTIONS_PER_ENGINE = 128

_lock = threading.Lock()
_numbers = itertools.count()


class Host(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    converts_float16: bool
    has_fma: bool


class Compiled(NamedTuple):
    address: int
    function: Callable[[Any, Any, int, int], None]
    #: It frees its functions' code when the last of them has gone.
    engine: object


@functools.cache
def _llvm() -> Any:
    try:
        from llvmlite import binding
    except OSError as error:
        raise RunError(f"cannot load llvmlite, which compiles the kernels: {error}") from error
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def host() -> Host:
    llvm = _llvm()
    has, is_arm = llvm.get_host_cpu_features(), llvm.get_process_triple().startswith(("aarch64", "arm64"))
    vector_bytes = 64 if has.get("avx512f") else 32 if has.get("avx") else 16
    registers = 32 if is_arm or has.get("avx512f") else 16
    converts, fuses = (is_arm or bool(has.get(feature)) for feature in ("f16c", "fma"))
    return Host(llvm.get_host_cpu_name(), has.flatten(), vector_bytes, registers, converts, fuses)


@functools.lru_cache(2)
def _engine(host: Host, is_optimised: bool, generation: int) -> Any:
    """Higher levels give no quicker code for loops that are vectors already."""
    llvm = _llvm()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(host.cpu, host.features, int(is_optimised), jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def compile_function(text: str, is_optimised: bool) -> Compiled:
    """`text` defines one function, `@kernel`."""
    with _lock:
        number = next(_numbers)
        name, engine = f"ipusim_kernel_{number}", _engine(host(), is_optimised, number // _FUNCTIONS_PER_ENGINE)
        module = _llvm().parse_assembly(text.replace("@kernel(", f"@{name}("))
        module.verify()
        engine.add_module(module)
        address = engine.get_function_address(name)
        engine.remove_module(module)
    return Compiled(address, _SIGNATURE(address), engine)
