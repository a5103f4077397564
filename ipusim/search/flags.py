"""The keywords of a session, as a shell takes them."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from ipusim.options import OPTIONS, flag_of
from ipusim.support.kinds import SWITCH
from ipusim.targets import Target


def flags_of(keywords: Mapping[str, Any], instead_of: Mapping[str, Any] | None = None) -> str:
    """No flag undoes a switch or an item of a list, so those of `instead_of` that must go follow the word without."""
    earlier = {name: instead_of[name] for name in keywords if instead_of and name in instead_of}
    old, new = list(_flags(earlier)), list(_flags(keywords))
    kept = {flag[0] for flag in new if flag[0] != "--offload"}
    dropped = [f"without {shlex.join(flag)}" for flag in old if flag not in new and flag[0] not in kept]
    return " ".join([*(shlex.join(flag) for flag in new if flag not in old), *dropped])


def _flags(keywords: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for name, value in keywords.items():
        flag = flag_of(name) if name in OPTIONS else {"dims": "--dim"}.get(name, f"--{name.replace('_', '-')}")
        if name in OPTIONS and OPTIONS[name].kind is SWITCH:
            yield from [(flag,)] * (bool(value) == (OPTIONS[name].default is False))
        elif isinstance(value, Mapping):
            yield from ((flag, f"{key}={_text(each)}") for key, each in value.items())
        else:
            yield from ((flag, _text(each)) for each in (value if isinstance(value, list | tuple) else [value]))


def _text(value: object) -> str:
    if isinstance(value, Target):
        return value.name
    return ",".join(f"{key}:{each}" for key, each in value.items()) if isinstance(value, Mapping) else str(value)
