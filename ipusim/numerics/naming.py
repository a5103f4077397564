"""From nodes to the patterns of `keep_float32` that stand for just those."""

import functools
import re
from collections.abc import Collection

from ipusim.ir.operators import Origin, whole_name

_LEAST_FOR_WILDCARD = 3
_NUMBER = re.compile(r"\d+")


def name_of(node: Origin) -> str:
    """The model's own node, which is spared together with its pieces and its gradient."""
    name = whole_name(node.name)
    return name.removesuffix(".grad") if node.type.endswith("Grad") else name


def family_of(name: str) -> str:
    """A pattern for the same node in every layer: the first number in its name is open."""
    return _NUMBER.sub("*", _literal(name), count=1)


def patterns_for(names: Collection[str], nodes: Collection[Origin]) -> list[str]:
    """A wildcard stands for the same node in several layers, if none of the other `nodes` answers to it."""
    wanted = set(names)

    @functools.cache
    def is_exact(pattern: str) -> bool:
        members = {name_of(node) for node in nodes if node.answers_to(pattern)}
        return members <= wanted and len(members) >= _LEAST_FOR_WILDCARD and len(set(map(family_of, members))) == 1

    def pattern_for(name: str) -> str:
        # A star may stand for more than a number, as for `0/attention` in `layer.*/output`.
        as_long = _NUMBER.sub(lambda number: "?" * len(number[0]), _literal(name), count=1)
        return next(filter(is_exact, (family_of(name), as_long)), _literal(name))

    return list(dict.fromkeys(map(pattern_for, names)))


def _literal(name: str) -> str:
    """Brackets take the meaning from a wildcard. A character that a terminal cannot show becomes "any one"."""
    return "".join(f"[{each}]" if each in "*?[" else each if each.isprintable() else "?" for each in name)
