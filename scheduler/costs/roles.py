"""What each variable of a schedule is for, and the memory that each such role takes."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ipusim.dtypes import Ints
from ipusim.layout.views import Role, Variable
from ipusim.profiling.profile import ROLES, Lifetime
from ipusim.scheduler.chips.pipeline import Pipeline
from ipusim.scheduler.schedule import Schedule, is_move


def roles_of(schedule: Schedule) -> dict[Variable, Role]:
    """What stays on the chips is a weight, unless it was made for something else. A copy has the role of its source.

    Any other variable goes by the pass that writes it first, also if another pass then overwrites it in place.
    """
    carried = schedule.placement.per_part
    roles: dict[Variable, Role] = {v: v.role or ("cache" if v in carried else "weights") for v in schedule.resident}
    roles |= dict.fromkeys(schedule.inputs.values(), "activations")
    for step in schedule.steps:
        of_pass: Role = "activations" if step.origin.pass_name in ("forward", "recompute") else "gradients"
        for each in step.vertices:
            for variable in (v for view in each.outputs for v in view.variables if v not in roles):
                sources = each.inputs[0].variables if is_move(each) else ()
                roles[variable] = variable.role or next((roles[v] for v in sources if v in roles), of_pass)
    return {variable: roles.get(variable, "activations") for variable in schedule.mappings}


def bytes_on_chips(
    schedule: Schedule, pipeline: Pipeline, lives: Mapping[Variable, Lifetime], moments: Sequence[int]
) -> dict[str, Ints]:
    """By role, the variables on each chip at that chip's moment."""
    found = {role: np.zeros(len(moments), np.int64) for role in ROLES}
    others = [pipeline.held_by_others(moment) for moment in moments]
    for variable, life in lives.items():
        is_live = life.first_step <= moments[life.chip] <= life.last_step
        if copies := is_live * schedule.placement.copies(variable) + others[life.chip].get(variable, 0):
            found[life.role][life.chip] += copies * life.size_bytes
    return found


def bytes_in_steps(schedule: Schedule, pipeline: Pipeline, lives: Mapping[Variable, Lifetime]) -> dict[str, Ints]:
    """By role, the variables on the fullest tile in each step of its chip."""
    count = len(schedule.steps)
    changes = {role: [0] * (count + 2) for role in ROLES}
    for variable, life in lives.items():
        if life.fullest_tile_bytes:
            size_bytes = life.fullest_tile_bytes * schedule.placement.copies(variable)
            changes[life.role][max(life.first_step, 0)] += size_bytes
            changes[life.role][life.last_step + 1] -= size_bytes
    before = Counter[Variable]()
    for step in range(count):
        if (held := pipeline.held_by_others(step)) is not before:
            for sign, copies in ((-1, before), (1, held)):
                for variable, number in copies.items():
                    changes[lives[variable].role][step] += sign * number * lives[variable].fullest_tile_bytes
            before = held
    return {role: np.cumsum(own[:count], dtype=np.int64) for role, own in changes.items()}
