"""`ipusim generate`."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from ipusim.cli.options import BackendOptions, DecoderOptions, DecoderSizes, ModelOptions
from ipusim.cli.show_options import Advice, ShowNumerics, ShowOps, ShowOptions
from ipusim.errors import Error
from ipusim.support.progress import Progress

if TYPE_CHECKING:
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
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face folder, hub id or config.json, or an ONNX decoder.")
    ],
    machine: DecoderOptions,
    text: TextOptions,
    sizes: DecoderSizes,
    backend: BackendOptions,
    showing: ShowOptions,
    prompt: Annotated[list[str] | None, _text(metavar="TEXT", help="What to continue. Repeatable.")] = None,
    estimate: Annotated[bool, _text("--estimate", help="Only size and time the model. It needs no weights.")] = False,
    show_ops: ShowOps = False,
    numerics: ShowNumerics = False,
    advice: Advice = None,
) -> None:
    """Generate text with a language model on simulated tiles, and print its speed and memory.

    The files of --report, --profile, --trace and --csv are of decoding. Prefill's have .prefill before the extension.
    """
    from ipusim.cli.advising import if_wanted, report_misfit
    from ipusim.cli.generated import Streamer, for_prefill, print_texts, show_estimate
    from ipusim.cli.numerics import show_numerics
    from ipusim.cli.opening import opening
    from ipusim.cli.sparing import check_spared
    from ipusim.generation.session import GenerationSession

    prompts, options = prompt or [], ModelOptions(model, set=machine.set, options=machine.options)
    if not estimate and (not prompts or sizes.prompt_tokens is not None):
        raise Error("give a --prompt to continue, or --estimate with --prompt-tokens")
    if numerics and (estimate or not prompts):
        raise Error("--numerics follows a --prompt through the weights, so it does not go with --estimate")
    prefill_files = {f"{flag} of prefill": path for flag, path in for_prefill(showing).files().items()}
    check_spared(showing.files() | prefill_files, options, is_decoder=True)
    results: list[Generation] = []
    with contextlib.ExitStack() as bar:
        keywords, progress = bar.enter_context(opening(options, backend))
        del keywords["dims"]
        context, prompt_tokens = _lengths(model, prompts, text, sizes)
        batch_size = _batch_size(len(prompts), machine) if sizes.batch_size is None else sizes.batch_size
        # The bar would draw over the line that the text is on, so it ends with the first token.
        streamer = Streamer(bar.close) if len(prompts) == 1 and not showing.json else None
        keywords |= {"context": context, "batch_size": batch_size, "chunk_tokens": sizes.chunk_tokens}
        with GenerationSession(model, **keywords) as session:
            for each in prompts:
                session.tokenize(each, chat=text.chat)  # A bad prompt is refused before the compiler's long work.
            found = session.estimate(prompt_tokens)
            ops = session.operator_graph() if show_ops else []
            findings = session.numerics(prompts, chat=text.chat) if numerics else None
            is_refused = not found.fuller.memory.fits and (estimate or not backend.allow_oom)
            if not estimate and not is_refused:
                counter = _counter(progress, len(prompts) * text.max_new_tokens)
                try:
                    results = session.generate(prompts, **vars(text), on_token=streamer or counter)
                except Error:  # The findings may say why the logits are not finite.
                    if findings:
                        show_numerics(findings)
                    raise
    if results and streamer:
        streamer.finish(results[0])
    elif not showing.json:
        print_texts(results)
    needed = min(prompt_tokens + text.max_new_tokens, context)
    advise = if_wanted(lambda: session.advice(needed), advice, machine.options, fits=not is_refused)
    suggestions = show_estimate(found, prompt_tokens, showing, ops, results, findings, advise)
    if is_refused:
        report_misfit(found.fuller, suggestions, is_estimate=estimate)


def _lengths(model: str, prompts: Sequence[str], text: TextOptions, sizes: DecoderSizes) -> tuple[int, int]:
    """The context, and the tokens of the longest prompt."""
    from ipusim.generation.lengths import lengths
    from ipusim.generation.opening import open_language_model
    from ipusim.generation.text import Text

    prompt_tokens = sizes.prompt_tokens
    if prompts and prompt_tokens is None:
        tokenizer = Text(open_language_model(model, 1).files)
        prompt_tokens = max(1, *(len(tokenizer.encode(each, is_chat=text.chat)) for each in prompts))
    return lengths(sizes.context, prompt_tokens, text.max_new_tokens)


def _batch_size(prompts: int, machine: DecoderOptions) -> int | None:
    """Room for all prompts, with as many in each micro-batch and replica."""
    parts = machine.options["micro_batches"] * machine.options["replicas"]
    return math.ceil(prompts / parts) * parts if prompts and parts > 0 else None


def _counter(progress: Progress, total: int) -> Callable[..., None]:
    done = itertools.count(1)
    return lambda *_: progress("Generating", next(done), total)
