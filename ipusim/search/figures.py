"""What a search keeps of an estimate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Ints
from ipusim.profiling.energy import total_joules
from ipusim.profiling.mesh import moving_cycles
from ipusim.profiling.profile import Profile, Step

# A product for which no plan has room is left on few tiles. That says nothing about a configuration with room.
_MOST_SKEW = 2


@dataclass(frozen=True)
class Times:
    """In seconds. `run` is the whole, and the others add up the steps of one micro-batch on all chips of a replica."""

    run: float
    latency: float
    #: Without the copies from chip to chip.
    part: float
    #: Of that: what no smaller batch shortens, what every further sample adds to, and the collectives.
    fixed: float
    arithmetic: float
    collectives: float
    #: The busiest chip's steps, with its copies.
    slowest_chip: float
    #: What follows the last micro-batch of a training step, and of that the sums over the replicas.
    update: float
    all_reduce: float


@dataclass(frozen=True)
class Figures:
    """A fill is a share of the fullest tile."""

    times: Times
    cycles: int
    latency_cycles: int
    samples: int
    max_tile_bytes: int
    total_ipus: int
    fill: float
    code_fill: float
    weights_fill: float
    #: Of the state that each sample has, such as a decoder's cache.
    cache_fill: float
    #: Of all that comes and goes, and of that what surely grows with the batch: a weight's gradient does not.
    activations_fill: float
    samples_fill: float
    #: How many chips a replica's weights and cache would fill.
    resident_chips: float
    is_training: bool
    #: Of a run; of what one micro-batch does on the chips of a replica; and what a chip draws anyway.
    joules: float
    part_joules: float
    idle_watts: float


def figures_of(profile: Profile, fullest: Profile, cache_bytes: int) -> Figures:
    """`fullest` is the same, or a program that shares the chips and needs more. `cache_bytes` are a replica's."""
    memory, chip = fullest.memory, profile.chip
    resident_bytes = chip.tensor_parallel * int(memory.resident_bytes.sum())
    first = memory.fullest_tile // chip.tiles * chip.tiles

    def fill(tile_bytes: Ints) -> float:
        mean_bytes = float(tile_bytes[first : first + chip.tiles].mean())
        return min(int(tile_bytes[memory.fullest_tile]), _MOST_SKEW * mean_bytes) / memory.capacity_bytes

    resident_fill = fill(memory.resident_bytes)
    cache_fill = resident_fill * min(1, cache_bytes / max(resident_bytes, 1))
    activations_fill = fill(memory.peak_bytes - memory.resident_bytes - memory.code_bytes)
    samples_bytes = sum(item.size_bytes for item in memory.fullest_tensors if item.role == "activations")
    backward = [n for n, step in enumerate(profile.steps) if profile.operators[step.operator].pass_name == "backward"]
    update_start = backward[-1] + 1 if backward else len(profile.steps)
    spent = sum(step.trips * step.energy.total for step in profile.steps[:update_start] if not step.link_bytes)
    return Figures(
        _times(profile, update_start),
        profile.cycles.total,
        profile.latency_cycles,
        profile.samples,
        memory.max_tile_bytes,
        chip.ipus,
        memory.max_tile_bytes / memory.capacity_bytes,
        fill(memory.code_bytes),
        resident_fill - cache_fill,
        cache_fill,
        activations_fill,
        min(activations_fill, samples_bytes / memory.capacity_bytes),
        resident_bytes / (chip.tiles * memory.capacity_bytes),
        bool(backward),
        total_joules(profile) or 0.0,
        spent / profile.micro_batches / chip.replicas,
        chip.idle_watts or 0.0,
    )


def _times(profile: Profile, update_start: int) -> Times:
    chip, parts = profile.chip, profile.micro_batches
    steps, update = profile.steps[:update_start], profile.steps[update_start:]
    peak_rate = chip.peak_flops_per_second / chip.clock_hz or np.inf

    def part(trip_cycles: Callable[[Step], float]) -> float:
        own = (step for step in steps if len(step.chips) == 1 and not step.is_background)
        return sum(step.trips * trip_cycles(step) for step in own) / parts / chip.clock_hz

    def fixed(step: Step) -> float:
        if step.link_bytes or step.offchip_bytes:
            return step.sync_cycles
        return step.sync_cycles + max(step.trip_cycles.exchange - moving_cycles(step, chip), 0)

    busy = np.zeros(chip.shown_ipus)
    for step in (step for step in steps if not step.is_background):
        busy[list(step.chips)] += step.trips * step.trip_cycles.total
    return Times(
        profile.cycles.total / chip.clock_hz,
        profile.latency_cycles / chip.clock_hz,
        part(lambda step: step.trip_cycles.total),
        part(fixed),
        part(lambda step: min(step.flops / peak_rate, step.trip_cycles.compute)),
        part(lambda step: step.trip_cycles.total * bool(step.link_bytes)),
        float(busy.max()) / parts / chip.clock_hz,
        sum(step.cycles.total for step in update if step.trips < parts or parts == 1) / chip.clock_hz,
        sum(step.cycles.total for step in update if step.group == "replicas") / chip.clock_hz,
    )
