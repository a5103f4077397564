"""Measures ipusim beside its peers in one run, so that the ratios say more of ipusim than of the machine.

To add a row, write a function that gives a `Result` and list it in `ROWS`.
"""

import argparse
import functools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from bench_ray import minilm_pipeline, on_actors, small_message
from bench_sparse import sparse_product
from bench_workloads import (
    Workload,
    elements,
    equal_layers,
    layers,
    log_sum_exp,
    minilm_8x128,
    pytorch_minilm_step,
    resnet50,
    with_external_data,
)
from onnx.reference import ReferenceEvaluator
from threadpoolctl import threadpool_limits

import ipusim
from support.no_telemetry import onnxruntime

MB = 10**6
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
# onnxruntime's threads spin for a while after a run, and would take cores from the next turn.
PAUSE_SECONDS = 0.2

# On Linux ru_maxrss starts from the parent's size, and VmHWM does not. macOS gives ru_maxrss in bytes.
MEASURED = r"""
import pathlib, re, resource, sys, time, numpy
from ipusim import Session, estimate
def peak_bytes():
    if sys.platform == "linux":
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
{setup}
imports_bytes, start = peak_bytes(), time.perf_counter()
{work}
print(time.perf_counter() - start, peak_bytes(), imports_bytes)
"""


class Result(NamedTuple):
    ours: float
    peer: float
    unit: str


class Row(NamedTuple):
    #: Takes a folder for its files.
    measure: Callable[[Path], Result]
    peer: str
    #: The most that ours may be, as a multiple of the peer's.
    limit: float


class Cost(NamedTuple):
    """Of some work in a fresh process. The time is without its imports."""

    seconds: float
    peak_bytes: float
    imports_bytes: float


Make = Callable[[Path], Workload]


def race(ours: Callable[[], object], peer: Callable[[], object], rounds: int) -> Result:
    """The best time of each, which is never a cold one. They take turns, so that a busy spell slows both."""
    seconds = np.empty((rounds, 2))
    for turn, side in np.ndindex(seconds.shape):
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        (ours, peer)[side]()
        seconds[turn, side] = time.perf_counter() - start
    best_ours, best_peer = 1000 * seconds.min(axis=0)
    return Result(best_ours, best_peer, "ms")


def warm_run(make: Make, threads: int, folder: Path) -> Result:
    work, options = make(folder), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    peer = onnxruntime.InferenceSession(work.path, options, providers=["CPUExecutionProvider"])
    with ipusim.Session(work.path, threads=threads) as session:
        return race(lambda: session.run(work.inputs), lambda: peer.run(None, work.inputs), rounds=7)


def half_run(make: Make, folder: Path) -> Result:
    work = make(folder)
    with (
        ipusim.Session(work.path, threads=1, precision="float16") as half,
        ipusim.Session(work.path, threads=1) as full,
    ):
        return race(lambda: half.run(work.inputs), lambda: full.run(work.inputs), rounds=4)


