"""Runs random graphs, or damaged files, through ipusim, and prints a line of JSON for each seed.

python scripts/fuzz.py graphs 0 20000 > graphs.jsonl
python scripts/fuzz.py batches 0 5000 > batches.jsonl     with micro-batches, replicas, pins and threads
python scripts/fuzz.py systems 0 5000 > systems.jsonl     with tensor parallelism, offloading and I/O tiles
python scripts/fuzz.py kernels 0 5000 > kernels.jsonl     single calls of the compiled kernels
python scripts/fuzz.py profile 0 1000 > profiles.jsonl
python scripts/fuzz.py count graphs.jsonl profiles.jsonl
python scripts/fuzz.py graphs 17                          one seed, with its model and its traceback
"""

import argparse
import json
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:1] = [str(ROOT), str(ROOT / "tests")]  # In its own folder, this script would hide tests/fuzz.

from fuzz.batches import check_in_parts, make_batch_trial  # noqa: E402
from fuzz.damaged import KINDS, Hang, try_file  # noqa: E402
from fuzz.graphs import check_trial, make_trial  # noqa: E402
from fuzz.kernels import check_kernel, make_kernel_trial  # noqa: E402
from fuzz.systems import check_system, make_system_trial  # noqa: E402

TRIALS = {
    "graphs": (make_trial, check_trial),
    "batches": (make_batch_trial, check_in_parts),
    "systems": (make_system_trial, check_system),
    "kernels": (make_kernel_trial, check_kernel),
}


def attempt(kind, seed, folder, line):
    if kind in TRIALS:
        make, check = TRIALS[kind]
        trial = make(seed)
        if kind != "kernels":
            line["operators"] = [node.op_type for step in trial.g.steps for node in step.nodes]
        line["notes"] = check(trial)
    else:
        line["notes"] = [f"{kind}: {try_file(kind, seed, folder)}"]


def run(kind, seeds):
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            line, start = {"kind": kind, "seed": seed}, time.process_time()
            try:
                attempt(kind, seed, Path(folder), line)
            except (Exception, Hang) as error:  # noqa: BLE001
                frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
                ours = [frame for frame in frames if Path(frame.filename).is_relative_to(ROOT)][-1]
                place = f"{Path(ours.filename).name}:{ours.name}"
                line["fault"] = f"{type(error).__name__} in {place}: {' '.join(str(error).split())[:300]}"
            print(json.dumps(line | {"seconds": round(time.process_time() - start, 3)}), flush=True)


def show(kind, seed):
    folder, line = Path(tempfile.mkdtemp()), {}
    print(TRIALS[kind][0](seed) if kind in TRIALS else f"The files are in {folder}")
    attempt(kind, seed, folder, line)
    print(line)


def count(paths):
    lines = [json.loads(line) for path in paths for line in Path(path).read_text().splitlines()]
    faults = [line for line in lines if "fault" in line]
    operators = {name for line in lines for name in line.get("operators", ())}
    seconds = sum(line["seconds"] for line in lines)
    print(f"{len(lines)} tried in {seconds:.0f} CPU seconds, with {len(operators)} operators; {len(faults)} failed")
    for note, times in sorted(Counter(note for line in lines for note in line.get("notes", ())).items()):
        print(f"{times:7} {note}")
    for line in faults:
        print(f"{line['kind']} {line['seed']}: {line['fault']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=[*TRIALS, *KINDS, "count"])
    parser.add_argument("arguments", nargs="+", metavar="SEED|FILE")
    options = parser.parse_args()
    if options.kind == "count":
        count(options.arguments)
    elif len(options.arguments) == 1:
        show(options.kind, int(options.arguments[0]))
    else:
        run(options.kind, range(*map(int, options.arguments)))
