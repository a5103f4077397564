"""Prints a profile, and the outputs that came with it."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import typer
from rich.console import Console, RenderableType

from ipusim.cli.advising import Advise, advised, show_advice
from ipusim.cli.show_options import ShowOptions
from ipusim.dtypes import Array, is_float
from ipusim.profiling import terminal
from ipusim.profiling.comparison import comparison
from ipusim.profiling.files import save_profile
from ipusim.profiling.listing import schedule_lines
from ipusim.profiling.profile import Profile
from ipusim.reports.page import save_report
from ipusim.reports.perfetto import save_trace
from ipusim.reports.tables import save_operators

_OUTPUTS_SHOWN = 12
_VALUES_SHOWN = 4


def show(
    profile: Profile,
    options: ShowOptions,
    outputs: Mapping[str, Array] | None = None,
    extras: Mapping[str, object] | None = None,
    ops: Sequence[str] = (),
    advise: Advise | None = None,
) -> Profile:
    """`extras` are further keys of the JSON, and `ops` are the lines of the operator graph.

    Returns the profile with what `advise` found.
    """
    try:
        show_lines(ops, options)
        show_schedule(profile, options)
        if not options.json:
            Console().print(terminal.summary(profile, None if outputs is None else _outputs_table(outputs)))
        profile = advised(profile, advise) if advise else profile
    finally:  # Neither a closed pipe nor Ctrl-C in the search loses the files.
        save_files(profile, options)
    if options.json:
        typer.echo(json.dumps({**profile.summary(), **(extras or {})}, indent=2))
    elif advise and profile.memory.fits:
        show_advice(profile)
    return profile


def show_lines(lines: Sequence[str], options: ShowOptions) -> None:
    """JSON has standard output to itself."""
    if lines:
        Console(stderr=options.json).out(*lines, "", sep="\n", highlight=False)


def show_schedule(profile: Profile, options: ShowOptions) -> None:
    if options.show_schedule:
        show_lines(list(schedule_lines(profile)), options)


def save_files(profile: Profile, options: ShowOptions) -> None:
    for save, path in (
        (save_profile, options.profile),
        (save_report, options.report),
        (save_trace, options.trace),
        (save_operators, options.csv),
    ):
        if path is not None:
            save(profile, path)


def show_comparison(before: Profile, after: Profile, options: ShowOptions) -> None:
    if options.report is not None:
        save_report(after, options.report, baseline=before)
    if options.json:
        typer.echo(json.dumps(comparison(before, after), indent=2))
    else:
        Console().print(terminal.compared(before, after))


def _outputs_table(outputs: Mapping[str, Array]) -> RenderableType:
    rows = [(name, f"{array.dtype}{list(array.shape)}", _glimpse(array)) for name, array in outputs.items()]
    if len(rows) > _OUTPUTS_SHOWN:
        rows[_OUTPUTS_SHOWN:] = [(f"and {len(rows) - _OUTPUTS_SHOWN:,} more", "", "")]
    return terminal.table(["Output", "Type", "Values"], rows, text_columns=3)


def _glimpse(array: Array) -> str:
    """The first few values. NaN and infinity are counted, as they would seldom be among those."""
    floats = is_float(array.dtype)
    words = [f"{float(value):.4g}" if floats else str(value) for value in array.flat[:_VALUES_SHOWN]]
    if array.size > _VALUES_SHOWN:
        words.append("...")
        counts = {"NaN": np.isnan(array).sum(), "infinite": np.isinf(array).sum()} if floats else {}
        words += [f"({count:,} {kind})" for kind, count in counts.items() if count]
    return " ".join(words) or "none"
