"""Searches for better options once the summary is on the screen, and reports a program that does not fit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rich.console import Console

from ipusim.cli.progress_bar import working
from ipusim.cli.streams import say
from ipusim.errors import DoesNotFitError
from ipusim.profiling import terminal
from ipusim.profiling.fit import why_not
from ipusim.profiling.profile import Profile, Suggestion
from ipusim.search.choices import savers_off

Advise = Callable[[], tuple[Suggestion, ...]]


def if_wanted(advise: Advise, flag: bool | None, options: Mapping[str, Any], *, fits: bool) -> Advise | None:
    """Without `--advice` or `--no-advice`, it searches if the program does not fit or an option saves memory."""
    is_short = not fits or any(savers_off({**options, "offload": options["offload"] or ()}))
    return advise if (is_short if flag is None else flag) else None


def advised(profile: Profile, advise: Advise) -> Profile:
    with working():
        return replace(profile, suggestions=advise())


def show_advice(profile: Profile) -> None:
    """For a program that fits. For one that does not, `report_misfit` lists the changes."""
    for section in terminal.advice(profile):
        Console().print("", section)


def report_misfit(profile: Profile, suggestions: tuple[Suggestion, ...] | None, *, is_estimate: bool) -> None:
    """A program that does not fit is an error, but only a note for an estimate."""
    if not is_estimate:
        raise DoesNotFitError(why_not(profile, suggestions))
    say(f"Note: {why_not(profile, suggestions)}")
