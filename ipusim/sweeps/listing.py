"""A sweep's rows as people read them, for the terminal and the page."""

from collections import Counter
from collections.abc import Sequence

from ipusim.profiling.words import counted, metric, size
from ipusim.sweeps.study import COLUMNS, DOES_NOT_FIT, FAILED, FITS, Row


def varied_keys(rows: Sequence[Row]) -> list[str]:
    return [key for key in rows[0] if key not in COLUMNS]


def value_text(value: object) -> str:
    """As `--vary` takes it."""
    if isinstance(value, float):
        return f"{value:.10g}" if abs(value) < 1e6 else f"{value:g}" if float(f"{value:g}") == value else repr(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def point_text(row: Row, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={value_text(row[key])}" for key in keys)


def figures(row: Row) -> dict[str, str]:
    """By heading. A figure that the point lacks is empty."""
    if row["cycles"] is None:
        return dict.fromkeys(("Chips", "Cycles", "Time", "Samples/s", "Fullest tile", "Of limit"), "")
    return {
        "Chips": str(row["total_ipus"]),
        "Cycles": f"{'' if row['exact'] else '~'}{row['cycles']:,}",
        "Time": metric(row["seconds"], "s"),
        "Samples/s": metric(row["samples_per_second"], "").strip() if row["samples_per_second"] else "",
        "Fullest tile": size(row["max_tile_bytes"]),
        "Of limit": f"{row['max_tile_bytes'] / row['tile_capacity']:,.0%}",
    }


def listed(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Headings and cells: the varied values, the status, and those figures that say something."""
    keys, cells = varied_keys(rows), [figures(row) for row in rows]
    shown = [heading for heading in cells[0] if any(own[heading] for own in cells)]
    if all(row["total_ipus"] in (None, 1) for row in rows) or all(
        row["total_ipus"] in (None, row.get("ipus")) for row in rows
    ):
        shown = [heading for heading in shown if heading != "Chips"]
    body = [
        [*(value_text(row[key]) for key in keys), row["status"], *(own[heading] for heading in shown)]
        for row, own in zip(rows, cells, strict=True)
    ]
    return [*keys, "Status", *shown], body


def conclusions(rows: Sequence[Row]) -> list[str]:
    counts = Counter(row["status"] for row in rows)
    words = {FITS: "fitting", DOES_NOT_FIT: "not fitting", FAILED: "failed"}
    tally = ", ".join(f"{counts[status]:,} {word}" for status, word in words.items() if counts[status])
    lines, keys = [f"{counted(len(rows), 'point')}: {tally}."], varied_keys(rows)
    if fitting := [row for row in rows if row["status"] == FITS]:
        quickest = min(fitting, key=lambda row: row["seconds"])
        busiest = max(fitting, key=lambda row: row["samples_per_second"] or 0)
        lines.append(f"Shortest time that fits: {figures(quickest)['Time']}, with {point_text(quickest, keys)}.")
        if (busiest["samples_per_second"] or 0) > (quickest["samples_per_second"] or 0):
            rate = figures(busiest)["Samples/s"]
            lines.append(f"Most samples a second that fit: {rate}, with {point_text(busiest, keys)}.")
    return lines
