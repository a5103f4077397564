"""A profile as text for a terminal of 80 columns or more."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ipusim.profiling.fit import peak_moment
from ipusim.profiling.profile import Operator, Phases, Profile, Step

_OPERATORS_SHOWN = 8
_TYPES_SHOWN = 8
_TENSORS_SHOWN = 5
_MAX_TILES_LISTED = 16
_MAX_CELL_CHARACTERS = 160
_KINDS = {
    "resident": "stays on the tile",
    "temporary": "temporary",
    "exchange": "from other tiles",
    "code": "estimated",
}
_CAVEAT = "Cycles and memory are estimates, calibrated on published figures."


def printable(text: str) -> str:
    """Writes control characters as escapes, so that a terminal shows them instead of obeying them."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> Table:
    """Cells are plain text, never markup. The columns after the first `text_columns` hold figures."""
    result = Table(box=None, pad_edge=False)
    for number, heading in enumerate(headings):
        is_text = number < text_columns
        result.add_column(Text(heading), justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in rows:
        result.add_row(*(Text(_shortened(printable(cell))) for cell in row))
    return result


def summary(profile: Profile, outputs: RenderableType | None = None) -> RenderableType:
    """The target, `outputs` if there are any to show, where the cycles go, and the memory."""
    chip = profile.chip
    sections = [
        _headed("Target", f"{chip.name}, {_counted(chip.tiles, 'tile')} at {_metric(chip.clock_hz, 'Hz')}"),
        outputs,
        *_cycles(profile),
        *_operators(profile),
        *_memory(profile),
        Group(*(Text(printable(note), "dim") for note in (*profile.notes, _CAVEAT))),
    ]
    spaced = [part for section in sections if section is not None for part in (section, Text())]
    return Group(*spaced[:-1])


def _cycles(profile: Profile) -> Iterator[RenderableType]:
    figures, cycles = profile.summary(), profile.cycles
    seconds = figures["seconds"]
    headline = f"{'' if profile.exact else 'about '}{cycles.total:,} in {_counted(figures['supersteps'], 'superstep')}"
    if cycles.total:
        headline += f", or {_metric(seconds, 's')} on the chip at {_metric(figures['flops'] / seconds, 'FLOP/s')}"
    yield _headed("Cycles", headline)
    meanings = (
        "tiles work on their own data",
        f"tiles receive {_size(figures['exchange_bytes'])} from each other",
        "tiles meet before each exchange",
    )
    rows = [
        (phase, meaning, f"{count:,}", _share(count, cycles.total))
        for phase, meaning, count in zip(Phases._fields, meanings, cycles, strict=True)
    ]
    rows.append(("host", "inputs and outputs; not in the total", f"{profile.host_cycles:,}", ""))
    yield table(["Phase", "What happens", "Cycles", "Share"], rows, text_columns=2)


def _operators(profile: Profile) -> Iterator[RenderableType]:
    total = profile.cycles.total
    if not total:
        return
    ranked = sorted(zip(profile.operators, profile.operator_cycles(), strict=True), key=lambda pair: -pair[1].total)
    columns = ["Cycles", "Share", "Compute", "Exchange", "Sync"]

    def figures(costs: Sequence[Phases]) -> list[str]:
        own = Phases(*map(sum, zip(*costs, strict=True)))
        return [f"{own.total:,}", _share(own.total, total), *(_share(phase, own.total) for phase in own)]

    rows = [[_label(operator), *figures([cost])] for operator, cost in ranked[:_OPERATORS_SHOWN]]
    if rest := [cost for _, cost in ranked[_OPERATORS_SHOWN:]]:
        rows.append([_counted(len(rest), "other"), *figures(rest)])
    legend = Text("Share is of all cycles. Compute, Exchange and Sync split the row's own.", "dim")
    yield Group(table(["Costliest operators", *columns], rows), legend)

    by_type = defaultdict(list)
    for operator, cost in ranked:
        by_type[operator.type].append(cost)
    if len(by_type) == len(ranked) <= _OPERATORS_SHOWN:
        return  # It would repeat the table above.
    types = sorted(by_type, key=lambda name: -sum(cost.total for cost in by_type[name]))
    groups = [(name, by_type[name]) for name in types[:_TYPES_SHOWN]]
    if others := types[_TYPES_SHOWN:]:
        groups.append((_counted(len(others), "other"), [cost for name in others for cost in by_type[name]]))
    yield table(
        ["Operator type", "Count", *columns], [[name, f"{len(costs):,}", *figures(costs)] for name, costs in groups]
    )


def _memory(profile: Profile) -> Iterator[RenderableType]:
    memory, tiles = profile.memory, profile.chip.tiles
    capacity, fullest = memory.capacity_bytes, memory.max_tile_bytes
    over = int((memory.peak_bytes > capacity).sum())
    verdict = "fits" if memory.fits else f"DOES NOT FIT: {over:,} of {_counted(tiles, 'tile')} would overflow"
    excess = "" if memory.fits else f": {_size(fullest - capacity)} too much"
    mean, resident = float(memory.peak_bytes.mean()), int(memory.resident_bytes.sum())
    facts = Table.grid(padding=(0, 2))
    facts.add_column(no_wrap=True)
    facts.add_column(overflow="fold")
    for label, fact in (
        ("Fullest tile", f"tile {memory.fullest_tile} needs {_size(fullest)}, {_of(fullest, capacity)}{excess}"),
        ("When", peak_moment(profile)),
        ("Average tile", f"needs {_size(mean)}, {_of(mean, capacity)}"),
        ("Weights", f"{_size(resident)} in all; the tiles have {_size(capacity * tiles)} together"),
    ):
        facts.add_row(label, Text(_shortened(printable(fact))))
    yield Group(_headed("Memory", verdict, "green" if memory.fits else "bold red"), facts)

    held = memory.fullest_tensors
    rows = [(item.name, _KINDS.get(item.kind, item.kind), _size(item.size_bytes)) for item in held[:_TENSORS_SHOWN]]
    if rest := held[_TENSORS_SHOWN:]:
        rows.append((_counted(len(rest), "other"), "", _size(sum(item.size_bytes for item in rest))))
    if rows:
        yield table([f"Largest on tile {memory.fullest_tile} at its peak", "Kind", "Size"], rows, text_columns=2)


def schedule_lines(profile: Profile) -> Iterator[str]:
    """The supersteps under their operators. These are lines, as rich takes seconds over a table of this length."""
    few = profile.chip.tiles <= _MAX_TILES_LISTED
    yield f"Schedule: {_counted(len(profile.steps), 'step')} on {_counted(profile.chip.tiles, 'tile')}"
    yield "In a step, tiles sync and exchange if any data must move, and then compute."
    if few:
        yield "Holds, sends and receives are in bytes; exchange and compute are in cycles."
    else:
        yield "Busy counts the tiles that compute. Holds, sends and receives are the most bytes"
        yield f"of any one tile. With --tiles {_MAX_TILES_LISTED} or fewer, each tile is listed."
        yield ""
        yield _step_row("Step", "Work", "Busy", "Holds", "Sends", "Receives", "Cycles")
    for operator, steps in itertools.groupby(enumerate(profile.steps), key=lambda pair: pair[1].operator):
        if few:
            yield ""
        yield printable(_label(profile.operators[operator]))
        for number, step in steps:
            yield from _each_tile(number, step) if few else _all_tiles(number, step)


def _each_tile(number: int, step: Step) -> Iterator[str]:
    phases = zip(Phases._fields[::-1], step.cycles[::-1], strict=True)
    parts = " + ".join(f"{count:,} {phase}" for phase, count in phases if count) or "0"
    yield f"  Step {number}, {printable(step.name)}: {parts} cycles"
    yield from _trips(step)
    columns = step.live_bytes, step.sent_bytes, step.received_bytes, step.exchange_cycles, step.compute_cycles
    yield _tile_row("Tile", "Holds", "Sends", "Receives", "Exchange", "Compute")
    for tile, figures in enumerate(zip(*columns, strict=True)):
        yield _tile_row(str(tile), *(f"{figure:,}" if figure else "-" for figure in figures))


def _all_tiles(number: int, step: Step) -> Iterator[str]:
    most = (int(each.max()) for each in (step.live_bytes, step.sent_bytes, step.received_bytes))
    figures = int((step.compute_cycles > 0).sum()), *most, step.cycles.total
    yield _step_row(str(number), printable(step.name), *(f"{figure:,}" if figure else "-" for figure in figures))
    yield from _trips(step)


def _trips(step: Step) -> Iterator[str]:
    if step.trips != 1:
        yield f"        runs {step.trips:,} times: the step's cycles are for all, the rest for one"


def _tile_row(tile: str, *figures: str) -> str:
    return f"{tile:>8}" + "".join(f" {figure:>11}" for figure in figures)


def _step_row(number: str, name: str, busy: str, *figures: str) -> str:
    return f"{number:>6}  {name:<21} {busy:>6}" + "".join(f" {figure:>10}" for figure in figures)


def _headed(heading: str, text: str, style: str = "") -> Text:
    return Text.assemble((f"{heading}: ", "bold"), (printable(text), style))


def _label(operator: Operator) -> str:
    """Exporters often put the type in the name."""
    return operator.name if operator.type in operator.name else f"{operator.name} ({operator.type})"


def _shortened(text: str) -> str:
    half = _MAX_CELL_CHARACTERS // 2
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _share(part: float, whole: float) -> str:
    return "-" if not part else "<1%" if part < whole / 100 else f"{part / whole:.0%}"


def _of(used_bytes: float, capacity_bytes: int) -> str:
    share = _share(used_bytes, capacity_bytes) if used_bytes else "none"
    return f"{share} of its {_size(capacity_bytes)}"


def _size(size_bytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 2**power:
            return f"{size_bytes / 2**power:,.1f} {unit}"
    return f"{size_bytes:,.0f} B"


def _metric(value: float, unit: str) -> str:
    value = float(f"{value:.3g}")  # Rounded first, so that 999.7 takes the next prefix.
    for power, prefix in zip(range(15, -12, -3), ("P", "T", "G", "M", "k", "", "m", "u", "n"), strict=True):
        if value >= 10.0**power:
            return f"{value / 10.0**power:g} {prefix}{unit}"
    return f"{value:g} {unit}"
