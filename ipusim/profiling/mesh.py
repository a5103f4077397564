"""What the wires of a profile's mesh carry, and whether they or the tiles limit an exchange."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints
from ipusim.profiling.profile import Chip, Profile, Step
from ipusim.profiling.words import share, size


class Busiest(NamedTuple):
    sender: int
    receiver: int
    size_bytes: int
    #: For which it is busy.
    cycles: float

    @staticmethod
    def of(loads: Ints, chip: Chip) -> "Busiest":
        direction, place = divmod(int(loads.argmax()), loads.size // 4)
        ends = place, place + (1 if direction < 2 else chip.mesh_width)
        sender, receiver = reversed(ends) if direction % 2 else ends
        return Busiest(sender, receiver, int(loads.max()), int(loads.max()) / chip.wire_bytes_per_cycle)


def run_loads(profile: Profile) -> Ints | None:
    """The bytes on each wire in a run, on the chip whose busiest wire carries most. None if nothing crosses one."""
    steps = [step for step in profile.steps if step.mesh_bytes is not None and step.trips]
    chips = sorted({step.chips for step in steps})
    totals = (_total(step for step in steps if step.chips == own) for own in chips)
    return max(totals, key=np.max, default=None)


def _total(steps: Iterable[Step]) -> Ints:
    """Equal steps share an array, which is added once for all."""
    arrays, trips = {}, Counter[int]()
    for step in steps:
        arrays[id(step.mesh_bytes)] = step.mesh_bytes
        trips[id(step.mesh_bytes)] += step.trips
    return functools.reduce(np.add, (array * trips[key] for key, array in arrays.items() if array is not None))


def tile_cycles(step: Step, chip: Chip) -> float:
    """For which a trip's busiest tile sends or receives. It is 0 if the profile lacks the rate."""
    receiving = chip.exchange_bytes_per_second or np.inf
    sending = chip.sending_bytes_per_second or receiving
    seconds = max(int(step.sent_bytes.max()) / sending, int(step.received_bytes.max()) / receiving)
    return seconds * chip.clock_hz * (chip.tiles - chip.io_tiles)


def moving_cycles(step: Step, chip: Chip) -> float:
    """Those of a trip's exchange that grow with its data: the busiest tile's or the busiest wire's."""
    wire_cycles = 0 if step.mesh_bytes is None else int(step.mesh_bytes.max()) / chip.wire_bytes_per_cycle
    return max(tile_cycles(step, chip), wire_cycles)


def mesh_summary(profile: Profile) -> dict[str, int] | None:
    """None for a crossbar."""
    chip = profile.chip
    if not chip.mesh_width:
        return None
    loads, steps = run_loads(profile), [step for step in profile.steps if step.trips]
    crossed = sum(int(step.mesh_bytes.sum()) * step.trips for step in steps if step.mesh_bytes is not None)
    return {
        "width": chip.mesh_width,
        "wire_bytes": chip.copies * crossed,
        "max_wire_bytes": 0 if loads is None else int(loads.max()),
        "max_hops": max((step.hops for step in steps), default=0),
    }


def describe_mesh(profile: Profile) -> str:
    """Empty if nothing crosses a mesh."""
    if (loads := run_loads(profile)) is None:
        return ""
    wire = Busiest.of(loads, profile.chip)
    return (
        f"from tile {wire.sender} to tile {wire.receiver}; it carries {size(wire.size_bytes)}, "
        f"which takes {share(wire.cycles, profile.cycles.total)} of the time"
    )
