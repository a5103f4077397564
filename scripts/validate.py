"""Scores the cost model against published figures, and draws the plot in docs/accuracy.md."""

import argparse
import csv
import runpy
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

Row = dict[str, str]
#: Values of the model come from the first. The second were known when its formulas were chosen, and the third were not.
PARTS = FITTED, IN_VIEW, SET_ASIDE = "fitted", "in view", "set aside"


class Score(NamedTuple):
    name: str
    group: str
    #: Above 0, ipusim's figure is the higher.
    error: float
    #: One of `PARTS`.
    part: str
    #: For a whole model, how full its fullest tile is.
    fullest: float | None = None


class Group(NamedTuple):
    """The sizes of error that are aimed at, and those past which the script fails: today's figures, rounded up."""

    kinds: tuple[str, ...]
    #: The median, the 90th percentile and the worst.
    aims: tuple[float | None, float | None, float | None]
    #: The median and the worst, of all its rows.
    limits: tuple[float, float]


GROUPS = {
    "Inference": Group(("inference",), (0.10, None, 0.20), (0.11, 0.23)),
    "Decoding": Group(("decode",), (0.20, None, 0.35), (0.36, 0.39)),
    "Training": Group(("training",), (0.15, None, 0.35), (0.11, 0.15)),
    "Recurrent layers and embeddings": Group(("simulator",), (0.15, None, 0.35), (0.06, 0.10)),
    "Matmuls and dense layers": Group(("gemm", "fc"), (0.04, 0.15, 0.50), (0.045, 0.72)),
    "Convolutions": Group(("conv",), (0.04, 0.15, 0.50), (0.045, 0.30)),
    "Reductions and pools": Group(("reduce", "pool"), (0.10, 0.20, 0.50), (0.09, 0.39)),
    "Memory": Group(("memory",), (0.10, None, None), (0.09, 0.50)),
    "Small programs on hardware": Group(("hardware",), (None, None, None), (0.01, 0.09)),
}
_GROUP_OF = {kind: name for name, group in GROUPS.items() for kind in group.kinds}


def read(path: Path) -> list[Row]:
    with path.open(newline="") as table:
        return list(csv.DictReader(table))


def is_set_aside(row: Row) -> bool:
    """A third of PopLibs' workloads, each on all of its chips."""
    return zlib.crc32(f"{row['kind']} {row['params']}".encode()) % 3 == 0


def score_operator(folder: Path, row: Row) -> list[Score]:
    sys.dont_write_bytecode = True
    errors = runpy.run_path(str(folder / "score.py"))["errors"]([row])
    if "source" in row:
        return [Score(row["name"], _GROUP_OF["hardware"], errors[row["kind"]][0], FITTED)]
    part = SET_ASIDE if is_set_aside(row) else FITTED
    return [Score(row["name"], _GROUP_OF[kind], signed[0], part) for kind, signed in errors.items()]


def score_system(folder: Path, row: Row) -> list[Score]:
    sys.dont_write_bytecode = True
    sys.path.append(str(folder))
    with tempfile.TemporaryDirectory() as scratch:
        summary, error = runpy.run_path(str(folder / "score_systems.py"))["estimate"](row, Path(scratch))
    fullest = summary["memory"]["max_tile_bytes"] / summary["memory"]["tile_capacity"]
    return [
        Score(row["name"], _GROUP_OF[row["kind"]], error, FITTED if row["model"] == "embedding" else IN_VIEW, fullest)
    ]


def figures(scores: Sequence[Score]) -> list[float]:
    return list(np.quantile(np.abs([each.error for each in scores]), [0.5, 0.9, 1]))


def table(scores: Sequence[Score]) -> Iterator[str]:
    yield f"{'':32}{'part':>10}{'rows':>5}{'median':>8}{'p90':>8}{'worst':>8}"
    for name, group in GROUPS.items():
        own = [each for each in scores if each.group == name]
        parts = {part: members for part in PARTS if (members := [each for each in own if each.part == part])}
        for part, members in (parts | {"all": own} if len(parts) > 1 else parts).items():
            found = figures(members)
            is_out = any(aim is not None and figure > aim for figure, aim in zip(found, group.aims, strict=True))
            cells = "".join(f"{figure:8.1%}" for figure in found)
            yield f"{name:32}{part:>10}{len(members):5}{cells}{'  past its aim' * is_out}"


def plot(scores: Sequence[Score], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panel = plt.subplots(figsize=(9, 4.6), layout="constrained")
    names, random = list(GROUPS), np.random.default_rng(0)
    for part, colour in zip(PARTS, ("0.7", "C1", "C0"), strict=True):
        own = [each for each in scores if each.part == part]
        heights = [names.index(each.group) for each in own] + random.uniform(-0.25, 0.25, len(own))
        panel.plot(
            [100 * each.error for each in own], heights, "o", markersize=4, label=part.capitalize(), color=colour
        )
    panel.axvspan(-10, 10, color="0.93", zorder=0, label="Within 10%")
    panel.set(yticks=range(len(names)), yticklabels=names, xlabel="Error of ipusim against the published figure, in %")
    panel.invert_yaxis()
    panel.legend()
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=f"{__doc__} Exits 1 if an error is over its limit.")
    parser.add_argument("folder", type=Path, help="holds the published tables and their scorers")
    parser.add_argument("--plot", type=Path, metavar="F.png", help="also draw the plot; needs matplotlib")
    arguments = parser.parse_args()
    folder = arguments.folder
    with ProcessPoolExecutor() as pool:
        systems = pool.map(partial(score_system, folder), read(folder / "systems.csv"))
        rows = read(folder / "hardware_cycles.csv") + read(folder / "poplibs_cycles.csv")
        scores = [each for own in (*systems, *pool.map(partial(score_operator, folder), rows)) for each in own]
    for each in scores:
        if each.fullest is not None or each.group == _GROUP_OF["hardware"]:
            print(f"{each.name:32}{each.error:+8.1%}{f'  fullest tile {each.fullest:.0%}' if each.fullest else ''}")
    print("", *table(scores), sep="\n")
    if arguments.plot:
        plot(scores, arguments.plot)
    over = [f"{each.name} does not fit" for each in scores if (each.fullest or 0) > 1]
    for name, group in GROUPS.items():
        median, _, worst = figures([each for each in scores if each.group == name])
        over += [f"{name} have grown past their limits"] * bool(median > group.limits[0] or worst > group.limits[1])
    print(*over, sep="\n", end="\n" * bool(over), file=sys.stderr)
    return int(bool(over))


if __name__ == "__main__":
    sys.exit(main())
