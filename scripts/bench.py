"""Measures ipusim beside its peers in one run, so that the ratios say more of ipusim than of the machine.

To add a row, write a function from a `Workload` to a `Result` and list it in `ROWS`.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from threadpoolctl import threadpool_limits

import ipusim
from ipusim.examples import load_example
from support.models import minilm, minilm_inputs

MB = 10**6

# On Linux ru_maxrss starts from the parent's size, and VmHWM does not. macOS gives ru_maxrss in bytes.
LOAD_AND_RUN = r"""
import pathlib, re, resource, sys, numpy, ipusim
ipusim.Session(sys.argv[1]).run(dict(numpy.load(sys.argv[2])))
if sys.platform == "linux":
    print(1024 * int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@dataclass(frozen=True)
class Workload:
    path: Path
    inputs: dict[str, np.ndarray]


class Result(NamedTuple):
    ours: float
    peer: float
    unit: str


class Row(NamedTuple):
    workload: Callable[[Path], Workload]
    measure: Callable[[Workload], Result]
    peer: str
    #: The most that ours may be, as a multiple of the peer's.
    limit: float


def resnet50(folder: Path) -> Workload:
    path = folder / "resnet50.onnx"
    if not path.exists():
        onnx.save(load_example("resnet50"), path)
    return Workload(path, ipusim.Session(path, dims={"batch": 1}).random_inputs())


def minilm_8x128(_folder: Path) -> Workload:
    return Workload(minilm(), minilm_inputs(8, 128))


def race(ours: Callable[[], object], peer: Callable[[], object], rounds: int) -> Result:
    """The best time of each. They take turns, so that a busy spell slows both."""
    seconds = np.empty((rounds, 2))
    for turn, side in np.ndindex(seconds.shape):
        start = time.perf_counter()
        (ours, peer)[side]()
        seconds[turn, side] = time.perf_counter() - start
    best_ours, best_peer = 1000 * seconds.min(axis=0)
    return Result(best_ours, best_peer, "ms")


def warm_run(work: Workload) -> Result:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    peer = onnxruntime.InferenceSession(work.path, options, providers=["CPUExecutionProvider"])
    with ipusim.Session(work.path) as session:
        runs = lambda: session.run(work.inputs), lambda: peer.run(None, work.inputs)
        race(*runs, rounds=1)
        return race(*runs, rounds=5)


def peak_memory(work: Workload) -> Result:
    weights_bytes = sum(onnx.numpy_helper.to_array(each).nbytes for each in onnx.load(work.path).graph.initializer)
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, allow_pickle=False, **work.inputs)
        peak_bytes = int(subprocess.check_output([sys.executable, "-P", "-c", LOAD_AND_RUN, work.path, inputs]))
    return Result(peak_bytes / MB, 4 * weights_bytes / MB + 500, "MB")


def compile_time(work: Workload) -> Result:
    """From the file to weights on the tiles. A session keeps no plans for the next, so each round does all of it."""
    reference = ReferenceEvaluator(onnx.load(work.path))

    def compile_and_load() -> None:
        with ipusim.Session(work.path) as session:
            session.load(work.inputs)

    return race(compile_and_load, lambda: reference.run(None, work.inputs), rounds=2)


def estimate_time(work: Workload) -> Result:
    reference = ReferenceEvaluator(onnx.load(work.path))
    return race(lambda: ipusim.estimate(work.path, work.inputs), lambda: reference.run(None, work.inputs), rounds=2)


def estimate_at_batch_32(work: Workload) -> Result:
    large, small = (partial(ipusim.estimate, work.path, dims={"batch": batch}) for batch in (32, 1))
    return race(large, small, rounds=3)


ROWS = {
    "run/resnet50": Row(resnet50, warm_run, "onnxruntime", 6),
    "run/minilm": Row(minilm_8x128, warm_run, "onnxruntime", 6),
    "memory/resnet50": Row(resnet50, peak_memory, "4 x weights + 500 MB", 1),
    "memory/minilm": Row(minilm_8x128, peak_memory, "4 x weights + 500 MB", 1),
    "compile/resnet50": Row(resnet50, compile_time, "onnx.reference run", 2),
    "compile/minilm": Row(minilm_8x128, compile_time, "onnx.reference run", 2),
    "estimate/resnet50": Row(resnet50, estimate_time, "onnx.reference run", 1),
    "estimate/batch32": Row(resnet50, estimate_at_batch_32, "estimate at batch 1", 1.5),
}


def hardware() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return f"{named[1] if named else platform.processor() or platform.machine()}, {cores} cores, {platform.system()}"


def line(name: str, ours: str, theirs: str, peer: str, ratio: str, limit: str, verdict: str = "") -> None:
    print(f"{name:<18}{ours:>10}{theirs:>10} {peer:<21}{ratio:>7}{limit:>7}  {verdict}".rstrip(), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench", description="Exits 1 if a ratio is over its limit.")
    parser.add_argument("words", nargs="*", help=f"run only the rows whose name holds one of these: {', '.join(ROWS)}")
    words = parser.parse_args().words
    if unknown := [word for word in words if not any(word in name for name in ROWS)]:
        parser.error(f"no row is called {unknown[0]}; the rows are {', '.join(ROWS)}")

    onnxruntime.disable_telemetry_events()
    print(hardware())
    print(
        f"Python {platform.python_version()}",
        *(f"{m.__name__} {m.__version__}" for m in (np, onnx, onnxruntime)),
        sep=", ",
    )
    print("One thread each, best of a few turns. ResNet-50 at batch 1, MiniLM at 8 x 128.\n")
    line("Row", "ipusim", "Against", "", "Ratio", "Limit")
    missed = False
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        for name, row in ROWS.items():
            if words and not any(word in name for word in words):
                continue
            ours, peer, unit = row.measure(row.workload(Path(folder)))
            over = ours / peer > row.limit
            missed |= over
            figures = f"{ours:,.0f} {unit}", f"{peer:,.0f} {unit}", row.peer, f"{ours / peer:.2f}", f"{row.limit:g}"
            line(name, *figures, "OVER" if over else "ok")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
