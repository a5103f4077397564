"""`ipusim generate`."""

import json
import sys
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from ipusim.cli.options import BackendOptions, DecoderOptions, ModelOptions
from ipusim.cli.show_options import ShowOptions
from ipusim.errors import Error

if TYPE_CHECKING:
    from ipusim.generation.estimate import GenerationEstimate
    from ipusim.generation.session import Generation

_text = partial(typer.Option, rich_help_panel="Text")


@dataclass(frozen=True)
class TextOptions:
    """The fields are keywords of `GenerationSession.generate`."""

    max_new_tokens: Annotated[int, _text(metavar="N", help="The most tokens to add to each prompt.")] = 20
    temperature: Annotated[float, _text(metavar="X", help="Sample, by --seed. 0 takes the likeliest token.")] = 0.0
    top_k: Annotated[int | None, _text(metavar="N", help="Sample from so many of the likeliest tokens.")] = None
    top_p: Annotated[float, _text(metavar="X", help="Sample from the likeliest tokens that have this share.")] = 1.0
    ignore_eos: Annotated[bool, _text("--ignore-eos", help="Go on after the end token.")] = False
    chat: Annotated[bool, _text("--chat", help="Put each prompt in the model's chat template.")] = False


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face folder, hub id or config.json.")],
    machine: DecoderOptions,
    text: TextOptions,
    backend: BackendOptions,
    showing: ShowOptions,
    prompt: Annotated[list[str] | None, _text(metavar="TEXT", help="What to continue. Repeatable.")] = None,
    context: Annotated[int, _text(metavar="N", help="The tokens that the cache holds for each prompt.")] = 256,
    batch_size: Annotated[
        int | None, _text(metavar="N", help="The prompts that run at once.", show_default="all")
    ] = None,
    estimate: Annotated[bool, _text("--estimate", help="Only size and time the model. It needs no weights.")] = False,
    prompt_tokens: Annotated[int | None, _text(metavar="N", help="For --estimate: the prompt's length.")] = None,
) -> None:
    """Generate text with a language model on simulated tiles, and print its speed and memory."""
    from ipusim.cli.opening import opening
    from ipusim.generation.session import GenerationSession

    if not estimate and (not prompt or prompt_tokens is not None):
        raise Error("give a --prompt to continue, or --estimate with --prompt-tokens")
    parts = machine.options["micro_batches"] * machine.options["replicas"]
    batch_size = -(-len(prompt or [""]) // max(parts, 1)) * parts if batch_size is None else batch_size
    results: list[Generation] = []
    printer = _Printer() if len(prompt or ()) == 1 and not showing.json else None
    with opening(ModelOptions(model, set=machine.set, options=machine.options), backend) as (keywords, _):
        del keywords["dims"]
        with GenerationSession(model, context=context, batch_size=batch_size, **keywords) as session:
            longest = max((len(session.tokenize(each, chat=text.chat)) for each in prompt or ()), default=1)
            found = session.estimate(longest if prompt_tokens is None else prompt_tokens)
            if prompt and not estimate:
                results = session.generate(prompt, **vars(text), on_token=printer)
    _show(found, results, showing)


class _Printer:
    """Prints each token as it comes, once its characters are whole."""

    def __init__(self) -> None:
        self._printed, self._file = 0, sys.stdout

    def __call__(self, _: int, so_far: "Generation") -> None:
        text = (so_far.text or "").rstrip("\N{REPLACEMENT CHARACTER}")
        typer.echo(_as_text(text[self._printed :]), file=self._file, nl=False)
        self._printed = max(self._printed, len(text))


def _as_text(text: str) -> str:
    from ipusim.profiling.words import printable

    return "\n".join(map(printable, text.split("\n")))


def _show(estimate: "GenerationEstimate", results: list["Generation"], showing: ShowOptions) -> None:
    """The files and the tables are those of decoding."""
    from ipusim.cli.showing import save_files, show
    from ipusim.profiling.words import counted, metric, size

    summary = estimate.summary()
    if showing.json:
        save_files(estimate.decode, showing)
        generated = [{"tokens": each.tokens, "text": each.text} for each in results]
        typer.echo(json.dumps(summary | ({"results": generated} if results else {}), indent=2))
        return
    lines = [f"Prompt {number}:{_as_text(each.text or '')}\n" for number, each in enumerate(results, 1)]
    lines = ["\n"] if len(lines) == 1 else lines
    held = f"{size(estimate.weight_bytes)}, with a cache of {size(estimate.cache_bytes)}"
    first, each = (metric(summary[f"time_{name}_token_seconds"], "s") for name in ("to_first", "per"))
    lines += [
        f"Model: {estimate.parameters:,} parameters in {held}",
        f"Chips: {summary['total_ipus']}, on which it {'fits' if summary['fits'] else 'DOES NOT FIT; try --ipus auto'}",
        f"First token: after {first}, in {counted(estimate.chunks, 'chunk')} of prefill",
        f"Each further token: {each}, or {summary['tokens_per_second']:,.1f} tokens/s in all",
        "\nThe rest is of one step of decoding.\n",
    ]
    typer.echo("\n".join(lines))
    show(estimate.decode, showing)
