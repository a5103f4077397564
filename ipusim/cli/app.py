"""The commands, and the options that come before them."""

from typing import Annotated

import typer

from ipusim.cli.estimate import estimate
from ipusim.cli.generate import generate
from ipusim.cli.groups import Debug, as_command
from ipusim.cli.lists import examples, ops, targets
from ipusim.cli.plans import plans
from ipusim.cli.report import report
from ipusim.cli.run import run
from ipusim.cli.sweep import sweep
from ipusim.cli.train import train
from ipusim.cli.tune import tune

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})

for _function in (run, estimate, train, generate, plans, report, sweep, tune, ops, targets, examples):
    app.command()(as_command(_function))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        try:
            typer.echo(f"ipusim {metadata.version('ipusim')}")
        except metadata.PackageNotFoundError:
            typer.echo("ipusim (not installed, so of no known version)")
        raise typer.Exit


@app.callback(epilog="Start with: ipusim run example:mlp")
def _ipusim(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: Debug = False,
) -> None:
    """Run ONNX models and language models on a simulated IPU, and estimate their cycles and tile memory."""
