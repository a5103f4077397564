"""Shares a schedule's tiles among groups: at the ends of chips where it can, or else by the data that they hold."""

import numpy as np

from ipusim.dtypes import Ints
from ipusim.runtime.routes import Bounds
from ipusim.scheduler.schedule import Schedule

# To keep chips whole, a group may hold this many even shares of the data: 35% if there are four groups.
_MAX_SHARES = 1.4
# Up to this much data in a group, any machine has room, and an even share of the work matters more.
_SMALL_BYTES = 1 << 30


def choose_bounds(schedule: Schedule, groups: int) -> Bounds:
    tiles, chips = schedule.target.tiles, schedule.chips
    if groups in (1, tiles):
        return tuple(range(0, tiles + 1, tiles // groups))
    held_bytes = _held_bytes(schedule)
    # Chips have about equal work, and those of a pipeline work at once.
    dealt = np.arange(groups + 1) * chips // groups * (tiles // chips)
    if groups <= chips and np.add.reduceat(held_bytes, dealt[:-1]).max() <= _SMALL_BYTES:
        return tuple(dealt.tolist())
    return cut(held_bytes, groups, chips)


def cut(held_bytes: Ints, groups: int, chips: int) -> Bounds:
    """`held_bytes` has a figure for each tile. Every group gets at least one tile."""
    tiles = len(held_bytes)
    # The extra byte shares out the tiles that hold nothing.
    shares_before = np.concatenate([[0], np.cumsum(held_bytes + 1)]) * (groups / (held_bytes.sum() + tiles))
    ranks = np.arange(groups + 1)
    nearest = np.searchsorted((shares_before[:-1] + shares_before[1:]) / 2, ranks)
    even = np.maximum.accumulate((nearest - ranks).clip(0, tiles - groups)) + ranks
    if chips == 1:
        return tuple(even.tolist())

    # The cheapest path of `groups` hops. One cut inside a chip costs more than any imbalance within the limit.
    ends = np.arange(0, tiles + 1, tiles // chips)
    places = np.union1d(ends, even)
    shares = shares_before[places] - shares_before[places, None]
    limit = max(_MAX_SHARES, np.diff(shares_before[even]).max())
    hops = np.where((shares > 0) & (shares <= limit), shares**2 + ~np.isin(places, ends) * groups * limit**2, np.inf)
    costs, origins = np.where(places == 0, 0, np.inf), []
    for _ in range(groups):
        paths = costs[:, None] + hops
        costs = paths.min(axis=0)
        origins.append(paths.argmin(axis=0))
    path = [len(places) - 1]
    for origin in reversed(origins):
        path.append(origin[path[-1]])
    return tuple(places[path[::-1]].tolist())


def _held_bytes(schedule: Schedule) -> Ints:
    """Each tile's bytes in the step in which all together hold the most."""
    changes = np.zeros(len(schedule.steps) + 2, np.int64)
    for variable, (first, last) in schedule.lifetimes.items():
        changes[max(first, 0)] += variable.host_bytes
        changes[min(last, len(schedule.steps)) + 1] -= variable.host_bytes
    fullest = changes.cumsum().argmax()
    live = (variable for variable, (first, last) in schedule.lifetimes.items() if first <= fullest <= last)
    held_bytes = np.zeros(schedule.target.tiles, np.int64)
    for variable in (*schedule.resident, *live):
        mapping = schedule.mappings[variable]
        np.add.at(held_bytes, mapping.label, mapping.volumes * variable.storage.itemsize)
    return held_bytes
