"""The Python types that the sessions' own keywords take. What their values may be is checked where they are used."""

import numbers
import os
from collections.abc import Callable, Iterable

from ipusim.errors import Error
from ipusim.support.kinds import SWITCH, is_table


def _is_names(value: object) -> bool:
    if isinstance(value, Iterable) and iter(value) is value:
        return True  # Looking would use it up.
    return isinstance(value, Iterable) and all(isinstance(name, str) for name in value)


_KINDS: dict[str, tuple[Callable[[object], bool], str]] = {
    "text": (lambda value: isinstance(value, str), "backend address goal loss output"),
    SWITCH.words: (SWITCH.accepts, "advice allow_oom ignore_eos chat suggest"),
    'a number or "dynamic"': (lambda value: isinstance(value, numbers.Real | str), "loss_scale"),
    "a name or a list of names": (_is_names, "allow gradients tensors trainable frozen"),
    "a mapping whose keys are names": (is_table, "dims overrides inputs grid space generate"),
    "a function": (callable, "progress on_token"),
}
_KEYWORDS = {name: (test, kind) for kind, (test, names) in _KINDS.items() for name in names.split()}


def check_types(**arguments: object) -> None:
    """None stands for an argument's default."""
    for name, value in arguments.items():
        if name in _KEYWORDS and value is not None and not _KEYWORDS[name][0](value):
            raise Error(f"{name} must be {_KEYWORDS[name][1]}, not {value!r:.80}")


def distinct_names(names: Iterable[str] | None) -> list[str]:
    """For an argument that is a name or a list of names."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))


def check_path(path: object, what: str = "a file") -> None:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise Error(f"{what} is named by a string or a path, not by {path!r:.80}")
