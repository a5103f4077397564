"""`ipusim sweep`."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import typer

from ipusim.cli.options import DecoderSizes, Gradients, ModelOptions, PoolOptions, result_option
from ipusim.errors import Error
from ipusim.options import OPTIONS

JSON_FORMAT = 1
_CAUSES_SHOWN = 5

_sweep = partial(typer.Option, rich_help_panel="Sweep")


@dataclass(frozen=True)
class SweptModel(ModelOptions):
    """Without a default here, the precision is float32 for an ONNX model and float16 for generation."""

    DEFAULTS: ClassVar = {"precision": None}


@dataclass(frozen=True)
class SweepOptions:
    vary: Annotated[
        list[str],
        _sweep(
            metavar="KEY=VALUES",
            help="An option, a dimension or a value of the target, with a list (a,b,c) or a range "
            "(FIRST:LAST, FIRST:LAST:STEP, FIRST:LAST:xFACTOR). Repeat it for a grid.",
        ),
    ]
    optimizer: Annotated[
        str | None, _sweep(metavar="NAME", help="Estimate a training step with this optimiser, as `train` names it.")
    ] = None
    loss: Annotated[str, _sweep(metavar="NAME", help="The loss of that step.")] = "cross_entropy"
    generate: Annotated[bool, _sweep("--generate", help="Estimate generation, with a MODEL that `generate` takes.")] = (
        False
    )
    json: Annotated[bool, result_option("--json", help="Print the rows as JSON, alone on standard output.")] = False
    csv: Annotated[str | None, result_option(metavar="F.csv", help="Save the rows.")] = None
    report: Annotated[str | None, result_option(metavar="F.html", help="Write a page with charts.")] = None


def sweep(
    model: SweptModel, options: SweepOptions, sizes: DecoderSizes, pool: PoolOptions, grad: Gradients = None
) -> None:
    """Estimate a model over a grid of options, dimensions or values of the target.

    For example: ipusim sweep example:mlp --vary batch=1:256:x4 --vary precision=float32,float16
    """
    from ipusim.cli.sparing import checked_grid
    from ipusim.reports.tables import save_table
    from ipusim.sweeps.page import save_page
    from ipusim.sweeps.study import FAILED

    if not options.generate and sizes != DecoderSizes():
        raise Error(
            "--context, --batch-size and the counts of tokens are for --generate; --dim sets an ONNX model's sizes"
        )
    written = {"--csv": options.csv, "--report": options.report}
    grid = checked_grid(options.vary, written, model, is_decoder=options.generate)
    rows = _rows(model, grid, options, sizes, pool, grad or [])
    if options.csv is not None:
        save_table(list(rows[0]), [list(row.values()) for row in rows], options.csv)
    if options.report is not None:
        save_page(model.model, rows, options.report, _fixed(model, options, sizes, grad))
    if options.json:
        _print_json(model.model, rows)
    else:
        _print_table(rows)
    if all(row["status"] == FAILED for row in rows):
        raise Error(f"every point failed; the first: {rows[0]['message']}")


def _fixed(model: ModelOptions, options: SweepOptions, sizes: DecoderSizes, gradients: list[str] | None) -> str:
    """The flags that were given for all points."""
    from ipusim.search.flags import flags_of

    changed = {name: value for name, value in model.options.items() if value != OPTIONS[name].default}
    loss = options.optimizer and options.loss
    given = {"dims": model.dim, "set": model.set, "grad": gradients, "optimizer": options.optimizer, "loss": loss}
    return flags_of({name: value for name, value in (changed | given | asdict(sizes)).items() if value is not None})


def _rows(
    model: ModelOptions,
    grid: dict[str, list[object]],
    options: SweepOptions,
    sizes: DecoderSizes,
    pool: PoolOptions,
    gradients: Sequence[str],
) -> list[dict[str, Any]]:
    from ipusim.cli.opening import given_inputs, load_plugins, model_keywords
    from ipusim.cli.progress_bar import working
    from ipusim.sweeps import running
    from ipusim.training.optimizers import optimizer_named

    keywords = model_keywords(model)
    keywords |= {
        "optimizer": None if options.optimizer is None else optimizer_named(options.optimizer)(),
        "loss": options.loss,
        "generate": asdict(sizes) if options.generate else None,
        **asdict(pool),
    }
    inputs = given_inputs(model)
    with working() as progress:
        progress("Reading the model", 0, 0)
        load_plugins(model.plugin)
        return running.sweep(model.model, grid, inputs, gradients=gradients, progress=progress, **keywords)


def _print_json(model: str, rows: Sequence[dict[str, Any]]) -> None:
    import json

    from ipusim.sweeps.listing import varied_keys

    typer.echo(json.dumps({"format": JSON_FORMAT, "model": model, "keys": varied_keys(rows), "rows": rows}, indent=2))


def _print_table(rows: Sequence[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.measure import Measurement
    from rich.text import Text

    from ipusim.profiling.terminal import table
    from ipusim.profiling.words import printable
    from ipusim.sweeps.listing import conclusions, listed, point_text, varied_keys

    keys, (headings, cells) = varied_keys(rows), listed(rows)
    causes = defaultdict(list)
    for row in rows:
        if row["cycles"] is None:
            causes[row["message"]].append(row)
    lines = conclusions(rows)
    for message, own in list(causes.items())[:_CAUSES_SHOWN]:
        more = f" and {len(own) - 1:,} more" * (len(own) > 1)
        lines += f"No estimate for {point_text(own[0], keys)}{more}: {message}".split("\n")
    if len(causes) > _CAUSES_SHOWN:
        lines.append("--csv and --json give the causes of the other failures.")
    console = Console()
    shown = table([printable(heading) for heading in headings], cells, text_columns=len(keys) + 1)
    # A table that is squeezed into the terminal's width would lose digits, so a wide one runs over.
    shown.width = Measurement.get(console, console.options.update_width(sys.maxsize), shown).maximum
    Console(width=max(console.width, shown.width)).print(shown)
    console.print(Text("\n".join(["", *map(printable, lines)])))
