"""`ipusim report`."""

from typing import Annotated

import typer

from ipusim.cli.show_options import ShowOptions
from ipusim.errors import Error
from ipusim.support.files import check_apart


def report(
    file: Annotated[str, typer.Argument(metavar="PROFILE", help="A file that --profile wrote.")],
    showing: ShowOptions,
    other: Annotated[
        str | None, typer.Argument(metavar="[AFTER]", help="A second profile, to compare with the first.")
    ] = None,
) -> None:
    """Show a saved profile as a summary, a page or a trace, or compare two."""
    from ipusim.cli.showing import show, show_comparison
    from ipusim.profiling.files import load_profile

    written = showing.files()
    check_apart(written, {})
    # A profile may be saved over itself, which brings it to the current format.
    check_apart({**written, "--profile": None}, {"the profile": file, "the second profile": other})
    if other is None:
        show(load_profile(file), showing)
        return
    for flag, value in {**written, "--show-schedule": showing.show_schedule}.items():
        if value and flag != "--report":
            raise Error(f"{flag} is for one profile, but two were named; a comparison takes --json and --report")
    show_comparison(load_profile(file), load_profile(other), showing)
