"""Reads, checks and writes target files."""

import dataclasses
import difflib
import functools
import json
import numbers
import os
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from ipusim.errors import Error
from ipusim.support.arguments import check_path, check_types
from ipusim.support.files import decoded, open_input
from ipusim.targets.target import FunctionCycles, Target

BUILT_IN = ("gc2", "gc200", "bow", "c600")
FORMAT = 1
MAX_TILES = 1 << 20

# The one complete file. Its keys are the keys that exist, and the other targets say how they differ from it.
_ROOT = "gc200"
# Within these, every cycle count stays finite.
_SMALLEST, _LARGEST = 1e-3, 1e15
_MAX_FILE_BYTES = 1 << 16
_MAY_BE_ZERO = ("_cycles", "_seconds", "offchip.bytes", "float8.inputs")
_CHOICES = {"link.topology": ("line", "ladder"), "exchange.topology": ("crossbar", "mesh")}


def load_target(
    target: str | os.PathLike[str] | Target = _ROOT,
    *,
    tiles: int | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Target:
    """Returns a built-in target or reads a TOML file.

    `overrides` changes values by their dotted keys, such as `exchange.sync_cycles`; `tiles` uses part of the chip.
    """
    check_types(overrides=overrides)
    if not isinstance(target, Target):
        check_path(target, "a target")
    source = f"target {target.name if isinstance(target, Target) else os.fspath(target)}"
    values = target_values(target) if isinstance(target, Target) else _read(os.fspath(target))
    _apply(values, overrides or {}, source)
    if tiles is not None:
        if isinstance(tiles, bool) or not isinstance(tiles, numbers.Integral) or not 1 <= int(tiles) <= values["tiles"]:
            raise Error(
                f"tiles must be a whole number from 1 to {values['tiles']:,} on {source}, not {tiles!r}; "
                "for a larger chip, change the target's own value (--set tiles=N)"
            )
        values["tiles"] = int(tiles)
    built: Target = _build(Target, _nest(values))
    return built


def target_values(target: Target) -> dict[str, Any]:
    """Every value of a target, by its dotted key."""
    values = _flatten(dataclasses.asdict(target))
    return {key: value for key, value in values.items() if value is not None and key != "spare_tiles"}


def target_toml(target: Target) -> str:
    """Every value of a target, as a file to edit."""
    lines = [f"format = {FORMAT}", f'base = "{_ROOT}"']
    sections = []
    for key, value in _nest(target_values(target)).items():
        if isinstance(value, dict):
            sections += ["", f"[{key}]", *(f"{name} = {_toml(item)}" for name, item in value.items())]
        else:
            lines.append(f"{key} = {_toml(value)}")
    return "\n".join([*lines, *sections, ""])


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def _read(name: str) -> dict[str, Any]:
    return dict(_built_in(name)) if name in BUILT_IN else _parse(name)


def _text(name: str) -> str:
    if name in BUILT_IN:
        return (resources.files(__package__) / f"{name}.toml").read_text(encoding="utf-8")
    if not os.path.lexists(name):
        raise Error(f"target {name} is neither built in ({', '.join(BUILT_IN)}) nor a file")
    with open_input(name) as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise Error(f"target {name} has over {_MAX_FILE_BYTES:,} bytes, so it is not a target file")
    try:
        return decoded(data)
    except UnicodeDecodeError:
        raise Error(f"target {name} is not UTF-8 text; save it as UTF-8") from None


def _parse(name: str) -> dict[str, Any]:
    text = _text(name)
    try:
        given = _flatten(tomllib.loads(text))
    except (ValueError, RecursionError) as error:  # A number of too many digits is a plain ValueError.
        # The line is quoted, since what is wrong with it may not show in an editor, like a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = ": " + repr(text.split("\n")[int(place[1]) - 1][:80]) if place else ""
        raise Error(f"target {name} is not valid TOML: {error}{line}") from None
    if (version := given.pop("format", FORMAT)) != FORMAT:
        advice = "upgrade ipusim" if isinstance(version, int) and version > FORMAT else f"write format = {FORMAT}"
        raise Error(f"target {name} has format {version!r}, but this ipusim reads format {FORMAT}; {advice}")
    if name == _ROOT:
        return given
    if (base := given.pop("base", None)) not in BUILT_IN:
        raise Error(
            f'target {name} must name the built-in target that it changes, as in base = "{_ROOT}" '
            f"(one of {', '.join(BUILT_IN)}); `ipusim targets {_ROOT}` prints a file to start from"
        )
    values = _read(base) | {"name": Path(name).stem, "description": f"A variant of {base}"}
    _apply(values, given, f"target {name}")
    return values


_built_in = functools.cache(_parse)


def _apply(values: dict[str, Any], changes: Mapping[str, object], source: str) -> None:
    for key, value in changes.items():
        if key not in values:
            close = [name for name in values if name.endswith(f".{key}")] or difflib.get_close_matches(key, values, 1)
            hint = f"did you mean {close[0]}?" if close else f"`ipusim targets {_ROOT}` lists them all"
            raise Error(f"{source} has no value called {key}; {hint}")
        try:
            values[key] = _checked(key, value, type(values[key]))
        except ValueError as error:
            raise Error(f"{source}: {key} must be {error}, not {value!r}") from None


def _checked(key: str, value: Any, kind: type) -> object:
    """Converts a value to the type that its key has in the root file, or says what it must be."""
    if kind is str:
        if not isinstance(value, str):
            raise ValueError("text")
        if value not in _CHOICES.get(key, [value]):
            raise ValueError(" or ".join(_CHOICES[key]))
        return value
    may_be_zero = key.endswith(_MAY_BE_ZERO) or key.startswith(("functions.", "code.", "energy."))
    low = 0 if may_be_zero else 1 if kind is int else _SMALLEST
    high = MAX_TILES if key == "tiles" else _LARGEST
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (kind is int and value % 1):
        raise ValueError(f"a {'whole ' if kind is int else ''}number from {low:g} to {high:.7g}")
    return kind(value)


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = value
    return nested


def _build(kind: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        kinds = {field.name: field.type for field in dataclasses.fields(kind)}
        return kind(**{name: _build(kinds[name], item) for name, item in value.items()})
    return {name: FunctionCycles(**cycles) for name, cycles in value.items()}
