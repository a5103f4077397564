"""Says why a program does not fit, and what would."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ipusim.profiling.profile import Profile

_TENSORS_SHOWN = 3


@dataclass(frozen=True)
class Remedy:
    """Keywords of a session with which the model was estimated again, and fits."""

    options: Mapping[str, Any]
    max_tile_bytes: int
    cycles: int

    def __str__(self) -> str:
        return self.described()

    def described(self, sample_dims: Collection[str] = ()) -> str:
        """As options of the command line, where `--batch-size` sets `sample_dims`."""
        dims = self.options.get("dims", {}).items()
        flags = list({f"--batch-size {size}" for name, size in dims if name in sample_dims})
        flags += [f"--dim {shlex.quote(f'{name}={size}')}" for name, size in dims if name not in sample_dims]
        others = (f"--{name.replace('_', '-')} {value}" for name, value in self.options.items() if name != "dims")
        flags += [flag.removesuffix(" True") for flag in others]
        return f"{' '.join(flags)} (fullest tile {self.max_tile_bytes:,} bytes, {self.cycles:,} cycles)"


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


def why_not(profile: Profile, remedies: Sequence[Remedy], sample_dims: Collection[str] = ()) -> str:
    memory = profile.memory
    over = int((memory.peak_bytes > memory.capacity_bytes).sum())
    largest = ", ".join(f"{item.name} {item.size_bytes:,}" for item in memory.fullest_tensors[:_TENSORS_SHOWN])
    advice = "\n  ".join(["It fits with any of:", *(remedy.described(sample_dims) for remedy in remedies)])
    if any(name not in sample_dims for remedy in remedies for name in remedy.options.get("dims", ())):
        advice += "\nWith --dim, any inputs that you give must have that size too."
    if not remedies:
        advice = "No other precision, batch, memory proportion or number of chips was found that fits."
    return (
        f"the program does not fit: {tile_name(profile, memory.fullest_tile)} needs {memory.max_tile_bytes:,} bytes "
        f"{peak_moment(profile)} and has {memory.capacity_bytes:,}.\n"
        f"{over:,} of {len(memory.peak_bytes):,} tiles are over. On this one, weights take "
        f"{int(memory.resident_bytes[memory.fullest_tile]):,} bytes; the largest items are {largest}.\n"
        f"{advice}\n"
        "To run it all the same, pass --allow-oom (in Python, allow_oom=True)."
    )
