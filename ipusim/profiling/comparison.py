"""Two profiles, operator by operator."""

from collections import Counter
from typing import Any, NamedTuple

from ipusim.profiling.chips import describe_changes, describe_machine
from ipusim.profiling.profile import Operator, Profile
from ipusim.profiling.words import PASS_WORDS


class Change(NamedTuple):
    """The cycles are None in a profile that lacks the operator."""

    name: str
    type: str
    before_cycles: int | None
    after_cycles: int | None
    change_cycles: int


class Total(NamedTuple):
    """`unit` is "count", "seconds", "joules" or "bytes"."""

    name: str
    unit: str
    before: float
    after: float


def describe_run(profile: Profile) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in profile.settings)
    parts = profile.model, describe_machine(profile.chip), describe_changes(profile.chip), settings
    return "; ".join(filter(None, parts))


def total_changes(before: Profile, after: Profile) -> list[Total]:
    """The main figures, where both profiles have them."""
    old, new = _totals(before), _totals(after)
    return [Total(*key, old[key], new[key]) for key in new if old.get(key) is not None and new[key] is not None]


def operator_changes(before: Profile, after: Profile) -> list[Change]:
    """Largest first, in either direction. They add up to the change of the total."""
    old, new = _cycles(before), _cycles(after)
    changes = [Change(key.name, key.type, old.get(key), new.get(key), new[key] - old[key]) for key in {**new, **old}]
    return sorted(changes, key=lambda change: -abs(change.change_cycles))


def comparison(before: Profile, after: Profile) -> dict[str, Any]:
    """What `ipusim report A B --json` prints."""
    changes = [change._asdict() for change in operator_changes(before, after)]
    return {"before": before.summary(), "after": after.summary(), "ops": changes}


def _totals(profile: Profile) -> dict[tuple[str, str], Any]:
    figures = profile.summary()
    passes = figures["cycles_by_pass"] if len(figures["cycles_by_pass"]) > 1 else {}
    return {
        ("Cycles", "count"): figures["cycles"]["total"],
        **{(f"{phase.capitalize()} cycles", "count"): count for phase, count in profile.cycles._asdict().items()},
        **{(f"{PASS_WORDS[name].capitalize()} cycles", "count"): count for name, count in passes.items()},
        ("Time", "seconds"): figures["seconds"],
        ("Samples a second", "count"): figures["samples_per_second"],
        ("Exchanged", "bytes"): figures["exchange_bytes"],
        ("Energy", "joules"): figures["energy_joules"],
        ("Fullest tile", "bytes"): figures["memory"]["max_tile_bytes"],
    }


def _cycles(profile: Profile) -> Counter[Operator]:
    """An operator is the same whether or not it works in place."""
    cycles = Counter[Operator]()
    for operator, phases in zip(profile.operators, profile.operator_cycles(), strict=True):
        cycles[Operator(operator.name, operator.type.removesuffix("Inplace"))] += phases.total
    return cycles