def decoder_token(_folder: Path) -> Result:
    """The time from one token to the next, with the choice of the token. The peer's matrix lies either way round."""
    with ipusim.GenerationSession("HuggingFaceTB/SmolLM2-135M-Instruct", context=128, threads=1) as session:
        vector = np.ones(576, np.float32)
        weights = np.ones((session.estimate().parameters // len(vector), len(vector)), np.float32)
        ours, peer = [], []

        def take_turns(*_: object) -> None:
            ours.append(time.perf_counter())
            peer.append(race(lambda: weights @ vector, lambda: vector @ weights.reshape(len(vector), -1), rounds=1))
            ours.append(time.perf_counter())

        session.generate(["The capital of France is"], 10, ignore_eos=True, on_token=take_turns)
    return Result(1000 * np.diff(ours)[1::2].min(), min(min(each[:2]) for each in peer), "ms")


def training_step(folder: Path) -> Result:
    """With Adam, towards random targets for the last hidden states."""
    work, targets = minilm_8x128(folder), np.random.default_rng(0).standard_normal((8, 128, 384), np.float32)
    peer = pytorch_minilm_step(work.inputs, targets)
    with ipusim.TrainingSession(work.path, ipusim.Adam(), loss="mse", threads=1, allow_oom=True) as session:
        return race(lambda: session.step(work.inputs, targets), peer, rounds=4)


def log_sum_exp_run(axis: int, folder: Path) -> Result:
    work = log_sum_exp(folder, axis)

    def formula() -> object:
        top = work.inputs["x"].max(axis, keepdims=True)
        return np.log(np.exp(work.inputs["x"] - top).sum(axis, keepdims=True)) + top

    with ipusim.Session(work.path, threads=1) as session:
        return race(lambda: session.run(work.inputs), formula, rounds=7)


def start_up(words: str, folder: Path) -> Result:
    """Both sides have their bytecode after the first turn, as installed packages do."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}

    def python(*arguments: str) -> Callable[[], object]:
        command = [sys.executable, "-P", *arguments]
        return partial(subprocess.run, command, env=environment, capture_output=True, check=True)

    return race(python("-m", "ipusim", *words.split()), python("-c", "import numpy, onnx"), rounds=6)


def measured(work: str, *arguments: Path, setup: str = "") -> Cost:
    printed = subprocess.check_output([sys.executable, "-P", "-c", MEASURED.format(work=work, setup=setup), *arguments])
    return Cost(*map(float, printed.split()))


def cost_of(work: Workload, setup: str = "") -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, allow_pickle=False, **work.inputs)
        return measured(
            "Session(sys.argv[1], threads=1, allow_oom=True).run(dict(numpy.load(sys.argv[2])))",
            work.path,
            inputs,
            setup=setup,
        )


@functools.cache
def tenfold(make: Callable[[Path, int], Workload], size: int, folder: Path) -> tuple[Cost, Cost]:
    """The cost at a size, and at a tenth of it, which is taken before and after."""
    # A fixed cost, such as loading LLVM, would flatter the ratio.
    setup = "(first := Session('example:mlp', tiles=4)).run(first.random_inputs())"
    before, large, after = (cost_of(make(folder, each), setup) for each in (size // 10, size, size // 10))
    return large, min(before, after)


def tenfold_time(make: Callable[[Path, int], Workload], size: int, folder: Path) -> Result:
    large, small = tenfold(make, size, folder)
    return Result(1000 * large.seconds, 1000 * small.seconds, "ms")


def tenfold_memory(make: Callable[[Path, int], Workload], size: int, folder: Path) -> Result:
    large, small = ((cost.peak_bytes - cost.imports_bytes) / MB for cost in tenfold(make, size, folder))
    return Result(large, small, "MB")


def peak_memory(make: Make, folder: Path) -> Result:
    work = make(folder)
    weights_bytes = sum(onnx.numpy_helper.to_array(each).nbytes for each in onnx.load(work.path).graph.initializer)
    return Result(cost_of(work).peak_bytes / MB, 4 * weights_bytes / MB + 500, "MB")


def compile_time(make: Make, folder: Path) -> Result:
    """From the file to weights on the tiles. A session keeps no plans for the next, so each round does all of it."""
    work = make(folder)
    reference = ReferenceEvaluator(onnx.load(work.path))

    def compile_and_load() -> None:
        with ipusim.Session(work.path) as session:
            session.load(work.inputs)

    return race(compile_and_load, lambda: reference.run(None, work.inputs), rounds=2)


def estimate_time(make: Make, folder: Path) -> Result:
    work = make(folder)
    reference = ReferenceEvaluator(onnx.load(work.path))
    return race(lambda: ipusim.estimate(work.path, work.inputs), lambda: reference.run(None, work.inputs), rounds=2)


def estimate_at_batch_32(make: Make, folder: Path) -> Result:
    large, small = (partial(ipusim.estimate, make(folder).path, dims={"batch": batch}) for batch in (32, 1))
    return race(large, small, rounds=3)


def advice_at_batch_400(folder: Path) -> Result:
    """With the first estimate, which finds that it does not fit."""
    work = resnet50(folder)
    reference = ReferenceEvaluator(onnx.load(work.path))

    def advise() -> None:
        assert ipusim.estimate(work.path, dims={"batch": 400}, advice=True).suggestions

    return race(advise, lambda: reference.run(None, work.inputs), rounds=2)


def advice_for_many_nodes(folder: Path) -> Result:
    work = layers(folder, NODES)
    estimate = partial(ipusim.estimate, work.path, work.inputs)
    return race(partial(estimate, advice=True), estimate, rounds=1)


def estimate_of_96_layers(folder: Path) -> Result:
    many, few = (partial(ipusim.estimate, equal_layers(folder, count)) for count in (96, 6))
    return race(many, few, rounds=5)


@functools.cache
def llama_estimate() -> Cost:
    return measured("assert estimate('example:llama_7b', ipus='auto').memory.fits")


def llama_time(folder: Path) -> Result:
    peer = partial(measured, "estimate(sys.argv[1], dims={'batch': 1})", resnet50(folder).path)
    before, ours, after = peer(), llama_estimate(), peer()
    return Result(1000 * ours.seconds, 1000 * min(before.seconds, after.seconds), "ms")


def llama_memory(_folder: Path) -> Result:
    return Result(llama_estimate().peak_bytes / MB, 2000, "MB")


_TRAINING = "precision='float16', partials='float16', optimizer_precision='float16', recompute=True"
#: Published training runs, as near as the examples come to them.
SYSTEMS = {
    "bert_large": "Adam(), loss='mse', ipus=8, replicas=2, micro_batches=32, shard_optimizer=True, "
    "memory_proportion=0.34, dims={'batch': 512}",
    "resnet50": "LARS(), replicas=256, micro_batches=2, memory_proportion=0.15, dims={'batch': 10240}",
}


@functools.cache
def system_estimate(name: str, folder: Path) -> Cost:
    session = f"TrainingSession(sys.argv[1], {SYSTEMS[name]}, target='bow', {_TRAINING})"
    work = f"from ipusim import LARS, Adam, TrainingSession\nassert {session}.estimate().memory.fits"
    return measured(work, with_external_data(folder, name))


def _llama_config(hidden: int, layers: int, heads: int, feed_forward: int, vocabulary: int) -> dict[str, object]:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": feed_forward}
    return {"model_type": "llama", "num_attention_heads": heads, "vocab_size": vocabulary, **sizes}


_GROUPED = {"num_key_value_heads": 8}
_EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
#: The sizes in the configs of Llama 2 7B, Llama 3 70B and Mixtral 8x7B.
DECODERS = {
    "7b": _llama_config(4096, 32, 32, 11008, 32000),
    "70b": _llama_config(8192, 80, 64, 28672, 128256) | _GROUPED,
    "8x7b": _llama_config(4096, 32, 32, 14336, 32000) | _GROUPED | _EXPERTS,
}
_SIZING = """from ipusim import GenerationSession
found = GenerationSession(sys.argv[1], context=2048, ipus="auto").estimate(512).summary()
chip_bytes = found["decode"]["target"]["tiles"] * found["decode"]["memory"]["tile_capacity"]
assert found["fits"] and found["total_ipus"] <= 1.35 * (found["weight_bytes"] + found["cache_bytes"]) / chip_bytes"""


@functools.cache
def decoder_estimate(name: str, folder: Path) -> Cost:
    (path := folder / f"{name}.json").write_text(json.dumps(DECODERS[name]))
    return measured(_SIZING, path)


def system_time(estimate: Callable[[str, Path], Cost], name: str, folder: Path) -> Result:
    work = resnet50(folder)
    reference = ReferenceEvaluator(onnx.load(work.path))
    peer = race(lambda: None, lambda: reference.run(None, work.inputs), rounds=2).peer
    return Result(1000 * estimate(name, folder).seconds, peer, "ms")


def system_memory(estimate: Callable[[str, Path], Cost], name: str, folder: Path) -> Result:
    return Result(estimate(name, folder).peak_bytes / MB, 2000, "MB")


def wafer_memory(_folder: Path) -> Result:
    target = "load_target(overrides={'tiles': 512**2, 'exchange.topology': 'mesh'})"
    cost = measured(
        f"assert estimate('example:bert', target={target}).memory.fits", setup="from ipusim import load_target"
    )
    return Result(cost.peak_bytes / MB, 4000, "MB")


def sparse_time(folder: Path) -> Result:
    work = resnet50(folder)
    reference = ReferenceEvaluator(onnx.load(work.path))
    return race(sparse_product(), lambda: reference.run(None, work.inputs), rounds=3)


def run_on_actors(make: Make, folder: Path) -> Result:
    work = make(folder)
    return Result(*on_actors(work.path, work.inputs), "ms")


NODES, ELEMENTS = 20_000, 20_000_000
ROWS = {
    "run/resnet50": Row(partial(warm_run, resnet50, 1), "onnxruntime", 1.6),
    "run/minilm": Row(partial(warm_run, minilm_8x128, 1), "onnxruntime", 1.4),
    "cores/resnet50": Row(partial(warm_run, resnet50, CORES), "onnxruntime", 2),
    "cores/minilm": Row(partial(warm_run, minilm_8x128, CORES), "onnxruntime", 1.6),
    "float16/resnet50": Row(partial(half_run, resnet50), "float32", 1.25),
    "float16/minilm": Row(partial(half_run, minilm_8x128), "float32", 1.25),
    "token/smollm2": Row(decoder_token, "NumPy's product", 3),
    "step/minilm": Row(training_step, "PyTorch", 2.5),
    "logsumexp/axis0": Row(partial(log_sum_exp_run, 0), "NumPy", 1.5),
    "logsumexp/axis1": Row(partial(log_sum_exp_run, 1), "NumPy", 1.5),
    "start/help": Row(partial(start_up, "--help"), "import numpy, onnx", 1),
    "start/example": Row(partial(start_up, "run example:logsumexp"), "import numpy, onnx", 2),
    "nodes/time": Row(partial(tenfold_time, layers, NODES), "a tenth as many", 12),
    "nodes/space": Row(partial(tenfold_memory, layers, NODES), "a tenth as many", 12),
    "elements/time": Row(partial(tenfold_time, elements, ELEMENTS), "a tenth as many", 12),
    "elements/space": Row(partial(tenfold_memory, elements, ELEMENTS), "a tenth as many", 12),
    "memory/resnet50": Row(partial(peak_memory, resnet50), "4 x weights + 500 MB", 1),
    "memory/minilm": Row(partial(peak_memory, minilm_8x128), "4 x weights + 500 MB", 1),
    "compile/resnet50": Row(partial(compile_time, resnet50), "onnx.reference run", 2),
    "compile/minilm": Row(partial(compile_time, minilm_8x128), "onnx.reference run", 2),
    "estimate/resnet50": Row(partial(estimate_time, resnet50), "onnx.reference run", 1),
    "estimate/batch32": Row(partial(estimate_at_batch_32, resnet50), "estimate at batch 1", 1.5),
    "estimate/layers": Row(estimate_of_96_layers, "6 equal layers", 4),
    "advice/resnet50": Row(advice_at_batch_400, "onnx.reference run", 10),
    "advice/nodes": Row(advice_for_many_nodes, "its estimate", 10),
    "llama/time": Row(llama_time, "ResNet-50's estimate", 20),
    "llama/space": Row(llama_memory, "2 GB", 1),
    **{
        f"training/{name}": Row(partial(system_time, system_estimate, name), "onnx.reference run", 15)
        for name in SYSTEMS
    },
    **{f"space/{name}": Row(partial(system_memory, system_estimate, name), "2 GB", 1) for name in SYSTEMS},
    **{f"sizing/{n}": Row(partial(system_time, decoder_estimate, n), "onnx.reference run", 15) for n in DECODERS},
    **{f"space/{name}": Row(partial(system_memory, decoder_estimate, name), "2 GB", 1) for name in DECODERS},
    "mesh/space": Row(wafer_memory, "4 GB", 1),
    "sparse/product": Row(sparse_time, "onnx.reference run", 3),
    "ray/resnet50": Row(partial(run_on_actors, resnet50), "local run", 4),
    "ray/message": Row(lambda _: Result(*(1000 * each for each in small_message()), "us"), "a plain Ray call", 0.5),
    "ray/pipeline": Row(lambda _: Result(*minilm_pipeline(), "ms"), "local run", 0.7),
}


def hardware() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return f"{named[1] if named else platform.processor() or platform.machine()}, {CORES} cores, {platform.system()}"


def line(name: str, ours: str, theirs: str, peer: str, ratio: str, limit: str, verdict: str = "") -> None:
    print(f"{name:<21}{ours:>10}{theirs:>10} {peer:<21}{ratio:>7}{limit:>7}  {verdict}".rstrip(), flush=True)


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
    print("One thread each but in cores/, best of a few turns. ResNet-50 at batch 1, MiniLM at 8 x 128.\n")
    line("Row", "ipusim", "Against", "", "Ratio", "Limit")
    missed = False
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        for name, row in ROWS.items():
            if words and not any(word in name for word in words):
                continue
            ours, peer, unit = row.measure(Path(folder))
            over = ours / peer > row.limit
            missed |= over
            figures = f"{ours:,.0f} {unit}", f"{peer:,.0f} {unit}", row.peer, f"{ours / peer:.2f}", f"{row.limit:g}"
            line(name, *figures, "OVER" if over else "ok")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
