"""What costs a profile most. docs/reports.md defines what each finding has at stake."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipusim.profiling.chips import chip_loads, name_tile
from ipusim.profiling.fit import peak_moment
from ipusim.profiling.mesh import moving_cycles, tile_cycles
from ipusim.profiling.profile import Profile, Step
from ipusim.profiling.words import counted, share, size

_MIN_SHARE = 0.02  # Of all cycles. Less is not worth a user's time.
_MIN_ARITHMETIC_SHARE = 0.25
_MIN_HOST_SHARE = 0.5
_MIN_SLOW_SHARE = 0.15
_MAX_SLOW_RATE = 0.1  # Of the peak.
_MIN_IMBALANCE = 1.25  # The slowest tile's cycles over the mean.
_OPERATORS_NAMED = 4
_TENSORS_NAMED = 3


@dataclass(frozen=True)
class Finding:
    """At stake are `cycles` or else `size_bytes`: the most that removing the cause could save."""

    kind: str
    title: str
    evidence: str
    cycles: int = 0
    size_bytes: int = 0
    #: Positions in `Profile.operators`, worst first.
    operators: tuple[int, ...] = ()


class Balance(NamedTuple):
    """How one trip's computing is spread."""

    busy_tiles: int
    mean_cycles: float

    @staticmethod
    def of(step: Step) -> "Balance":
        busy = int(np.count_nonzero(step.compute_cycles))
        return Balance(busy, int(step.compute_cycles.sum()) / max(busy, 1))


def findings(profile: Profile) -> list[Finding]:
    """Ranked by cycles. Memory comes first if the program does not fit, and otherwise last."""
    total = profile.cycles.total
    rules: tuple[Callable[[Profile], Iterator[Finding]], ...]
    rules = (_exchange_bound, _wires, _idle_tiles, _unbalanced_tiles, _sync, _arithmetic, _slow_type)
    rules += (_host, _offchip, _links, _chips)
    found = [each for rule in rules for each in rule(profile) if each.cycles >= _MIN_SHARE * total] if total else []
    found.sort(key=lambda each: -each.cycles)
    return [*found, _memory(profile)] if profile.memory.fits else [_memory(profile), *found]


def _exchange_bound(profile: Profile) -> Iterator[Finding]:
    exchange = _by_operator(profile, lambda step: step.trip_cycles.exchange * _is_on_chip(step))
    compute = _by_operator(profile, lambda step: step.trip_cycles.compute)
    bound = Counter({row: cycles for row, cycles in exchange.items() if cycles > compute[row]})
    evidence = "Their tiles spend longer fetching data from other tiles than computing on it."
    fixed = 0
    if profile.chip.exchange_bytes_per_second:
        moving = _by_operator(profile, lambda step: moving_cycles(step, profile.chip) * _is_on_chip(step))
        fixed = bound.total() - sum(moving[row] for row in bound)
    if fixed > 0:
        evidence += f" Of that time, {share(fixed, bound.total())} is the fixed cost of starting exchanges."
    title = f"Exchange takes longer than compute in {counted(len(bound), 'operator')}"
    yield _blaming(bound, "exchange-bound", title, evidence)


def _is_on_chip(step: Step) -> bool:
    return not step.link_bytes and not step.offchip_bytes


def _wires(profile: Profile) -> Iterator[Finding]:
    if (chip := profile.chip).mesh_width:
        yield _blaming(
            _by_operator(profile, lambda step: moving_cycles(step, chip) - tile_cycles(step, chip)),
            "wire-bound",
            "Exchanges wait for the wires of the mesh",
            "Many tiles' data shares a wire, which is busy so much longer than any tile sends or receives.",
        )


def _idle_tiles(profile: Profile) -> Iterator[Finding]:
    def lost(step: Step) -> float:
        busy, mean = Balance.of(step)
        idle = 1 - busy / len(step.compute_cycles)
        return mean * idle if idle > 0.5 else 0

    losses = _by_operator(profile, lost)
    yield _blaming(
        losses,
        "idle-tiles",
        f"Most tiles are idle during {counted(len(losses), 'operator')}",
        f"They have steps that give work to fewer than half of the {profile.chip.tiles:,} tiles.",
    )


def _unbalanced_tiles(profile: Profile) -> Iterator[Finding]:
    def lost(step: Step) -> float:
        slowest, mean = step.trip_cycles.compute, Balance.of(step).mean_cycles
        return slowest - mean if slowest > _MIN_IMBALANCE * mean else 0

    losses = _by_operator(profile, lost)
    yield _blaming(
        losses,
        "unbalanced-tiles",
        f"Work is spread unevenly in {counted(len(losses), 'operator')}",
        f"They have steps in which one tile computes over {_MIN_IMBALANCE} times as long as the average busy tile, "
        "and all the others wait for it.",
    )


def _sync(profile: Profile) -> Iterator[Finding]:
    syncs = [step for step in profile.steps if step.sync_cycles and not step.link_bytes]
    yield Finding(
        "sync",
        f"Tiles stop to synchronise {counted(sum(step.trips - step.hidden_trips for step in syncs), 'time')}",
        "All tiles meet before each exchange, which takes the same time however small the step is.",
        sum(step.cycles.sync for step in syncs),
    )


