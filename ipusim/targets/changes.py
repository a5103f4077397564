"""How a target differs from the built-in one that it was made from."""

import functools
from typing import Any

from ipusim.targets.files import BUILT_IN, load_target, target_values
from ipusim.targets.target import Target

#: A dotted key, the built-in target's value, and the target's own.
Change = tuple[str, Any, Any]

_LABELS = ("name", "description")


@functools.lru_cache(maxsize=8)
def changes_of(target: Target) -> tuple[str, tuple[Change, ...]]:
    """Against the built-in target of its name or, for any other name, the one from which it differs least."""
    values = {key: value for key, value in target_values(target).items() if key not in _LABELS}

    def against(name: str) -> tuple[str, tuple[Change, ...]]:
        base = _built_in_values(name)
        return name, tuple((key, base.get(key, ""), value) for key, value in values.items() if base.get(key) != value)

    bases = [target.name] if target.name in BUILT_IN else BUILT_IN
    return min(map(against, bases), key=lambda found: len(found[1]))


@functools.cache
def _built_in_values(name: str) -> dict[str, Any]:
    return target_values(load_target(name))
