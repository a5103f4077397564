"""Messages, which go to standard error so that standard output holds only what was asked for."""

import sys


def say(message: str) -> None:
    """Prints plain text: names in the message may hold anything, and a terminal would obey control characters."""
    from ipusim.profiling.words import printable

    print(*map(printable, message.rstrip("\n").split("\n")), sep="\n", file=sys.stderr, flush=True)
