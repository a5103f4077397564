"""The kinds of value that an option takes: how each is checked, and how it is written on the command line."""

import contextlib
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ipusim.errors import Error


def number_or_text(text: str) -> object:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def pairs(flag: str, form: str, items: list[str] | None) -> dict[str, str]:
    """The values of a repeated `--flag NAME=VALUE`."""
    found = {}
    for item in items or ():
        name, _, value = item.partition("=")
        if not name or not value:
            raise Error(f"{flag} takes {form}, not {item!r}")
        if name in found:
            raise Error(f"{flag} gives {name} twice")
        found[name] = value
    return found


@dataclass(frozen=True)
class Kind:
    #: Ends the sentence "It must be ...".
    words: str
    accepts: Callable[[Any], bool]
    metavar: str = "N"
    #: What the command line's parser makes of the flag's text, and what turns that into the value.
    flag_type: Any = str
    parse: Callable[[Any], Any] = lambda given: given
    #: For a table from names of nodes, the kind of its values. Its flag is repeated, once for each node.
    entry: "Kind | None" = None

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise Error(f"{name} must be {self.words}, not {value!r:.80}")
        for node, each in value.items() if self.entry else ():
            assert self.entry
            self.entry.check(f"in {name}, the value for {node}", each)


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_table(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(name, str) for name in value)


def whole(low: int, high: int, *, word: str = "") -> Kind:
    """With `word`, that text is a value too."""

    def accepts(value: Any) -> bool:
        return bool(word) and value == word if isinstance(value, str) else is_whole(value) and low <= value <= high

    words = f"a whole number from {low} to {high:,}"
    if word:
        return Kind(f"{word} or {words}", accepts, f"N|{word}", parse=number_or_text)
    return Kind(words, accepts, flag_type=int, parse=lambda given: number_or_text(str(given)))


def choice(*names: str) -> Kind:
    words = f"{', '.join(names[:-1])} or {names[-1]}"
    return Kind(words, lambda value: isinstance(value, str) and value in names, "|".join(names))


def several(*names: str) -> Kind:
    """One of the names, or a list of them. Its flag is repeated."""
    one = choice(*names)

    def accepts(value: Any) -> bool:
        return one.accepts(value) or (isinstance(value, list | tuple | set) and all(map(one.accepts, value)))

    return Kind(f"{one.words}, or a list of those", accepts, one.metavar, list[str])


def by_node(entry: Kind, metavar: str) -> Kind:
    return Kind("a mapping from names of nodes", is_table, f"NODE={metavar}", list[str], entry=entry)


def _parts(text: str) -> dict[str, object]:
    found: dict[str, object] = {}
    for item in text.split(","):
        axis, colon, count = map(str.strip, item.partition(":"))
        if not colon or axis in found:
            raise Error(f"a split names each axis once, as in rows:8,inner:4, not {text!r}")
        found[axis] = number_or_text(count)
    return found


SWITCH = Kind(
    "True or False",
    lambda value: isinstance(value, numbers.Integral) or type(value).__name__ == "bool",  # NumPy's bool, too
    flag_type=bool,
)
SHARE = Kind("a number from 0 to 1", lambda value: isinstance(value, int | float) and 0 <= value <= 1, "X", float)
POSITIVE = Kind("a number above 0", lambda value: _is_number(value) and 0 < value < math.inf, "X", float)
RENAMING = Kind(
    "a mapping from outputs to inputs",
    is_table,
    "OUTPUT=INPUT",
    list[str],
    entry=Kind("the name of an input", lambda value: isinstance(value, str)),
)
NODES = Kind(
    "the name of a node, or a list of names",
    lambda value: isinstance(value, str | list | tuple | set) and all(isinstance(name, str) for name in value),
    "NODE",
    list[str],
)
FUNCTION = Kind("a function", callable)
PARTS = Kind(
    "a mapping from axes to whole numbers of parts, 1 or more",
    lambda value: is_table(value) and all(is_whole(count) and count >= 1 for count in value.values()),
    parse=_parts,
)
