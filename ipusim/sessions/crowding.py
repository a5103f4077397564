"""Finds the products that were planned for more memory than their step proved to have.

The planner cannot know which chip an op will get, or what the scheduler keeps for other micro-batches.
"""

from collections.abc import Mapping

import numpy as np

from ipusim.ir.operators import Origin
from ipusim.profiling.profile import Profile
from ipusim.scheduler.costs.memory import tile_bytes
from ipusim.scheduler.schedule import Schedule


def real_rooms(schedule: Schedule, profile: Profile, tried: Mapping[Origin, int]) -> dict[Origin, int]:
    """The bytes that are free for each product that overflows a tile, beside those that were `tried`.

    It is empty if a tile overflows anywhere else, since other plans would not help then.
    """
    memory, found = profile.memory, dict[Origin, int]()
    free_bytes = memory.capacity_bytes - memory.code_bytes.reshape(-1, profile.chip.tiles)
    #: For each product, what its fullest tile has free at its first step, apart from what that step needs.
    rooms: dict[Origin, int] = {}
    for step, priced in zip(schedule.steps, profile.steps, strict=True):
        left_bytes = free_bytes[list(priced.chips)].reshape(-1) - priced.live_bytes
        if step.vertices[0].kernel.axis_names and step.origin not in rooms:
            written = (variable for each in step.vertices for view in each.outputs for variable in view.variables)
            own_bytes = sum(
                (tile_bytes(schedule, variable) for variable in written), priced.received_bytes + step.scratch_bytes
            )
            rooms[step.origin] = int(np.min(left_bytes + own_bytes))
        if (excess_bytes := -int(left_bytes.min())) > 0:
            origin = next((origin for origin, _ in step.shares if rooms.get(origin, 0) > 0), None)
            if origin is None:
                return {}
            lowered_bytes = tried[origin] - excess_bytes if origin in tried else rooms[origin]
            found[origin] = min(rooms[origin], lowered_bytes, found.get(origin, lowered_bytes))
    return {**tried, **found} if found else {}
