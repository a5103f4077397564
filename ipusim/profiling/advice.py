"""Changes to suggest, in the options that suit a profile. One that is already made is an empty string."""

import shlex

from ipusim.profiling.profile import Profile

# The settings that are counts but no dimension of the model.
_COUNTS = ("ipus", "micro_batches", "replicas", "tensor_parallel", "io_tiles", "seed")


def suggest(*changes: str) -> str:
    return f"Try {'; or '.join(filter(None, changes))}."


def setting(profile: Profile, name: str) -> str:
    """Empty if the option has its default."""
    return dict(profile.settings).get(name, "")


def has_gradients(profile: Profile) -> bool:
    return any("Grad" in operator.type for operator in profile.operators)


def is_decoder(profile: Profile) -> bool:
    """Whether it is one of a generation session's programs, whose sizes have flags of their own."""
    return setting(profile, "program") in ("prefill", "decode")


def half(profile: Profile, reason: str) -> str:
    return "" if setting(profile, "precision") == "float16" else f"--precision float16, {reason}"


def batch(profile: Profile, size: str) -> str:
    """Names the model's own dimension, which is one that has the size of the batch."""
    if is_decoder(profile):
        return f"a {size} batch (--batch-size N)"
    names = [name for name, value in profile.settings if value == str(profile.samples) and name not in _COUNTS]
    if not names:
        return f"a model with a {size} batch"
    name = min(names, key=lambda each: "batch" not in each.lower())
    return (
        f"a {size} batch (--dim {shlex.quote(f'{name}=N')}{', or --batch-size with --data' * has_gradients(profile)})"
    )
