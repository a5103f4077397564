"""Lists of names in messages."""

from collections.abc import Iterable


def listed(names: Iterable[str], most: int) -> str:
    """The first so many and a count of the rest, as in "a, b and 3 more", or "none"."""
    every = list(names)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest if every else "none"
