"""A profile's energy, by what it is spent on and by operator. Both are None if the profile is too old to say."""

from dataclasses import fields

from ipusim.profiling.profile import Energy, Profile


def energy_by_cause(profile: Profile) -> dict[str, float] | None:
    """In joules, of all chips."""
    if profile.chip.idle_watts is None:
        return None
    causes = (field.name for field in fields(Energy))
    spent = {cause: sum((getattr(s.energy, cause) * s.trips for s in profile.steps), 0.0) for cause in causes}
    return spent | {"idle": _idle_joules(profile, profile.cycles.total)}


def total_joules(profile: Profile) -> float | None:
    return None if (spent := energy_by_cause(profile)) is None else sum(spent.values())


def operator_joules(profile: Profile) -> list[float] | None:
    """Each is charged all chips' idling during its cycles on the critical path, so they add up to the total."""
    if profile.chip.idle_watts is None:
        return None
    found = [0.0] * len(profile.operators)
    for step in profile.steps:
        joules = step.energy.total * step.trips + _idle_joules(profile, step.cycles.total)
        whole = sum(weight for _, weight in step.shares)
        for row, weight in step.shares:
            found[row] += joules * weight / whole
    return found


def _idle_joules(profile: Profile, cycles: int) -> float:
    chip = profile.chip
    return chip.ipus * (chip.idle_watts or 0.0) * cycles / chip.clock_hz
