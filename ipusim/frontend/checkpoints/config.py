"""The values of a config.json, each checked when it is asked for."""

import math
from collections.abc import Mapping
from typing import Any

from ipusim.errors import Error
from ipusim.support.kinds import is_whole

_MAX_COUNT = 1 << 24


class Config:
    """`defaults` are those of transformers for the family. A null stands for itself, and not for the default."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        self._values = {**(defaults or {}), **values}

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def changed(self, **values: Any) -> "Config":
        """For a family that ignores some settings, or reads them in its own way."""
        return Config(values, self._values)

    def count(self, name: str, otherwise: int | None = None, *, least: int = 1) -> int:
        value = otherwise if self.get(name) is None else self.get(name)
        if not is_whole(value) or not least <= int(value or 0) <= _MAX_COUNT:
            raise Error(f"the config's {name} must be a whole number from {least} to {_MAX_COUNT:,}, not {value!r:.80}")
        return int(value or 0)

    def number(self, name: str, otherwise: float | None = None) -> float:
        value = otherwise if self.get(name) is None else self.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise Error(f"the config's {name} must be a number, 0 or more, not {value!r:.80}")
        return float(value)

    def flag(self, name: str, *, otherwise: bool = False) -> bool:
        if not isinstance(value := self.get(name), bool | None):
            raise Error(f"the config's {name} must be true or false, not {value!r:.80}")
        return otherwise if value is None else value

    def items(self, name: str, length: int | None = None) -> list[Any]:
        """Empty if there is none."""
        value = self.get(name) or []
        if not isinstance(value, list) or (value and length not in (None, len(value))):
            raise Error(f"the config's {name} must be a list{f' of {length}' * bool(length)}, not {value!r:.80}")
        return value

    def choice(self, name: str, choices: Mapping[str, Any], otherwise: str | None = None) -> Any:
        value = self.get(name) or otherwise
        if not isinstance(value, str) or value not in choices:
            raise Error(f"the config's {name} is {value!r:.80}, but ipusim has only {', '.join(choices)}")
        return choices[value]

    def refuse(self, *names: str) -> None:
        """These settings change the arithmetic, in ways that ipusim lacks."""
        for name in filter(self.get, names):
            raise Error(f"the config sets {name}, which ipusim does not implement")