def _arithmetic(profile: Profile) -> Iterator[Finding]:
    if not (peak := profile.chip.peak_flops_per_second / profile.chip.clock_hz):
        return
    least = _by_operator(profile, lambda step: min(step.flops / peak, step.trip_cycles.compute))
    if least.total() >= _MIN_ARITHMETIC_SHARE * profile.cycles.total:
        yield _blaming(
            least,
            "arithmetic",
            "The arithmetic itself is a large part of the time",
            "It would take this long even at the chip's peak rate, so no better layout can remove it.",
        )


def _slow_type(profile: Profile) -> Iterator[Finding]:
    if not (peak := profile.chip.peak_flops_per_second / profile.chip.clock_hz):
        return
    least = _by_operator(profile, lambda step: step.flops / peak)
    types = defaultdict[str, Counter[int]](Counter)
    for row, cycles in _by_operator(profile, lambda step: step.trip_cycles.compute).items():
        types[profile.operators[row].type.removesuffix("Inplace")][row] = cycles
    threshold = _MIN_SLOW_SHARE * profile.cycles.total
    for name, own in types.items():
        spent, needed = own.total(), sum(least[row] for row in own)
        if spent >= threshold and needed < _MAX_SLOW_RATE * spent:
            yield _blaming(
                own,
                "slow-type",
                f"{name} computes for long, at under {_MAX_SLOW_RATE:.0%} of the peak rate",
                "Only large products fill a tile's matrix unit. Other work goes a few numbers at a time.",
            )


def _host(profile: Profile) -> Iterator[Finding]:
    if (cycles := profile.cycles_with_host - profile.cycles.total) >= _MIN_HOST_SHARE * profile.cycles.total:
        yield Finding(
            "host",
            "Moving inputs and outputs to and from the host takes long",
            "The host's transfers are not in the total. They add this much, unless they overlap another run.",
            cycles,
        )


def _offchip(profile: Profile) -> Iterator[Finding]:
    yield _blaming(
        _by_operator(profile, lambda step: step.trip_cycles.exchange if step.offchip_bytes else 0),
        "offchip-bound",
        "The run waits for off-chip memory",
        "It is much slower than the tiles' own memory, and no other work hides these transfers.",
    )


def _links(profile: Profile) -> Iterator[Finding]:
    yield _blaming(
        _by_operator(profile, lambda step: step.trip_cycles.total if step.link_bytes else 0),
        "link-bound",
        "The run waits for the links between chips",
        "Links are much slower than the exchange within a chip, and no other work hides these copies.",
    )


def _chips(profile: Profile) -> Iterator[Finding]:
    busy = [load.busy_cycles for load in chip_loads(profile)]
    if len(busy) == 1:
        return
    most, least = max(busy), min(busy)
    if profile.micro_batches > 1:  # Otherwise the chips take turns, and their balance does not matter.
        yield Finding(
            "unbalanced-chips",
            f"Chip {busy.index(most)} has more than its share of the work",
            f"It is busy for {most:,} cycles and chip {busy.index(least)} for {least:,}. "
            "A pipeline goes at the pace of its slowest chip.",
            most - sum(busy) // len(busy),
        )
    yield Finding(
        "bubbles",
        "Chips wait for each other",
        f"The batch passes through in {counted(profile.micro_batches, 'part')}. "
        "Even the busiest chip stands idle while the pipeline fills and drains.",
        profile.cycles.total - most,
    )


def _memory(profile: Profile) -> Finding:
    memory = profile.memory
    tile, needed, capacity = name_tile(profile.chip, memory.fullest_tile), memory.max_tile_bytes, memory.capacity_bytes
    largest = ", ".join(f"{item.name} ({size(item.size_bytes)})" for item in memory.fullest_tensors[:_TENSORS_NAMED])
    evidence = f"It peaks {peak_moment(profile)}." + f" The largest things on it then are {largest}." * bool(largest)
    operators = () if memory.fullest_step is None else (profile.steps[memory.fullest_step].operator,)
    if memory.fits:
        title = f"The fullest tile, {tile}, needs {size(needed)} of its {size(capacity)}"
        return Finding("memory", title, evidence, size_bytes=needed, operators=operators)
    title = f"The model does not fit: {tile} needs {size(needed)} and has {size(capacity)}"
    return Finding("does-not-fit", title, evidence, size_bytes=needed - capacity, operators=operators)


def _by_operator(profile: Profile, trip_cycles: Callable[[Step], float]) -> Counter[int]:
    """Adds up a figure over the trips on the critical path."""
    sums = Counter[int]()
    for step in profile.steps:
        if cycles := trip_cycles(step) * (step.trips - step.hidden_trips):
            whole = sum(weight for _, weight in step.shares)
            for row, weight in step.shares:
                sums[row] += round(cycles * weight / whole)
    return sums


def _blaming(losses: Counter[int], kind: str, title: str, evidence: str) -> Finding:
    worst = tuple(row for row, _ in losses.most_common(_OPERATORS_NAMED))
    return Finding(kind, title, evidence, losses.total(), operators=worst)
