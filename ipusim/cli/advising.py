"""Searches for changes once the summary is on the screen."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rich.console import Console

from ipusim.cli.progress_bar import working
from ipusim.profiling import terminal
from ipusim.profiling.profile import Profile, Suggestion
from ipusim.search.choices import savers_off

Advise = Callable[[], tuple[Suggestion, ...]]


def if_wanted(advise: Advise, flag: bool | None, options: Mapping[str, Any], *, fits: bool) -> Advise | None:
    """Unless the flag says otherwise, there is a search where memory is short, or is being saved."""
    is_short = not fits or any(savers_off({**options, "offload": options["offload"] or ()}))
    return advise if (is_short if flag is None else flag) else None


def advised(profile: Profile, advise: Advise) -> Profile:
    with working():
        return replace(profile, suggestions=advise())


def show_advice(profile: Profile) -> None:
    """For a program that fits. The others' changes are in the error."""
    for section in terminal.advice(profile):
        Console().print("", section)
