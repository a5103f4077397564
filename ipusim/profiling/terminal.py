"""A profile as text for a terminal of 80 columns or more."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ipusim.profiling.breakdown import Cost, Total, hides_work, memory_by_role, operator_costs, pass_totals, totals_by
from ipusim.profiling.chips import (
    chip_loads,
    describe_busiest_wire,
    describe_changes,
    describe_machine,
    describe_offchip,
    limiting_side,
    link_loads,
    name_tile,
)
from ipusim.profiling.comparison import describe_run, operator_changes, total_changes
from ipusim.profiling.findings import findings
from ipusim.profiling.fit import caveats, peak_moment
from ipusim.profiling.mesh import describe_mesh
from ipusim.profiling.modules import costliest_modules
from ipusim.profiling.profile import Operator, Phases, Profile
from ipusim.profiling.words import (
    CAUSE_WORDS,
    PASS_WORDS,
    PROGRAM_WORDS,
    ROLE_WORDS,
    counted,
    label,
    metric,
    printable,
    share,
    size,
)

_OPERATORS_SHOWN = 8
_TYPES_SHOWN = 8
_MODULES_SHOWN = 8
_TENSORS_SHOWN = 5
_LINKS_SHOWN = 8
_FINDINGS_SHOWN = 3
_CHANGES_SHOWN = 12
_MAX_CELL_CHARACTERS = 160
_KINDS = {
    "resident": "stays on the tile",
    "temporary": "temporary",
    "exchange": "from other tiles",
    "code": "estimated",
}
_CAVEAT = "Cycles and memory are estimates, calibrated on published figures."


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
    """The target, `outputs` if there are any to show, where the cycles go, the memory, and what to change."""
    sections = [
        _setting(profile),
        outputs,
        *_cycles(profile),
        *_chips(profile),
        *_operators(profile),
        *_memory(profile),
        *_findings(profile),
        *advice(profile),
        Group(*(Text(printable(note), "dim") for note in (*profile.notes, _CAVEAT))),
    ]
    return _spaced(sections)


def _setting(profile: Profile) -> RenderableType:
    facts = {
        "Target": describe_machine(profile.chip),
        "Changed": describe_changes(profile.chip),
        "Program": PROGRAM_WORDS.get(profile.program, ""),
    }
    return Group(*(_headed(heading, text) for heading, text in facts.items() if text))


def _spaced(sections: Iterable[RenderableType | None]) -> RenderableType:
    spaced = [part for section in sections if section is not None for part in (section, Text())]
    return Group(*spaced[:-1])


def _cycles(profile: Profile) -> Iterator[RenderableType]:
    figures, cycles = profile.summary(), profile.cycles
    seconds = figures["seconds"]
    headline = f"{'' if profile.exact else 'about '}{cycles.total:,} in {counted(figures['supersteps'], 'superstep')}"
    if cycles.total:
        where = "the chip" if profile.chip.ipus == 1 else "the chips"
        headline += f", or {metric(seconds, 's')} on {where} at {metric(figures['flops'] / seconds, 'FLOP/s')}"
    lines = [_headed("Cycles", headline)]
    if profile.micro_batches > 1:
        latency = metric(figures["latency_seconds"], "s")
        lines.append(_headed("Latency", f"{latency} for each of {profile.micro_batches:,} micro-batches"))
    if rate := figures["samples_per_second"]:
        own, with_host = (f"{x:,.{0 if x >= 100 else 2}f}" for x in (rate, figures["samples_per_second_with_host"]))
        lines.append(_headed("Throughput", f"{own} samples/s"))
        lines.append(_headed("With the host", f"{with_host} samples/s; the {limiting_side(profile)} is the limit"))
    if joules := figures["energy_joules"]:
        causes = sorted(figures["energy_by_cause"].items(), key=lambda pair: -pair[1])
        parts = ", ".join(f"{CAUSE_WORDS[cause]} {share(own, joules)}" for cause, own in causes if own)
        lines.append(_headed("Energy", f"{metric(joules, 'J')} at {metric(figures['average_watts'], 'W')}: {parts}"))
    if profile.chip.shown_ipus > 1:
        lines.append(_headed("Bubbles", f"chips wait for each other {figures['bubble_share']:.0%} of the time"))
    yield Group(*lines)
    meanings = (
        "tiles work on their own data",
        f"tiles receive {size(figures['exchange_bytes'])} from each other"
        + ", and wait for off-chip memory" * bool(figures["offchip_bytes"]),
        "tiles meet before each exchange",
    )
    rows = [
        (phase, meaning, f"{count:,}", share(count, cycles.total))
        for phase, meaning, count in zip(Phases._fields, meanings, cycles, strict=True)
    ]
    rows.append(("host", "inputs and outputs; not in the total", f"{profile.host_cycles:,}", ""))
    yield table(["Phase", "What happens", "Cycles", "Share"], rows, text_columns=2)


def _chips(profile: Profile) -> Iterator[RenderableType]:
    total, rows = profile.cycles.total, []
    if profile.chip.shown_ipus > 1:
        for chip, load in enumerate(chip_loads(profile)):
            first = profile.operators[load.ends[0]].node if load.ends else "-"
            weight_bytes = load.resident_bytes if load.weight_bytes is None else load.weight_bytes
            held = size(weight_bytes), size(load.max_tile_bytes)
            rows.append((str(chip), first, f"{len(load.operators):,}", share(load.busy_cycles, total), *held))
        weights = "Weights" if profile.memory.roles else "Resident"
        yield table(["Chip", "Starts at", "Operators", "Busy", weights, "Fullest tile"], rows, text_columns=2)
    if links := sorted(link_loads(profile), key=lambda link: -link.cycles):
        groups = [(link.name, link.size_bytes, link.cycles) for link in links[:_LINKS_SHOWN]]
        if rest := links[_LINKS_SHOWN:]:
            sums = sum(link.size_bytes for link in rest), sum(link.cycles for link in rest)
            groups.append((counted(len(rest), "other"), *sums))
        copies = profile.chip.copies
        carries = "Carries" if copies == 1 else f"All {copies} such carry"
        yield table(["Link", carries, "Cycles"], [(name, size(moved), f"{cycles:,}") for name, moved, cycles in groups])
    if wire := describe_busiest_wire(profile):
        yield _headed("Busiest wire", wire)
    if wire := describe_mesh(profile):
        yield _headed("Busiest wire of the mesh", wire)


def _operators(profile: Profile) -> Iterator[RenderableType]:
    total, costs, shows_own = profile.cycles.total, operator_costs(profile), hides_work(profile)
    if not total:
        return
    columns = ["Cycles", "Share", "Compute", "Exchange", "Sync"]

    def figures(of: Total) -> list[str]:
        cycles = of.phases.total
        return [f"{cycles:,}", share(cycles, total), *(share(phase, cycles) for phase in of.phases)]

    if len(passes := pass_totals(costs)) > 1:
        yield table(["Pass", *columns], [[PASS_WORDS[name], *figures(own)] for name, own in passes.items()])

    # Off the critical path, a row's own cycles say more than its phases do.
    if shows_own:
        columns[2:] = ["Own cycles"]

    def row(of: Total) -> list[str]:
        return [*figures(of)[:2], f"{of.own_cycles:,}"] if shows_own else figures(of)

    if len(modules := costliest_modules(costs, _MODULES_SHOWN)) > 1:
        yield table(["Costliest modules", *columns], [["  " * depth + name, *row(own)] for depth, name, own in modules])

    ranked = sorted(costs, key=lambda cost: -cost.phases.total)
    rows = [[label(cost.operator), *row(Total.of([cost]))] for cost in ranked[:_OPERATORS_SHOWN]]
    if rest := ranked[_OPERATORS_SHOWN:]:
        rows.append([counted(len(rest), "other"), *row(Total.of(rest))])
    legend = "Share is of all cycles. Compute, Exchange and Sync split the row's own."
    if shows_own:
        legend = "Cycles and Share are of the critical path. Own cycles also count those that\nother work hides."
    yield Group(table(["Costliest operators", *columns], rows), Text(legend, "dim"))

    types = _types(ranked)
    if not len(types) == len(ranked) <= _OPERATORS_SHOWN:  # It would repeat the table above.
        yield table(["Operator type", "Count", *columns], [[name, f"{of.operators:,}", *row(of)] for name, of in types])


def _types(costs: Sequence[Cost]) -> list[tuple[str, Total]]:
    """The costliest, and then the others together."""
    types = sorted(totals_by(costs, lambda operator: [operator.type]).items(), key=lambda pair: -pair[1].phases.total)
    if others := dict(types[_TYPES_SHOWN:]):
        rest = Total.of([cost for cost in costs if cost.operator.type in others])
        types[_TYPES_SHOWN:] = [(counted(len(others), "other"), rest)]
    return types


def _memory(profile: Profile) -> Iterator[RenderableType]:
    memory, tiles = profile.memory, len(profile.memory.peak_bytes)
    tile = name_tile(profile.chip, memory.fullest_tile)
    capacity, fullest = memory.capacity_bytes, memory.max_tile_bytes
    over = int((memory.peak_bytes > capacity).sum())
    verdict = "fits" if memory.fits else f"DOES NOT FIT: {over:,} of {counted(tiles, 'tile')} would overflow"
    excess = "" if memory.fits else f": {size(fullest - capacity)} too much"
    mean, copies = float(memory.peak_bytes.mean()), profile.chip.copies
    resident, room = size(copies * int(memory.resident_bytes.sum())), size(copies * capacity * tiles)
    facts = Table.grid(padding=(0, 2))
    facts.add_column(no_wrap=True)
    facts.add_column(overflow="fold")
    for heading, fact in (
        ("Fullest tile", f"{tile} needs {size(fullest)}, {_of(fullest, capacity)}{excess}"),
        ("When", peak_moment(profile)),
        ("Average tile", f"needs {size(mean)}, {_of(mean, capacity)}"),
        ("Resident", f"{resident} in all; the tiles have {room} together"),
        ("Off the chip", describe_offchip(profile)),
    ):
        if fact:
            facts.add_row(heading, Text(_shortened(printable(fact))))
    yield Group(_headed("Memory", verdict, "green" if memory.fits else "bold red"), facts)
    if memory.roles:
        yield _roles(profile)

    held = memory.fullest_tensors
    rows = [
        (item.name, ROLE_WORDS.get(item.role) or _KINDS.get(item.kind, item.kind), size(item.size_bytes))
        for item in held[:_TENSORS_SHOWN]
    ]
    if rest := held[_TENSORS_SHOWN:]:
        rows.append((counted(len(rest), "other"), "", size(sum(item.size_bytes for item in rest))))
    if rows:
        yield table([f"Largest on {tile} at its peak", "Kind", "Size"], rows, text_columns=2)


def _roles(profile: Profile) -> RenderableType:
    headings = ["Memory by role", "Fullest tile", "All tiles", *["Off the chip"] * any(profile.memory.offchip_bytes)]
    rows = (
        [ROLE_WORDS[role], *(size(each) if each else "-" for each in sizes)][: len(headings)]
        for role, sizes in memory_by_role(profile).items()
    )
    return table(headings, rows)


def _findings(profile: Profile) -> Iterator[RenderableType]:
    """Those about cycles, as the memory has its own section."""
    ranked = [finding for finding in findings(profile) if finding.cycles][:_FINDINGS_SHOWN]
    if not ranked:
        return
    grid = Table.grid(padding=(0, 1))
    for rank, finding in enumerate(ranked, 1):
        title = _shortened(printable(finding.title))
        stake = f"up to {finding.cycles:,} cycles, {share(finding.cycles, profile.cycles.total)}"
        grid.add_row(f"{rank}.", Text.assemble(f"{title} ({stake}).\n", (printable(finding.evidence), "dim")))
    yield Group(_headed("Where to look", "the most cycles at stake; --advice tries changes"), grid)


def advice(profile: Profile) -> Iterator[RenderableType]:
    """Nothing, if there was no search."""
    if profile.suggestions:
        rows = [
            [
                each.flags + " (changes the results)" * each.changes_results,
                f"{each.speedup - 1:+.0%}",
                f"{each.cycles:,}",
                f"{each.total_ipus:,}",
                share(each.max_tile_bytes, profile.memory.capacity_bytes),
            ]
            for each in profile.suggestions
        ]
        heading = _headed("What to change", "each was estimated, and fits; `ipusim tune` searches further")
        yield Group(heading, table(["Change", "Throughput", "Cycles", "Chips", "Fullest tile"], rows))
        yield from map(Group, caveats(profile.suggestions))
    elif profile.suggestions is not None:
        outcome = "is faster" if profile.memory.fits else "fits"
        yield _headed("What to change", f"no change that was tried {outcome}; `ipusim tune` searches further")


def compared(before: Profile, after: Profile) -> RenderableType:
    """The main figures of both, and the operators that differ most."""
    formats: dict[str, Callable[[float], str]] = {
        "count": "{:,.0f}".format,
        "seconds": lambda value: metric(value, "s"),
        "joules": lambda value: metric(value, "J"),
        "bytes": size,
    }
    totals = [
        [name, formats[unit](old), formats[unit](new), _relative(old, new)]
        for name, unit, old, new in total_changes(before, after)
    ]
    totals.append(["Fits", *("yes" if each.memory.fits else "NO" for each in (before, after)), ""])
    changes = [change for change in operator_changes(before, after) if change.change_cycles]
    rows = [
        [label(Operator(name, kind)), *("-" if each is None else f"{each:,}" for each in cycles), f"{change:+,}"]
        for name, kind, *cycles, change in changes[:_CHANGES_SHOWN]
    ]
    if rest := changes[_CHANGES_SHOWN:]:
        rows.append([counted(len(rest), "other"), "", "", f"{sum(change.change_cycles for change in rest):+,}"])
    columns = ["Before", "After", "Change"]
    return _spaced(
        [
            Group(_headed("Before", describe_run(before)), _headed("After", describe_run(after))),
            table(["", *columns], totals),
            table(["Cycles of the operators", *columns], rows) if rows else Text("No operator's cycles differ."),
        ]
    )


def _relative(before: float, after: float) -> str:
    return "same" if before == after else f"{after / before - 1:+.1%}" if before else "new"


def _headed(heading: str, text: str, style: str = "") -> Text:
    return Text.assemble((f"{heading}: ", "bold"), (printable(text), style))


def _shortened(text: str) -> str:
    half = _MAX_CELL_CHARACTERS // 2
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _of(used_bytes: float, capacity_bytes: int) -> str:
    used = share(used_bytes, capacity_bytes) if used_bytes else "none"
    return f"{used} of its {size(capacity_bytes)}"
