"""Tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
import os
from collections.abc import Iterable, Sequence

from ipusim.profiling.breakdown import operator_costs
from ipusim.profiling.profile import Profile, Step, check_profile
from ipusim.support.files import write_whole

_OPERATOR_COLUMNS = (
    "name",
    "type",
    "cycles",
    "share",
    "seconds",
    "compute_cycles",
    "exchange_cycles",
    "sync_cycles",
    "flops",
    "exchange_bytes",
    "supersteps",
    "chips",
    "split",
    "joined",
    "pass",
    "node",
    "own_cycles",
    "energy_joules",
)
# What a spreadsheet takes for the start of a formula. East Asian editions accept the full-width forms too.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def save_operators(profile: Profile, path: str | os.PathLike[str]) -> None:
    """Writes a CSV file with a row for each operator, in the order of `Profile.operators`."""
    check_profile(profile)
    chip, total = profile.chip, profile.cycles.total
    parts: list[list[tuple[Step, int, int]]] = [[] for _ in profile.operators]
    for step in profile.steps:
        flops = step.shared(chip.copies * step.flops * step.trips)
        moved = step.shared((step.link_bytes or chip.copies * int(step.received_bytes.sum())) * step.trips)
        for (row, _), own_flops, own_bytes in zip(step.shares, flops, moved, strict=True):
            parts[row].append((step, own_flops, own_bytes))
    rows = []
    for (operator, cycles, own_cycles, joules), own in zip(operator_costs(profile), parts, strict=True):
        steps = list(dict.fromkeys(step for step, _, _ in own))
        busiest = max(steps, key=lambda step: step.trips * step.trip_cycles.compute, default=None)
        rows.append(
            (
                operator.name,
                operator.type,
                cycles.total,
                cycles.total / total if total else 0.0,
                cycles.total / chip.clock_hz,
                *cycles,
                sum(own_flops for _, own_flops, _ in own),
                sum(own_bytes for _, _, own_bytes in own),
                sum(step.trips for step in steps),
                " ".join(map(str, sorted({number for step in steps for number in step.chips}))),
                busiest.split if busiest else "",
                " + ".join(operator.joined),
                operator.pass_name,
                operator.node,
                own_cycles,
                joules,
            )
        )
    save_table(_OPERATOR_COLUMNS, rows, path)


def save_table(headings: Sequence[str], rows: Iterable[Sequence[object]], path: str | os.PathLike[str]) -> None:
    """Text is quoted and numbers are not. None is an empty cell."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in (headings, *rows))
    with write_whole(path) as file:
        # Without a byte order mark, Excel reads a CSV file in the system's old code page.
        file.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))


def _inert(cell: object) -> object:
    """Quoting does not stop a spreadsheet from evaluating a cell, but an apostrophe in front does."""
    if isinstance(cell, str) and (cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{cell}"
    return cell
