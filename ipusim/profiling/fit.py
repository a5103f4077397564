"""Says why a program does not fit."""

from ipusim.profiling.profile import Profile

_TENSORS_SHOWN = 3


def peak_moment(profile: Profile) -> str:
    """When the fullest tile is at its fullest."""
    if profile.memory.fullest_step is None:
        return "while the host writes inputs or reads outputs"
    operator = profile.operators[profile.steps[profile.memory.fullest_step].operator]
    return f"in step {profile.memory.fullest_step} ({operator.type} {operator.name})"


def why_not(profile: Profile) -> str:
    memory = profile.memory
    over = int((memory.peak_bytes > memory.capacity_bytes).sum())
    largest = ", ".join(f"{item.name} {item.size_bytes:,}" for item in memory.fullest_tensors[:_TENSORS_SHOWN])
    return (
        f"the program does not fit: tile {memory.fullest_tile} needs {memory.max_tile_bytes:,} bytes "
        f"{peak_moment(profile)} and has {memory.capacity_bytes:,}.\n"
        f"{over:,} of {profile.chip.tiles:,} tiles are over. On this one, weights take "
        f"{int(memory.resident_bytes[memory.fullest_tile]):,} bytes; the largest items are {largest}.\n"
        "To run it all the same, pass --allow-oom (in Python, allow_oom=True)."
    )
