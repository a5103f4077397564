"""Prints what `run --numerics` found."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.text import Text

from ipusim.numerics.findings import Fault, NodeError, Numerics, Sparing, Trial
from ipusim.profiling.profile import Operator
from ipusim.profiling.terminal import table
from ipusim.profiling.words import counted, label, printable

_NODES_SHOWN, _AMPLIFIERS_SHOWN = 10, 5
_REFERENCE = "those with --precision float32 and no --quantize"
_AMPLIFYING = (
    "Usual causes are terms that cancel, large exponents, small divisors, and a norm\n"
    "of a few very large values. Sparing only these nodes seldom helps."
)


def show_numerics(numerics: Numerics) -> None:
    console = Console()
    for part in (*_errors(numerics), *_amplifiers(numerics.amplifiers), *_sparing(numerics.sparing)):
        # The terminal wraps long lines itself, so that they can be copied whole.
        console.print(part, soft_wrap=isinstance(part, Text))


def _line(text: str, heading: str = "") -> Text:
    return Text.assemble((f"\n{heading}  " if heading else "", "bold"), printable(text))


def _errors(numerics: Numerics) -> Iterator[RenderableType]:
    yield _line(_verdict(numerics), "Numerics")
    rows = [
        (row.name, f"{row.own_error:.2g}", f"{row.error:.2g}", f"{row.largest:.4g}", f"{row.flushed:.1%}")
        for row in numerics.nodes[:_NODES_SHOWN]
        if row.own_error or row.error
    ]
    if rows:
        yield table(["Node", "Own error", "In all", "Largest", "Flushed"], rows)
        yield Text("Errors are relative to float32. Flushed values are zero only in half precision.", "dim")
    else:
        yield _line("No node differs from float32.")


def _verdict(numerics: Numerics) -> str:
    if not (first := numerics.first_fault):
        return "No node overflows or makes a NaN."
    nodes: dict[tuple[str, str], list[Fault]] = defaultdict(list)
    for fault in numerics.faults:
        nodes[fault.name, fault.type].append(fault)
    deeds, later = ", and to ".join(map(_deed, nodes[first.name, first.type])), len(nodes) - 1
    return f"{first.name} ({first.type}) is the first to {deeds}." + (
        f" {later:,} later node(s) overflow or make a NaN too." if later else ""
    )


def _deed(fault: Fault) -> str:
    if fault.magnitude is None:
        return f"{'hold' if fault.type == 'Input' else 'make'} a NaN, in {fault.count:,} value(s)"
    size = "beyond even float32" if fault.magnitude == math.inf else f"up to {fault.magnitude:.4g}"
    return f"overflow, in {fault.count:,} value(s) {size}"


def _amplifiers(nodes: Sequence[NodeError]) -> Iterator[RenderableType]:
    if not nodes:
        return
    shown = nodes[:_AMPLIFIERS_SHOWN]
    yield _line(
        f"An operand's error grows in {counted(len(nodes), 'node')}{', most in these' * (len(nodes) > len(shown))}:",
        "Amplified",
    )
    rows = [
        (label(Operator(node.name, node.type)), node.inherited_from or "", f"{node.inherited:.2g}", _factor(node))
        for node in shown
    ]
    yield table(["Node", "Operand from", "Its error", "Times"], rows, text_columns=2)
    yield Text(_AMPLIFYING, "dim")


def _factor(node: NodeError) -> str:
    return f"{float(f'{node.amplification:.2g}'):,g}"


def _sparing(sparing: Sparing | None) -> Iterator[RenderableType]:
    if not sparing:
        return
    before, after = sparing.before, sparing.suggestion
    if before and after:
        nodes = counted(len(after.nodes), "more node" if before.keep_float32 else "node")
        yield _line(f"After {counted(len(sparing.trials), 'trial')}, keep {nodes} in float32:", "Sparing")
        yield _line(f"  {after.flags}")
        yield table(["Measured", "Now", "With that", "Change"], _changes(before, after))
        yield _line(" ".join(_outcome(sparing, after)))
    elif before and before.error <= sparing.usual_error:
        likeness = f"within {before.error:.2g} of" if before.error else "the same as"
        yield _line(f"There is nothing to gain: the outputs are {likeness} {_REFERENCE}.", "Sparing")
    elif before and (sparing.trials or not sparing.failure):
        yield _line(f"{_harm(before)} {_disappointment(sparing.trials)}", "Sparing")
    if before and before.fits and (misfit := _better_misfit(sparing.trials, after or before)):
        yield _line(
            f"With {misfit.flags} the error is {misfit.error:.2g}, but the model does not fit: "
            f"a tile needs {misfit.max_tile_bytes:,} bytes."
        )
    if sparing.failure:
        yield _line(f"The search stopped, because a run failed: {sparing.failure}", "Sparing")


def _changes(before: Trial, after: Trial) -> Iterator[tuple[str, str, str, str]]:
    def row(name: str, old: int, new: int) -> tuple[str, str, str, str]:
        return name, f"{old:,}", f"{new:,}", f"{new / old - 1:+.1%}" if old else ""

    yield "Error of the outputs", f"{before.error:.2g}", f"{after.error:.2g}", ""
    if before.not_finite:
        yield "NaN or infinite outputs", f"{before.not_finite:,}", f"{after.not_finite:,}", ""
    if before.prefill_cycles is not None and after.prefill_cycles is not None:
        yield row("Cycles of prefill", before.prefill_cycles, after.prefill_cycles)
    yield row("Cycles" if before.prefill_cycles is None else "Cycles of decoding", before.cycles, after.cycles)
    yield row("Bytes in the fullest tile", before.max_tile_bytes, after.max_tile_bytes)
    if before.total_ipus != after.total_ipus:
        yield row("Chips", before.total_ipus, after.total_ipus)


def _outcome(sparing: Sparing, after: Trial) -> Iterator[str]:
    yield "The model fits." if after.fits else "The model does not fit, with that or without."
    if sparing.faults:
        first = sparing.faults[0]
        yield f"{first.name} ({first.type}) is then the first to {_deed(first)}."
    elif sparing.faults is not None:
        yield "No node overflows or makes a NaN any more."
    if after.error > sparing.usual_error:
        yield f"The error stays above the {sparing.usual_error:g} that is usual for the type."


def _harm(before: Trial) -> str:
    if before.not_finite:
        return f"{before.not_finite:,} value(s) of the outputs are NaN or infinite, and are not in float32."
    return f"The outputs differ by {before.error:.2g} from {_REFERENCE}."


def _disappointment(trials: Sequence[Trial]) -> str:
    if not trials:
        return "No node was found that --keep-float32 could help."
    fitted = "" if all(each.fits for each in trials) else " and fitted"
    text = f"In {counted(len(trials), 'trial')}, no --keep-float32 helped much{fitted}."
    best = min((each for each in trials if each.fits), key=lambda each: each.error, default=None)
    if best and best.error < math.inf:
        text += f" The best spares {counted(len(best.nodes), 'node')} and leaves {best.error:.2g}."
    return text


def _better_misfit(trials: Sequence[Trial], chosen: Trial) -> Trial | None:
    """One that would be worth more chips."""
    better = (each for each in trials if not each.fits and each.error < chosen.error / 2)
    return min(better, key=lambda each: len(each.nodes), default=None)
