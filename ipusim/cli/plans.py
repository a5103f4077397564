"""`ipusim plans`."""

import dataclasses
import json
from typing import Annotated

import typer

from ipusim.cli.options import Gradients, InferenceOptions, result_option


def plans(
    model: InferenceOptions,
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node with a matmul or a convolution.")],
    grad: Gradients = None,
    as_json: Annotated[bool, result_option("--json", help="Print the plans as JSON.")] = False,
) -> None:
    """List ways to split a node's product over the tiles, with their cycles and memory."""
    from rich.console import Console

    import ipusim
    from ipusim.cli.opening import given_inputs, opening
    from ipusim.profiling.terminal import table
    from ipusim.profiling.words import size

    inputs = given_inputs(model)
    with opening(model) as (keywords, _):
        found = ipusim.plans(model.model, node, inputs, gradients=grad or (), **keywords)
    if as_json:
        typer.echo(json.dumps([dataclasses.asdict(plan) for plan in found], indent=2))
        return
    rows = [
        (
            "*" * plan.is_chosen,
            ",".join(f"{axis}:{parts}" for axis, parts in plan.split.items()),
            f"{plan.tiles:,}",
            f"{plan.cycles:,}",
            size(plan.temporary_bytes),
            "yes" if plan.fits else "no",
        )
        for plan in found
    ]
    console = Console()
    console.print(table(["", "Split", "Tiles", "Cycles", "Temporary", "Fits"], rows, text_columns=2))
    console.print("\n* is the plan that runs. --split NODE=SPLIT forces another.", style="dim", highlight=False)
