"""Cycles that depend on data: what the tiles counted in a run takes the place of what an estimate assumed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints
from ipusim.layout.mappings import ceil_div
from ipusim.profiling.profile import Profile
from ipusim.scheduler.costs.energy import step_energy
from ipusim.scheduler.schedule import Schedule, Superstep


class Count(NamedTuple):
    """The compute phases of one step in one run."""

    #: For each tile, the sum over the trips.
    tile_cycles: Ints
    #: For each trip, those of the slowest tile.
    slowest_cycles: Ints


#: By step.
Counts = Mapping[int, Count]


def is_counted(step: Superstep) -> bool:
    return any(each.kernel.counts_cycles for each in step.vertices)


def with_counts(profile: Profile, schedule: Schedule, counts: Mapping[int, Sequence[Count]]) -> Profile:
    """A step has a count for each micro-batch, over the tiles of all chips. One that never ran stays as assumed.

    The copies of a program keep in step, so the slowest tile is that of all of them. A tile's mean is over all too.
    """
    steps, chip = list(profile.steps), profile.chip
    for number, own in counts.items():
        if trips := sum(len(each.slowest_cycles) for each in own):
            totals = np.concatenate([each.tile_cycles for each in own]).reshape(-1, chip.tiles).sum(axis=0)
            slowest = sum(int(each.slowest_cycles.sum()) for each in own)
            means = -(-totals // (trips * chip.copies))
            energy = step_energy(schedule.steps[number], means, schedule.target, schedule.placement)
            step = replace(steps[number], compute_cycles=means, slowest_cycles=ceil_div(slowest, trips), energy=energy)
            steps[number] = step
    return replace(profile, steps=tuple(steps))
