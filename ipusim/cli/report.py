"""`ipusim report`."""

from typing import Annotated

import typer

from ipusim.cli.show_options import ShowOptions


def report(
    file: Annotated[str, typer.Argument(metavar="PROFILE", help="A file that --profile wrote.")], showing: ShowOptions
) -> None:
    """Print the summary of a saved profile."""
    from ipusim.cli.showing import show
    from ipusim.profiling.files import load_profile

    show(load_profile(file), showing)
