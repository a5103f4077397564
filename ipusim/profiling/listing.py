"""A profile's supersteps as lines of text, for `--show-schedule`."""

import itertools
from collections.abc import Iterator

from ipusim.profiling.profile import Phases, Profile, Step
from ipusim.profiling.words import counted, label, printable

_MAX_TILES_LISTED = 16


def schedule_lines(profile: Profile) -> Iterator[str]:
    """The supersteps under their operators. These are lines, as rich takes seconds over a table of this length."""
    chip = profile.chip
    few = chip.tiles <= _MAX_TILES_LISTED
    chips = f"{chip.shown_ipus} chips of " if chip.shown_ipus > 1 else ""
    yield f"Schedule: {counted(len(profile.steps), 'step')} on {chips}{counted(chip.tiles, 'tile')}"
    yield "In a step, tiles sync and exchange if any data must move, and then compute."
    if profile.micro_batches > 1:
        yield f"Unless noted, it runs for each of {profile.micro_batches:,} micro-batches. Its cycles are for all"
        yield "its runs, and the other figures are for one."
    if chips:
        yield "A step's cycles leave out the runs that another chip's work hides."
    if chip.replicas > 1:
        yield f"Each of the {chip.replicas} replicas runs these steps."
    if chip.tensor_parallel > 1:
        yield f"Each chip stands for {chip.tensor_parallel}, which run its steps on their shares of the tensors."
    if few:
        yield "Holds, sends and receives are in bytes; exchange and compute are in cycles."
    else:
        yield "Busy counts the tiles that compute. Holds, sends and receives are the most bytes"
        yield f"of any one tile. With --tiles {_MAX_TILES_LISTED} or fewer, each tile is listed."
        yield ""
        yield _step_row("Step", "Work", "Busy", "Holds", "Sends", "Receives", "Cycles")
    runs = itertools.groupby(enumerate(profile.steps), key=lambda pair: (pair[1].operator, pair[1].chips))
    for (operator, own), steps in runs:
        if few:
            yield ""
        where = f", {'from' if own[1:] else 'on'} {' to '.join(f'chip {each}' for each in own)}" if chips else ""
        yield printable(label(profile.operators[operator])) + where
        for number, step in steps:
            remarks = _remarks(step, profile.micro_batches)
            yield from _each_tile(number, step, remarks) if few else (_all_tiles(number, step), *remarks)


def _each_tile(number: int, step: Step, remarks: Iterator[str]) -> Iterator[str]:
    phases = zip(Phases._fields[::-1], step.cycles[::-1], strict=True)
    parts = " + ".join(f"{count:,} {phase}" for phase, count in phases if count) or "0"
    yield f"  Step {number}, {printable(step.name)}: {parts} cycles"
    yield from remarks
    columns = step.live_bytes, step.sent_bytes, step.received_bytes, step.exchange_cycles, step.compute_cycles
    yield _tile_row("Tile", "Holds", "Sends", "Receives", "Exchange", "Compute")
    for position, figures in enumerate(zip(*columns, strict=True)):
        chip, tile = divmod(position, len(step.live_bytes) // len(step.chips))
        name = f"{step.chips[chip]}:{tile}" if step.chips[1:] else str(tile)
        yield _tile_row(name, *(f"{figure:,}" if figure else "-" for figure in figures))


def _all_tiles(number: int, step: Step) -> str:
    most = (int(each.max()) for each in (step.live_bytes, step.sent_bytes, step.received_bytes))
    figures = int((step.compute_cycles > 0).sum()), *most, step.cycles.total
    return _step_row(str(number), printable(step.name), *(f"{figure:,}" if figure else "-" for figure in figures))


def _remarks(step: Step, usual_trips: int) -> Iterator[str]:
    if step.link_bytes:
        yield f"        {step.link_bytes:,} bytes cross the links between chips"
    if step.offchip_bytes:
        yield (
            f"        {step.offchip_bytes:,} bytes move on or off the chip"
            + ", beside other steps" * step.is_background
        )
    if step.trips == 1 != usual_trips:
        yield "        runs once"
    elif step.trips != usual_trips:
        yield f"        runs {step.trips:,} times: the step's cycles are for all, the rest for one"


def _tile_row(tile: str, *figures: str) -> str:
    return f"{tile:>8}" + "".join(f" {figure:>11}" for figure in figures)


def _step_row(number: str, name: str, busy: str, *figures: str) -> str:
    return f"{number:>6}  {name:<21} {busy:>6}" + "".join(f" {figure:>10}" for figure in figures)
