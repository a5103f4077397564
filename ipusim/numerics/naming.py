"""From nodes to the patterns of `keep_float32` that stand for just those."""

import re
from collections.abc import Collection

from ipusim.ir.operators import Origin, whole_name

_LEAST_FOR_WILDCARD = 3


def name_of(node: Origin) -> str:
    """The model's own node, which is spared together with its pieces and its gradient."""
    name = whole_name(node.name)
    return name.removesuffix(".grad") if node.type.endswith("Grad") else name


def family_of(name: str) -> str:
    """A pattern for the same node in every layer: the first number in its name is open."""
    return re.sub(r"\d+", "*", _literal(name), count=1)


def patterns_for(names: Collection[str], nodes: Collection[Origin]) -> list[str]:
    """A wildcard stands for several of the names, if none of the other `nodes` answers to it."""
    wanted, whole_families = set(names), set()
    for family in set(map(family_of, names)):
        members = {name_of(node) for node in nodes if node.answers_to(family)}
        if members <= wanted and len(members) >= _LEAST_FOR_WILDCARD:
            whole_families.add(family)
    return list(
        dict.fromkeys(family_of(name) if family_of(name) in whole_families else _literal(name) for name in names)
    )


def _literal(name: str) -> str:
    """Brackets take the meaning from a wildcard. A character that a terminal cannot show becomes "any one"."""
    return "".join(f"[{each}]" if each in "*?[" else each if each.isprintable() else "?" for each in name)
