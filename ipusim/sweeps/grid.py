"""What a grid's keys mean, and the points that it has."""

import difflib
import itertools
import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.errors import Error
from ipusim.options import OPTIONS
from ipusim.support.kinds import SWITCH
from ipusim.targets import Target, load_target, target_values

MAX_POINTS = 10_000

#: "option", "dim", "generate" or "target"; or, for one node's entry in an option that is a table, that option's name.
_Meaning = str


@dataclass(frozen=True)
class Setting:
    """One value of one key. `cell` is how rows show it."""

    kind: _Meaning
    name: str
    value: Any
    cell: object


Point = tuple[Setting, ...]


def grid_points(
    grid: Mapping[str, Iterable[object]], dimensions: Collection[str], sizes: Collection[str] = ()
) -> list[Point]:
    """Every combination, with the last key changing fastest."""
    return list(itertools.product(*grid_axes(grid, dimensions, sizes, MAX_POINTS)))


def grid_axes(
    grid: Mapping[str, Iterable[object]], dimensions: Collection[str], sizes: Collection[str], most: int
) -> list[list[Setting]]:
    """The values of each key.

    `dimensions` are the model's symbolic ones, and `sizes` are what a decoder has instead.
    """
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(key, str) for key in grid):
        raise Error('a grid maps at least one key to its values, as in {"tiles": [64, 128]}')
    axes: dict[tuple[_Meaning, str], list[Setting]] = {}
    for key, values in grid.items():
        if (meaning := _meaning(key, dimensions, sizes)) in axes:
            raise Error(f"{meaning[1]} is varied twice")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise Error(f"the values of {key} must be a list, not {values!r}")
        given = list(itertools.islice(values, most + 1))
        if not given:
            raise Error(f"{key} has no values")
        if len(given) * math.prod(map(len, axes.values())) > most:
            raise Error(f"with {key}, the grid goes past the limit of {most:,} points; give fewer values")
        axes[meaning] = [_setting(*meaning, value) for value in given]
    return list(axes.values())


def _meaning(key: str, dimensions: Collection[str], sizes: Collection[str]) -> tuple[_Meaning, str]:
    options = [name for name, option in OPTIONS.items() if not option.kind.entry]
    tables = {option.singular: name for name, option in OPTIONS.items() if option.kind.entry and option.singular}
    known: dict[_Meaning, Collection[str]] = {
        "option": options,
        "dim": dimensions,
        "generate": sizes,
        "target": target_values(load_target()),
    }

    def matches(name: str, kinds: Iterable[_Meaning]) -> list[tuple[_Meaning, str]]:
        spelled = ((kind, name.replace("-", "_") if kind in ("option", "generate") else name) for kind in kinds)
        return [(kind, name) for kind, name in spelled if name in known[kind]]

    prefix, _, rest = key.partition(".")
    if prefix in tables and rest:
        return tables[prefix], rest
    found = matches(rest, [kind for kind in known if kind == prefix]) or matches(key, known)
    # An option goes before the target's value, as --tiles does; but a model may call its dimensions anything.
    if len(found) > 1 and "dim" in dict(found):
        raise Error(f"{key} is ambiguous; write {' or '.join(f'{kind}.{name}' for kind, name in found)}")
    if found:
        return found[0]
    for singular, name in tables.items():
        if key in (singular, name):
            raise Error(f"vary the {singular} of one node or pattern at a time, with the key {singular}.NODE")
    names = [f"{kind}.{name}" if kind == prefix else name for kind, own in known.items() for name in own]
    close = [name for name in names if name.endswith(f".{key}")] or difflib.get_close_matches(key, names, 1)
    raise Error(
        f"cannot vary {key}: it is not an option, a dimension of the model or a value of the target"
        + (f"; did you mean {' or '.join(close[:3])}?" if close else ".")
        + f"\nOptions: {', '.join(options)}. Dimensions: {', '.join(dimensions or sizes) or 'none'}. "
        "`ipusim targets gc200` lists the target's values."
    )


def _setting(kind: _Meaning, name: str, value: Any) -> Setting:
    value = value.item() if isinstance(value, np.generic) else value
    if (kind, name) == ("option", "target"):
        if not isinstance(value, str | os.PathLike | Target):
            raise Error(f"a target is a name or a TOML file, not {value!r}")
        return Setting(kind, name, load_target(value), value.name if isinstance(value, Target) else os.fspath(value))
    # Any text is true to Python, so a mistyped "false" would switch the option on.
    if kind == "option" and OPTIONS[name].kind is SWITCH and value not in (True, False):
        raise Error(f"{name} must be true or false, not {value!r}")
    if kind in OPTIONS and (entry := OPTIONS[kind].kind.entry) and isinstance(value, str | Mapping):
        cell = value if isinstance(value, str) else ",".join(f"{key}:{each}" for key, each in value.items())
        return Setting(kind, name, entry.parse(cell), cell)
    if kind == "option" and name in ("offload", "keep_float32") and isinstance(value, str | list | tuple):
        names = [each for each in value.split("+") if each != "none"] if isinstance(value, str) else list(value)
        return Setting(kind, name, names, "+".join(map(str, names)) or "none")
    if kind == "option" and callable(value):
        return Setting(kind, name, value, getattr(value, "__name__", "a function"))
    if not (value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))):
        raise Error(f"a value of {name} must be a finite number, text, True or False, not {value!r}")
    return Setting(kind, name, value, value)
