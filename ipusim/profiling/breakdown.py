"""A profile's cycles by pass and by any group of operators, and its memory by role."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from ipusim.profiling.energy import operator_joules
from ipusim.profiling.profile import PASSES, Operator, Phases, Profile, Request

K = TypeVar("K", bound=Hashable)


class Cost(NamedTuple):
    operator: Operator
    #: On the critical path.
    phases: Phases
    #: With those that other work hides.
    own_cycles: int
    #: None if the profile is too old to say.
    joules: float | None


class Total(NamedTuple):
    operators: int
    phases: Phases
    own_cycles: int
    joules: float | None

    @staticmethod
    def of(costs: list[Cost]) -> "Total":
        phases = Phases(*map(sum, zip(*(cost.phases for cost in costs), strict=True)))
        joules = None if costs[0].joules is None else sum(cost.joules or 0.0 for cost in costs)
        return Total(len(costs), phases, sum(cost.own_cycles for cost in costs), joules)

    def summary(self) -> dict[str, float | None]:
        cycles = {"cycles": self.phases.total, "own_cycles": self.own_cycles}
        return {"operators": self.operators, **cycles, "energy_joules": self.joules}


class RoleShare(NamedTuple):
    """At the fullest tile's peak; on all chips, each when it holds most; and in their off-chip memory."""

    fullest_tile_bytes: int
    chip_bytes: int
    offchip_bytes: int


def operator_costs(profile: Profile) -> list[Cost]:
    critical = profile.operator_cycles()
    own = profile.operator_cycles(with_hidden=True) if hides_work(profile) else critical
    joules = operator_joules(profile) or itertools.repeat(None)
    return list(map(Cost, profile.operators, critical, (phases.total for phases in own), joules))


def hides_work(profile: Profile) -> bool:
    """Whether some steps lie off the critical path."""
    return any(step.hidden_trips for step in profile.steps)


def totals_by(costs: Iterable[Cost], groups: Callable[[Operator], Iterable[K]]) -> dict[K, Total]:
    """An operator counts to each of its `groups`. They are in the order in which they first run."""
    members = defaultdict(list)
    for cost in costs:
        for group in groups(cost.operator):
            members[group].append(cost)
    return {group: Total.of(own) for group, own in members.items()}


def pass_totals(costs: Iterable[Cost]) -> dict[str, Total]:
    """Empty if the profile is too old to say."""
    totals = totals_by(costs, lambda operator: [operator.pass_name])
    return {name: totals[name] for name in PASSES if name in totals}


def cycles_by_pass(costs: Iterable[Cost]) -> dict[str, int]:
    return {name: total.phases.total for name, total in pass_totals(costs).items()}


def request_cycles(request: Request) -> dict[str, int]:
    return {"prefill": request.chunks * request.prefill_cycles, "decode": request.decode_steps * request.decode_cycles}


def memory_by_role(profile: Profile) -> dict[str, RoleShare]:
    """Empty if the profile is too old to say."""
    at_peak, copies = Counter[str](), profile.chip.copies
    for item in profile.memory.fullest_tensors:
        at_peak[item.role] += item.size_bytes
    return {
        each.role: RoleShare(at_peak[each.role], copies * sum(each.chip_bytes), copies * each.offchip_bytes)
        for each in profile.memory.roles
    }
