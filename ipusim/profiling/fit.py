"""Says why a program does not fit, and what would."""

from collections.abc import Sequence

from ipusim.profiling.profile import Profile, Suggestion

_TENSORS_SHOWN = 3


def tile_name(profile: Profile, position: int) -> str:
    """For a position in the arrays of `Memory`."""
    chip, tile = divmod(position, profile.chip.tiles)
    return f"tile {tile}" + f" of chip {chip}" * (profile.chip.shown_ipus > 1)


def peak_moment(profile: Profile) -> str:
    """When the fullest tile is at its fullest."""
    if profile.memory.fullest_step is None:
        return "while the host writes inputs or reads outputs"
    operator = profile.operators[profile.steps[profile.memory.fullest_step].operator]
    return f"in step {profile.memory.fullest_step} ({operator.type} {operator.name})"


def overflow(profile: Profile) -> str:
    memory = profile.memory
    over = int((memory.peak_bytes > memory.capacity_bytes).sum())
    largest = ", ".join(f"{item.name} {item.size_bytes:,}" for item in memory.fullest_tensors[:_TENSORS_SHOWN])
    return (
        f"{tile_name(profile, memory.fullest_tile)} needs {memory.max_tile_bytes:,} bytes "
        f"{peak_moment(profile)} and has {memory.capacity_bytes:,}.\n"
        f"{over:,} of {len(memory.peak_bytes):,} tiles are over. On this one, weights take "
        f"{int(memory.resident_bytes[memory.fullest_tile]):,} bytes; the largest items are {largest}."
    )


def caveats(suggestions: Sequence[Suggestion]) -> list[str]:
    has_dims = any("--dim " in each.flags for each in suggestions)
    return ["With --dim, any inputs that you give must have that size too."] * has_dims


def why_not(profile: Profile, remedies: Sequence[Suggestion] | None) -> str:
    """`remedies` is None if there was no search."""
    lines = [f"the program does not fit: {overflow(profile)}"]
    if remedies:
        lines += ["It fits with any of:", *(f"  {remedy}" for remedy in remedies)]
        lines += caveats(remedies)
    elif remedies is not None:
        lines.append("No change that was tried fits. `ipusim tune` searches further.")
    return "\n".join([*lines, "To run it all the same, pass --allow-oom (in Python, allow_oom=True)."])
