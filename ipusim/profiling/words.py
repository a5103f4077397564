"""Figures and names as people read them."""

from ipusim.profiling.profile import Operator

PROGRAM_WORDS = {
    "inference": "inference",
    "gradients": "a forward pass and its gradients",
    "training": "a training step",
    "prefill": "one chunk of a decoder's prefill",
    "decode": "one step of decoding",
    "tile graph": "a tile graph",
}
PASS_WORDS = {"forward": "forward", "recompute": "recomputation", "backward": "backward", "optimizer": "optimiser"}
ROLE_WORDS = {
    "weights": "weights",
    "optimizer": "optimiser state",
    "cache": "cache",
    "activations": "activations",
    "gradients": "gradients",
    "buffers": "buffers",
    "code": "code",
}
CAUSE_WORDS = {
    "arithmetic": "arithmetic",
    "memory": "tile memory",
    "exchange": "exchange",
    "links": "links",
    "offchip": "off-chip memory",
    "idle": "idling",
}


def printable(text: str) -> str:
    """Writes control characters as escapes, so that a terminal shows them instead of obeying them."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def label(operator: Operator) -> str:
    """Exporters often put the type in the name."""
    return operator.name if operator.type in operator.name else f"{operator.name} ({operator.type})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def share(part: float, whole: float) -> str:
    return "-" if not part or not whole else "<1%" if part < whole / 100 else f"{part / whole:.0%}"


def size(size_bytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 2**power:
            return f"{size_bytes / 2**power:,.1f} {unit}"
    return f"{size_bytes:,.0f} B"


def metric(value: float, unit: str) -> str:
    value = float(f"{value:.3g}")  # Rounded first, so that 999.7 takes the next prefix.
    for power, prefix in zip(range(15, -12, -3), ("P", "T", "G", "M", "k", "", "m", "u", "n"), strict=True):
        if value >= 10.0**power:
            return f"{value / 10.0**power:g} {prefix}{unit}"
    return f"{value:g} {unit}"
