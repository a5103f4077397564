"""A sweep's rows as people read them, for the terminal and the page."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from ipusim.profiling.words import counted, metric, size
from ipusim.sweeps.study import COLUMNS, DOES_NOT_FIT, FAILED, FITS, GENERATION_COLUMNS, Row

_COLUMNS = {
    "Chips": "total_ipus",
    "Cycles": "cycles",
    "Time": "seconds",
    "Samples/s": "samples_per_second",
    "First token": "time_to_first_token_seconds",
    "Per token": "time_per_token_seconds",
    "Tokens/s": "samples_per_second",
    "J/run": "energy_joules",
    "J/sample": "joules_per_sample",
    "J/token": "joules_per_sample",
    "Fullest tile": "max_tile_bytes",
}


def varied_keys(rows: Sequence[Row]) -> list[str]:
    return list(takewhile(lambda key: key not in COLUMNS, rows[0]))


def is_generation(row: Row) -> bool:
    return all(column in row for column in GENERATION_COLUMNS)


def value_text(value: object) -> str:
    """As `--vary` takes it."""
    if isinstance(value, float):
        return f"{value:.10g}" if abs(value) < 1e6 else f"{value:g}" if float(f"{value:g}") == value else repr(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def point_text(row: Row, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={value_text(row[key])}" for key in keys)


def figures(row: Row) -> dict[str, str]:
    """By heading. A figure that the point lacks is empty, and a point without an estimate has none."""
    if row["cycles"] is None:
        return {}
    rate = metric(row["samples_per_second"], "").strip() if row["samples_per_second"] else ""
    if is_generation(row):
        first, further = (metric(row[f"time_{name}_token_seconds"], "s") for name in ("to_first", "per"))
        speed = {"First token": first, "Per token": further, "Tokens/s": rate}
    else:
        cycles = f"{'' if row['exact'] else '~'}{row['cycles']:,}"
        speed = {"Cycles": cycles, "Time": metric(row["seconds"], "s"), "Samples/s": rate}
    return {
        "Chips": str(row["total_ipus"]),
        **speed,
        f"J/{energy_unit(row)}": metric(joules(row), "J"),
        "Fullest tile": size(row["max_tile_bytes"]),
        "Of limit": f"{row['max_tile_bytes'] / row['tile_capacity']:,.0%}",
    }


def joules(row: Row) -> float:
    """For one `energy_unit`."""
    return float(row[_COLUMNS[f"J/{energy_unit(row)}"]])


def energy_unit(row: Row) -> str:
    return "token" if is_generation(row) else "run" if row["joules_per_sample"] is None else "sample"


def listed(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Headings and cells: the varied values, the status, and those figures that say something."""
    keys, cells = varied_keys(rows), [figures(row) for row in rows]
    shown = [heading for heading in max(cells, key=len) if any(own.get(heading) for own in cells)]
    is_one_chip = all(row["total_ipus"] in (None, 1) for row in rows) and not is_generation(rows[0])
    if is_one_chip or all(row["total_ipus"] in (None, row.get("ipus")) for row in rows):
        shown = [heading for heading in shown if heading != "Chips"]
    body = [
        [*(value_text(row[key]) for key in keys), row["status"], *(own.get(heading, "") for heading in shown)]
        for row, own in zip(rows, cells, strict=True)
    ]
    return [*keys, "Status", *shown], body


def best_point(rows: Sequence[Row]) -> Row | None:
    """Of those that fit, the one with the most throughput; of equals, the quickest on the fewest chips."""
    fitting = (row for row in rows if row["status"] == FITS)
    return min(fitting, key=lambda r: (-(r["samples_per_second"] or 0), r["seconds"], r["total_ipus"]), default=None)


def sort_keys(row: Row, headings: Sequence[str]) -> list[float | str | None]:
    """What the cells of `listed` are sorted by. None is for a figure that the point lacks."""
    keys, own = varied_keys([row]), figures(row)
    values = [
        row[key] if type(row[key]) in (int, float) and math.isfinite(row[key]) else value_text(row[key]) for key in keys
    ]

    def figure(heading: str) -> float | None:
        if not own.get(heading):
            return None
        return float(row["max_tile_bytes"] / row["tile_capacity"] if heading == "Of limit" else row[_COLUMNS[heading]])

    return [*values, row["status"], *map(figure, headings[len(keys) + 1 :])]


def conclusions(rows: Sequence[Row]) -> list[str]:
    counts = Counter(row["status"] for row in rows)
    words = {FITS: "fitting", DOES_NOT_FIT: "not fitting", FAILED: "failed"}
    tally = ", ".join(f"{counts[status]:,} {word}" for status, word in words.items() if counts[status])
    lines, keys = [f"{counted(len(rows), 'point')}: {tally}."], varied_keys(rows)

    def best(row: Row, heading: str) -> str:
        return f"{figures(row)[heading]}, with {point_text(row, keys)}"

    if busiest := best_point(rows):
        fitting = [row for row in rows if row["status"] == FITS]
        quickest = min(fitting, key=lambda row: row["seconds"])
        time, time_heading, unit = "time", "Time", "samples"
        if is_generation(quickest):
            time, time_heading, unit = "time per token", "Per token", "tokens"
            first = min(fitting, key=lambda row: row["time_to_first_token_seconds"])
            lines.append(f"Soonest first token that fits: {best(first, 'First token')}.")
        lines.append(f"Shortest {time} that fits: {best(quickest, time_heading)}.")
        if (busiest["samples_per_second"] or 0) > (quickest["samples_per_second"] or 0):
            lines.append(f"Most {unit} a second that fit: {best(busiest, f'{unit.title()}/s')}.")
        if joules(thriftiest := min(fitting, key=joules)) < joules(busiest):
            each = energy_unit(thriftiest)
            lines.append(f"Least energy for a {each} that fits: {best(thriftiest, f'J/{each}')}.")
    return lines
