"""`ipusim tune`."""

import shlex
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import typer

from ipusim.cli.options import DecoderSizes, Gradients, ModelOptions, PoolOptions, result_option
from ipusim.cli.streams import say
from ipusim.errors import Error
from ipusim.options import OPTIONS
from ipusim.support.kinds import SWITCH

if TYPE_CHECKING:
    from ipusim.tuning.tuner import Tuned, Tuner

JSON_FORMAT = 1
_SHOWN, _INTERRUPTED = 8, 130

_search = partial(typer.Option, rich_help_panel="Search")


@dataclass(frozen=True)
class TunedModel(ModelOptions):
    """An option that is not given may vary."""

    DEFAULTS: ClassVar = dict.fromkeys(name for name, option in OPTIONS.items() if option.kind is not SWITCH)


@dataclass(frozen=True)
class SearchOptions:
    goal: Annotated[str, _search(metavar="throughput|latency|energy", help="What to make best.")] = "throughput"
    max_ipus: Annotated[
        int | None, _search(metavar="N", help="The most chips, in all.", show_default="those of the given options")
    ] = None
    max_latency_seconds: Annotated[
        float | None,
        _search("--max-latency-seconds", "--max-latency", metavar="X", help="Take nothing with a longer latency."),
    ] = None
    allow: Annotated[
        list[str] | None,
        _search(metavar="OPTION", help="Let precision, partials, quantize or optimizer-precision vary. Repeatable."),
    ] = None
    vary: Annotated[
        list[str] | None, _search(metavar="KEY=VALUES", help="Try only these values, as a sweep does. Repeatable.")
    ] = None
    train: Annotated[bool, _search("--train", help="Tune a step of training.")] = False
    optimizer: Annotated[
        str | None, _search(metavar="NAME", help="Its optimiser, as `train` names it.", show_default="adam")
    ] = None
    loss: Annotated[str | None, _search(metavar="NAME", help="Its loss.", show_default="cross_entropy")] = None
    generate: Annotated[bool, _search("--generate", help="Tune generation, of a MODEL that `generate` takes.")] = False
    json: Annotated[bool, result_option("--json", help="Print the results as JSON, alone on standard output.")] = False
    report: Annotated[
        str | None, result_option(metavar="F.html", help="Write a page that plots throughput against latency.")
    ] = None


def tune(
    model: TunedModel, options: SearchOptions, sizes: DecoderSizes, pool: PoolOptions, grad: Gradients = None
) -> None:
    """Find the batch, chips and options with the best throughput, latency or energy. What you give stays fixed.

    For example: ipusim tune example:bert --max-ipus 4 --max-latency 0.005
    """
    from ipusim.cli.opening import given_inputs, load_plugins, model_keywords
    from ipusim.cli.progress_bar import working
    from ipusim.cli.sparing import checked_grid
    from ipusim.sweeps.opening import open_study
    from ipusim.training.optimizers import optimizer_named
    from ipusim.tuning.api import open_tuner
    from ipusim.tuning.page import save_page

    trains = options.train or options.optimizer is not None
    if not options.generate and sizes != DecoderSizes():
        raise Error("--context, --batch-size and the counts of tokens are for --generate; --dim sets other sizes")
    if options.generate and model.plugin:
        raise Error("`generate` has no --plugin, so that does not go with --generate")
    if options.loss and not trains:
        raise Error("--loss is for --train")
    space = checked_grid(options.vary, {"--report": options.report}, model, is_decoder=options.generate)
    keywords = model_keywords(model)
    dims, overrides = keywords.pop("dims"), keywords.pop("overrides")
    given = {name: value for name, value in keywords.items() if _is_given(name, value)}
    optimizer = optimizer_named(options.optimizer or "adam")() if trains else None
    inputs, generate = given_inputs(model), asdict(sizes) if options.generate else None
    with working() as progress:
        progress("Reading the model", 0, 0)
        load_plugins(model.plugin)
        loss = options.loss or "cross_entropy"
        study = open_study(model.model, inputs, dims, grad or (), optimizer, loss, generate, overrides, given)
        limits = options.max_ipus, options.max_latency_seconds
        tuner = open_tuner(study, options.goal, *limits, options.allow or (), space or None)
        found = tuner.run(pool.backend, pool.actors, pool.address, progress)
    fixed = {"plugin": model.plugin, "inputs": model.inputs, "input": model.input, "dims": dims, "set": model.set}
    fixed |= {"grad": grad, "optimizer": options.optimizer, "loss": options.loss, **(generate or {}), **given}
    start = _command(model.model, "generate" if generate else "train" if trains else "estimate", fixed)
    if options.report is not None:
        save_page(model.model, tuner, found, _finished(start, found[0]), options.report)
    _print_json(tuner, found, start) if options.json else _print_table(tuner, found, start)
    if not tuner.is_complete:
        say(f"The search stopped after {len(tuner.trials)} estimates, so there may be better.")
    if tuner.is_interrupted:
        raise typer.Exit(_INTERRUPTED)


def _is_given(name: str, value: Any) -> bool:
    return value != OPTIONS[name].default if OPTIONS[name].kind is SWITCH else value not in (None, {})


def _command(model: str, name: str, fixed: dict[str, Any]) -> str:
    """All of the command that estimates a result, except for what the search chose."""
    from ipusim.search.flags import flags_of

    words = shlex.join(["ipusim", name, model, *["--estimate"] * (name != "estimate")])
    given = {key: value for key, value in fixed.items() if value is not None and (key, value) != ("ipus", "auto")}
    return f"{words} {flags_of(given)}".rstrip()


def _finished(start: str, tuned: "Tuned") -> str:
    return f"{start} {tuned.flags}".rstrip()


def _print_json(tuner: "Tuner", found: "list[Tuned]", start: str) -> None:
    import json

    results = [
        {"command": _finished(start, each)} | {key: value for key, value in vars(each).items() if key != "overflow"}
        for each in found
    ]
    counts = {"configurations": len(tuner.search.space), "estimates": len(tuner.trials), "complete": tuner.is_complete}
    document = {"format": JSON_FORMAT, **counts, "results": results}
    typer.echo(json.dumps(document, indent=2, default=lambda target: target.name))


def _print_table(tuner: "Tuner", found: "list[Tuned]", start: str) -> None:
    from rich.console import Console

    from ipusim.profiling.terminal import table
    from ipusim.profiling.words import printable
    from ipusim.tuning.page import cautions, cells, conclusion, headings

    # Options that change no figure would fill the table with ties.
    distinct: dict[tuple[str, ...], list[str]] = {}
    for row in map(cells, found):
        distinct.setdefault(tuple(row[1:]), row)
    Console().print(table(headings(tuner), list(distinct.values())[:_SHOWN]))
    for caution in cautions(found[0]):
        typer.echo(f"\n{caution}")
    # Not through rich, which would break the command's line.
    typer.echo(f"\n{conclusion(tuner)} The best:\n\n  {printable(_finished(start, found[0]))}")
