"""`ipusim ops`, `ipusim targets` and `ipusim examples`."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from ipusim.cli.options import Plugins


def ops(
    plugin: Plugins = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the table for the manual.")] = False,
) -> None:
    """List ONNX's operators, with how each runs or why it does not."""
    from ipusim.cli.opening import load_plugins
    from ipusim.ops import catalog

    load_plugins(plugin)
    if markdown:
        typer.echo(catalog.markdown(), nl=False)
    else:
        _print_list(["Operator", "Opsets", "How"], catalog.catalog(), text_columns=3)


def targets(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="A built-in target or a TOML file.")] = None,
) -> None:
    """List the built-in chips, or print one as a TOML file to edit."""
    from ipusim.targets import BUILT_IN, load_target, target_toml

    if name is not None:
        typer.echo(target_toml(load_target(name)).encode(), nl=False)  # TOML is UTF-8, whatever the locale.
        return
    rows = [
        (t.name, t.description, f"{t.tiles:,}", f"{t.clock_hz / 1e9:.2f} GHz", f"{t.tile_memory_bytes // 1024} KiB")
        for t in map(load_target, BUILT_IN)
    ]
    _print_list(["Target", "Chip", "Tiles", "Clock", "Tile memory"], rows)


def examples() -> None:
    """List the built-in models."""
    from ipusim.examples import EXAMPLES

    _print_list(["Model", "Description"], [(f"example:{name}", each.description) for name, each in EXAMPLES.items()])


def _print_list(headings: list[str], rows: Iterable[Sequence[str]], text_columns: int = 2) -> None:
    from rich.console import Console

    from ipusim.profiling.terminal import table

    Console().print(table(headings, rows, text_columns=text_columns))
