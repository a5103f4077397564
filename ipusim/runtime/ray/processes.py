"""What the processes that we start for Ray are given."""

import os
import sys
from pathlib import Path

_BLAS_THREADS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
WORKER_VARIABLES = {
    **dict.fromkeys(_BLAS_THREADS, "1"),
    # A message of up to so many bytes travels inside its call. The way through the object store takes several more.
    "RAY_max_direct_call_object_size": str(4 << 20),
}


def script(name: str, *arguments: object) -> list[str]:
    # -P keeps this folder's modules from hiding others of the same name.
    return [sys.executable, "-P", str(Path(__file__).with_name(name)), *map(str, arguments)]


def python_path() -> str:
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
