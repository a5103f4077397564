"""How much of the host's memory a schedule takes when it runs."""

import itertools

from ipusim.scheduler.schedule import Schedule
from ipusim.support.host_memory import require_host_memory


def check_footprint(schedule: Schedule, what: str, *, holds_tiles: bool = True) -> None:
    """Counts tensors but no kernel's scratch space, so whatever it refuses could not have run.

    Without `holds_tiles` they are on a cluster, and only inputs, outputs and one weight at a time pass through here.
    """
    inputs = set(schedule.inputs.values())
    fed_bytes = sum(variable.size * variable.dtype.itemsize for variable in inputs)
    output_bytes = sum(view.size * view.dtype.itemsize for view in schedule.outputs.values())
    if holds_tiles:
        changes = [0] * (len(schedule.steps) + 3)
        for variable, (first, last) in schedule.lifetimes.items():
            if variable not in inputs:  # A group may share the caller's array.
                changes[first + 1] += variable.host_bytes
                changes[last + 2] -= variable.host_bytes
        changes[-2] += output_bytes
        held_bytes = sum(variable.host_bytes for variable in schedule.resident) + max(itertools.accumulate(changes))
    else:
        held_bytes = max([output_bytes, *(variable.host_bytes for variable in schedule.resident)])
    require_host_memory(fed_bytes + held_bytes, what)
