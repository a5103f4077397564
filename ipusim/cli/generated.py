"""Prints what a decoder generated and how quickly, and saves the files of its two programs."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import typer
from rich.console import Console

from ipusim.cli.advising import Advise, advised, show_advice
from ipusim.cli.numerics import show_numerics
from ipusim.cli.show_options import ShowOptions
from ipusim.cli.showing import save_files, show_lines, show_schedule
from ipusim.generation.estimate import GenerationEstimate
from ipusim.generation.session import Generation
from ipusim.numerics.findings import Numerics
from ipusim.profiling import terminal
from ipusim.profiling.profile import Suggestion
from ipusim.profiling.words import counted, metric, printable, size

# What a terminal would obey. Tabs and line ends are part of the text, as are the joiners of many scripts.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Streamer:
    """Prints the text of one prompt as it grows. `before` is called first, to clear the terminal's line."""

    def __init__(self, before: Callable[[], object]) -> None:
        self._before, self._printed = before, 0

    def __call__(self, _: int, so_far: Generation) -> None:
        # The bytes of a character may come in several tokens, and decode to this until all are there.
        self._print((so_far.text or "").rstrip("\N{REPLACEMENT CHARACTER}"))

    def finish(self, result: Generation) -> None:
        self._print(result.text or "")
        print("\n")

    def _print(self, text: str) -> None:
        self._before()
        print(_as_text(text[self._printed :]), end="", flush=True)
        self._printed = max(self._printed, len(text))


def print_texts(results: Sequence[Generation]) -> None:
    for number, result in enumerate(results, 1):
        print(f"After prompt {number}:\n{_as_text(result.text or '')}\n")


def _as_text(text: str) -> str:
    return _CONTROL.sub(lambda control: printable(control[0]), text)


def for_prefill(showing: ShowOptions) -> ShowOptions:
    """The files that are named are those of decoding. Prefill's lie beside them, as `page.prefill.html` does."""
    named = {flag.removeprefix("--"): path for flag, path in showing.files().items() if path is not None}
    beside: dict[str, Any] = {name: ".prefill".join(os.path.splitext(path)) for name, path in named.items()}  # noqa: PTH122
    return replace(showing, **beside)


def show_estimate(
    estimate: GenerationEstimate,
    prompt_tokens: int,
    showing: ShowOptions,
    ops: Sequence[str],
    results: Sequence[Generation],
    findings: Numerics | None,
    advise: Advise | None,
) -> tuple[Suggestion, ...] | None:
    """After generated text there are only the main figures, so that the text stays on the screen.

    Returns what `advise` found, which the profile of decoding keeps.
    """
    try:
        show_lines(ops, showing)
        is_summarised = not results and not showing.json
        for heading, profile in (("One chunk of prefill", estimate.prefill), ("One step of decoding", estimate.decode)):
            if is_summarised or showing.show_schedule:
                show_lines([heading, "=" * len(heading)], showing)
            show_schedule(profile, showing)
            if is_summarised:
                Console().print(terminal.summary(profile), "")
        if not showing.json:
            typer.echo("\n".join(_main_figures(estimate, prompt_tokens)))
            if findings:
                show_numerics(findings)
        estimate = replace(estimate, decode=advised(estimate.decode, advise)) if advise else estimate
    finally:
        save_files(estimate.prefill, for_prefill(showing))
        save_files(estimate.decode, showing)
    summary = estimate.summary()
    if showing.json:
        generated = [{"tokens": each.tokens, "text": each.text} for each in results]
        extras = {"results": generated, "numerics": findings and findings.summary()}
        typer.echo(json.dumps(summary | {key: each for key, each in extras.items() if each}, indent=2))
    elif summary["fits"]:
        show_advice(estimate.decode)
    return estimate.decode.suggestions


def _main_figures(estimate: GenerationEstimate, prompt_tokens: int) -> list[str]:
    summary, decode = estimate.summary(), estimate.decode
    first, further = (metric(summary[f"time_{name}_token_seconds"], "s") for name in ("to_first", "per"))
    prefill_joules, token_joules = (metric(summary[f"joules_{name}_token"], "J") for name in ("to_first", "per"))
    context, chunks = int(dict(decode.settings)["context"]), counted(estimate.chunks, "chunk")
    fullest_bytes = estimate.fuller.memory.max_tile_bytes
    verdict = f"{'fits' if summary['fits'] else 'DOES NOT FIT'} on {counted(summary['total_ipus'], 'chip')}"
    return [
        f"Model: {estimate.parameters:,} parameters in {size(estimate.weight_bytes)}",
        f"Cache: {size(estimate.cache_bytes)}, for {counted(decode.samples, 'prompt')} and a context of {context:,}",
        f"Memory: {verdict}; the fullest tile needs {size(fullest_bytes)} of its {size(decode.memory.capacity_bytes)}",
        f"First token: after {first}, for {counted(prompt_tokens, 'token')} of prompt in {chunks}",
        f"Each further token: {further}, or {summary['tokens_per_second']:,.1f} tokens/s in all",
        f"Energy: {prefill_joules} for the prefill, and {token_joules} for each further token",
    ]
