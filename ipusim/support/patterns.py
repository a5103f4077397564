"""Names that users give for nodes and weights, which may be patterns as in a shell."""

import fnmatch


def matches(name: str, pattern: str) -> bool:
    """A name that holds brackets or stars still matches itself."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)
