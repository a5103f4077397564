"""What each chip of a profile does and holds, and what passes between them."""

from collections import Counter
from typing import NamedTuple

from ipusim.profiling.profile import Chip, Profile
from ipusim.profiling.words import counted, metric


class ChipLoad(NamedTuple):
    #: Positions in `Profile.operators`, in the order in which they first run.
    operators: tuple[int, ...]
    busy_cycles: int
    max_tile_bytes: int
    resident_bytes: int


class LinkLoad(NamedTuple):
    """Traffic from one chip to another, in all replicas. With no receiver, it is among the sender's replicas."""

    sender: int
    receiver: int | None
    size_bytes: int
    cycles: int

    @property
    def name(self) -> str:
        return f"chip {self.sender} to {'its replicas' if self.receiver is None else f'chip {self.receiver}'}"


def chip_loads(profile: Profile) -> list[ChipLoad]:
    """For each chip of a replica."""
    count, memory = profile.chip.replica_ipus, profile.memory
    rows: list[dict[int, None]] = [{} for _ in range(count)]
    for step in profile.steps:
        if not step.link_bytes:
            for chip in step.chips:
                rows[chip].update(dict.fromkeys(row for row, _ in step.shares))
    peaks = memory.peak_bytes.reshape(count, -1).max(axis=1).tolist()
    resident = memory.resident_bytes.reshape(count, -1).sum(axis=1).tolist()
    return list(map(ChipLoad, map(tuple, rows), profile.busy_cycles(), peaks, resident))


def link_loads(profile: Profile) -> list[LinkLoad]:
    sizes, cycles = Counter[tuple[int, ...]](), Counter[tuple[int, ...]]()
    for step in profile.steps:
        if step.link_bytes:
            sizes[step.chips] += step.link_bytes * step.trips
            cycles[step.chips] += step.trip_cycles.total * step.trips
    return [LinkLoad(ends[0], ends[1] if ends[1:] else None, sizes[ends], cycles[ends]) for ends in sorted(sizes)]


def describe_machine(chip: Chip) -> str:
    tiles = f"{counted(chip.tiles, 'tile')} at {metric(chip.clock_hz, 'Hz')}"
    if chip.ipus == 1:
        return f"{chip.name}, {tiles}"
    replicas = f", as {chip.replicas} replicas" if chip.replicas > 1 else ""
    return f"{chip.ipus} × {chip.name}, each with {tiles}{replicas}"


def name_tile(chip: Chip, tile: int) -> str:
    """`tile` counts through a replica's chips."""
    return f"tile {tile}" if chip.replica_ipus == 1 else f"tile {tile % chip.tiles} of chip {tile // chip.tiles}"
