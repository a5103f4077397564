"""The results of `tune` as people read them."""

from ipusim.profiling.words import metric, size
from ipusim.tuning.tuner import Tuned, Tuner


def headings(tuner: Tuner) -> list[str]:
    return ["Configuration", f"{tuner.unit.capitalize()}/s", "Latency", "Chips", "Fullest tile"]


def cells(tuned: Tuned) -> list[str]:
    throughput = f"{tuned.throughput:,.{0 if tuned.throughput >= 100 else 2}f}"
    figures = throughput, metric(tuned.latency_seconds, "s"), f"{tuned.total_ipus:,}", size(tuned.max_tile_bytes)
    return [tuned.flags or "as given", *figures]


def conclusion(tuner: Tuner) -> str:
    return f"{len(tuner.trials):,} of {len(tuner.search.space):,} configurations were estimated."


def save_page(model: str, tuner: Tuner, start: str, path: str) -> None:
    raise NotImplementedError
