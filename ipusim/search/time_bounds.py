"""How much time and energy other configurations must take, given the steps that the cost model has priced for one."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ipusim.dtypes import Array
from ipusim.search.space import SCALING, Space, parts_of
from ipusim.search.trial import Trial

#: For some options, whether a program is no slower with the first value than with the second.
_NO_SLOWER: dict[str, Callable[[Any, Any], bool]] = {
    "recompute": operator.le,
    "offload": lambda first, second: set(first) <= set(second),
    "memory_proportion": operator.ge,
    **dict.fromkeys(
        ("precision", "partials", "optimizer_precision"), lambda first, second: first in (second, "float16")
    ),
}
# On tiles that are fuller than this, plans trade time for room, and a roomier configuration may be so much faster.
_CROWDED_FILL, _CROWDED_GAIN = 0.9, 1.5
# Each sample adds a little less time than those before it, and a pipeline may be balanced a little better.
_SLOPE_SHARE, _BALANCE_SHARE = 0.85, 0.98
# A batch may happen to divide among the tiles so much better than its neighbours.
_PLAN_GAIN = 1.05
# A small batch leaves the matrix units partly idle, so further samples may add only this share of their arithmetic.
_IDLE_SHARE = 0.35


class Bounds(NamedTuple):
    """For each configuration. The times are in seconds, and 0 says nothing."""

    run: Array
    latency: Array
    joules: Array


def time_bounds(space: Space, trial: Trial, earlier: Iterable[Trial]) -> Bounds:
    assert trial.figures
    times, point = trial.figures.times, trial.point
    ipus, ranks, replicas = point["ipus"], point["tensor_parallel"], point["replicas"]
    growth = space.part_batch / trial.part_batch
    part, update = times.arithmetic * growth * ranks / space.ranks, np.zeros(len(space))
    balance, part_joules = 1 / space.ipus, np.zeros(len(space))
    if trial.fits:  # Otherwise its plans may be far slower than any that would fit.
        own = _part_seconds(space, trial, earlier)
        # A larger batch keeps the tiles busier, so its energy grows at least as its time does.
        part_joules = trial.figures.part_joules * np.minimum(growth, np.maximum(own / (times.part or 1), 1))
        part_joules *= space.ranks >= ranks
        own = np.where(
            space.ranks < ranks,
            own * (1 - times.collectives / (times.part or 1)),
            _shared(own, times.fixed, ranks / space.ranks),
        )
        if trial.fill > _CROWDED_FILL:
            is_roomier = (growth < 1) | (space.ipus * space.ranks > ipus * ranks)
            own /= np.where(is_roomier, _CROWDED_GAIN, 1)
            part_joules /= np.where(is_roomier, _CROWDED_GAIN, 1)
        if trial.figures.is_training and parts_of(point) > 1:  # A batch in one part has no gradients to add up.
            own *= space.micro_batches * space.replicas > 1
        part = np.maximum(part, own)
        update += times.update - times.all_reduce * (space.replicas < replicas)
        update *= np.minimum(1, ipus * ranks / (space.ipus * space.ranks))
        # Master weights make the update longer in float16.
        update *= space.holds("precision", partial(operator.eq, point["precision"]))
        if trial.fill > _CROWDED_FILL and "optimizer" in point["offload"]:  # Its state then comes in small pieces.
            update /= _CROWDED_GAIN**2
        if point["micro_batches"] > 1 and times.part:
            is_alike = (space.ipus == ipus) & (space.ranks == ranks)
            balance = np.maximum(balance, is_alike * _BALANCE_SHARE * times.slowest_chip / times.part)
    run, applies = update + part * (1 + (space.micro_batches - 1) * balance), _is_no_faster(space, trial)
    joules = space.replicas * (
        space.micro_batches * part_joules + space.ipus * space.ranks * run * trial.figures.idle_watts
    )
    return Bounds(applies * run, applies * part / np.where(growth > 1, _PLAN_GAIN, 1), applies * joules)


def _shared(seconds: Array | float, fixed: float, share: Array) -> Array:
    found: Array = fixed + (seconds - fixed) * share
    return found


def _part_seconds(space: Space, trial: Trial, earlier: Iterable[Trial]) -> Array:
    """For other batches. The time is taken to grow ever more slowly, so it lies above the line between two trials."""
    assert trial.figures
    times, samples = trial.figures.times, space.part_batch
    growth = samples / trial.part_batch
    grown = np.maximum(times.part + _IDLE_SHARE * times.arithmetic * (growth - 1), times.arithmetic * growth)
    found = np.where(growth < 1, _shared(times.part, times.fixed, growth), grown)
    for other in earlier:
        if other.figures and other.fits and other.part_batch != trial.part_batch and _is_alike(trial, other):
            (low, low_seconds), (high, high_seconds) = sorted(
                [(trial.part_batch, times.part), (other.part_batch, other.figures.times.part)]
            )
            slope = min((high_seconds - low_seconds) / (high - low), high_seconds / high)
            line = high_seconds + slope * (samples - high) * np.where(samples > high, _SLOPE_SHARE, 1)
            line /= np.where(np.isin(samples, (low, high)), 1, _PLAN_GAIN)
            found = np.maximum(found, line * (samples >= low) * (samples <= 4 * high))
    return found


def _is_alike(trial: Trial, other: Trial) -> bool:
    keys = {*trial.point, *other.point} - SCALING | {"tensor_parallel"}
    return all(trial.point.get(key) == other.point.get(key) for key in keys)


def _is_no_faster(space: Space, trial: Trial) -> Array:
    found = np.ones(len(space), bool)
    for key in space.other_keys:
        found &= space.holds(key, partial(_NO_SLOWER.get(key, operator.eq), trial.point.get(key)))
    return found
