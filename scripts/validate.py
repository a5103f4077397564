"""Scores the cost model against published figures, and draws the plot in docs/cost-model.md."""

import argparse
import csv
import runpy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

# The median and 90th percentile of each kind's error may not pass these: today's figures, rounded up.
LIMITS = {
    "gemm": (0.047, 0.12),
    "fc": (0.040, 0.16),
    "conv": (0.048, 0.16),
    "reduce": (0.130, 0.16),
    "pool": (0.045, 0.27),
    "memory": (0.145, 0.43),
}
HARDWARE_LIMIT = 0.07
TRAINING_LIMIT = 0.40


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as table:
        return list(csv.DictReader(table))


def score(folder: Path, row: dict[str, str]) -> dict[str, float]:
    """A row's signed errors, by kind."""
    sys.dont_write_bytecode = True
    errors = runpy.run_path(str(folder / "score.py"))["errors"]([row])
    return {kind: signed[0] for kind, signed in errors.items()}


def score_system(folder: Path, row: dict[str, str]) -> tuple[float, float]:
    """A whole system's signed error of time, and how full its fullest tile is."""
    sys.dont_write_bytecode = True
    sys.path.append(str(folder))
    with tempfile.TemporaryDirectory() as scratch:
        summary, error = runpy.run_path(str(folder / "score_systems.py"))["estimate"](row, Path(scratch))
    return error, summary["memory"]["max_tile_bytes"] / summary["memory"]["tile_capacity"]


def plot(tables: dict[str, list[tuple[dict[str, str], dict[str, float]]]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
    for panel, (title, scored) in zip(panels, tables.items(), strict=True):
        for kind in dict.fromkeys(row["kind"] for row, _ in scored):
            points = [(float(row["cycles"]), errors[kind]) for row, errors in scored if row["kind"] == kind]
            published, error = np.array(points).T
            panel.loglog(published, published * (1 + error), "o", markersize=4, alpha=0.75, label=kind)
        ends = np.array(panel.get_xlim())
        panel.fill_between(ends, 0.8 * ends, 1.2 * ends, color="0.9", zorder=0, label="within 20%")
        panel.set(title=title, xlabel="Published cycles", ylabel="ipusim's cycles", xlim=ends, ylim=ends)
        panel.legend()
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=f"{__doc__} Exits 1 if an error is over its limit.")
    parser.add_argument("folder", type=Path, help="holds the published tables and their scorers")
    parser.add_argument("--plot", type=Path, metavar="F.png", help="also draw the plot; needs matplotlib")
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        simulated, measured = (
            list(zip(rows, pool.map(partial(score, arguments.folder), rows), strict=True))
            for rows in (read(arguments.folder / f"{name}_cycles.csv") for name in ("poplibs", "hardware"))
        )
        trainings = [row for row in read(arguments.folder / "systems.csv") if row["kind"] == "training"]
        systems = list(pool.map(partial(score_system, arguments.folder), trainings))
    over = []
    for kind, limits in LIMITS.items():
        sizes = np.abs([errors[kind] for _, errors in simulated if kind in errors])
        median, tail = np.quantile(sizes, [0.5, 0.9])
        print(f"{kind:16} {len(sizes):3} rows  median {median:6.1%}  p90 {tail:6.1%}")
        if median > limits[0] or tail > limits[1]:
            over.append(kind)
    for row, errors in measured:
        print(f"{row['name']:16} hardware  {errors[row['kind']]:+7.1%}")
        if abs(errors[row["kind"]]) > HARDWARE_LIMIT:
            over.append(row["name"])
    for row, (error, fullest) in zip(trainings, systems, strict=True):
        print(f"{row['name']:24} time {error:+7.1%}  fullest tile {fullest:4.0%}")
        if abs(error) > TRAINING_LIMIT or fullest > 1:
            over.append(row["name"])
    if arguments.plot:
        plot({"Graphcore's simulator (IPUModel)": simulated, "Measured on hardware": measured}, arguments.plot)
    if over:
        print(f"The error has grown past its limit for: {', '.join(over)}", file=sys.stderr)
    return int(bool(over))


if __name__ == "__main__":
    sys.exit(main())
