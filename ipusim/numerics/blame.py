"""Guesses from a diagnosis which nodes spoil the outputs. Only a trial shows whether a guess is right."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ipusim.ir.operators import Origin
from ipusim.numerics.diagnosis import INPUT, Diagnosis
from ipusim.numerics.naming import family_of, name_of
from ipusim.numerics.tally import Distance, Tally

# An infinite error counts as this, which outweighs the finite ones and can still be shared out.
_WORST_ERROR = 1e6
# What storing a tensor as float16 typically adds.
_ROUNDING_ERROR = 2e-4


def overflowing(diagnosis: Diagnosis) -> list[str]:
    """The nodes whose values are too large for float16, also behind an earlier overflow.

    A very low value may be a mask, so it counts only where it was a fault, or follows from such a node.
    """
    found: dict[Origin, None] = {}
    for node, tally in diagnosis.tallies.items():
        follows = (node, "overflow") in diagnosis.faults or any(operand in found for operand in tally.operands)
        reads_input = any(operand in found and operand.type == INPUT for operand in tally.operands)
        if tally.is_too_high or (tally.is_too_low and follows) or reads_input:
            found[node] = None
    return _names(found)


def underflowing(diagnosis: Diagnosis) -> list[str]:
    """The nodes that flush values to zero before a node that is then not finite, and their like in other layers.

    Such values are too small to show in a node's error, and later layers show only what they inherit.
    """
    tallies, found = diagnosis.tallies, set[Origin]()
    for node, tally in reversed([*tallies.items()]):
        if node in found or (tally.passed.relative == math.inf and tally.inherited < math.inf):
            found |= {each for each in tally.operands if tallies[each].is_too_small}
    families = {family_of(name_of(node)) for node in found}
    return _names(
        node for node, tally in tallies.items() if tally.is_too_small and family_of(name_of(node)) in families
    )


def ranking(diagnosis: Diagnosis) -> list[str]:
    """The nodes by how much of the outputs' squared error their own rounding seems to cause.

    That error is handed back through the graph. A node keeps the part that it adds, and passes the rest to its
    operands. So a subtraction that cancels passes all on, to the nodes that rounded what it subtracts.
    """
    owed = defaultdict(float, {node: _squared(distance) for node, distance in diagnosis.outputs.items()})
    kept: dict[Origin, float] = defaultdict(float)
    for node, tally in reversed([*diagnosis.tallies.items()]):
        # A node that is exact on rounded operands, such as a Relu, starts to round once those are spared.
        own, passed = max(_squared(tally.own), tally.is_narrowed * _ROUNDING_ERROR**2), _squared(tally.passed)
        part = owed[node] / (own + passed or 1)
        kept[node] += part * own
        for operand, share in _shares(tally).items():
            # An input is spared by sparing its reader. An operand that has had its turn comes from a loop's last trip.
            if operand.type == INPUT or operand in kept:
                kept[node if operand.type == INPUT else operand] += part * passed * share
            else:
                owed[operand] += part * passed * share
    return _names(sorted((node for node, part in kept.items() if part), key=lambda node: -kept[node]))


def _shares(tally: Tally) -> Mapping[Origin, float]:
    """A sum passes on its operands' absolute errors, and a product their relative ones. The closer account is taken."""
    scale = tally.passed.squared_size or 1
    relative = {node: _squared(distance) for node, distance in tally.operands.items()}
    absolute = {node: min(each.squared_error / scale, _WORST_ERROR**2) for node, each in tally.operands.items()}
    if not (passed := _squared(tally.passed)) or not (any(absolute.values()) and any(relative.values())):
        return {}
    parts = min(relative, absolute, key=lambda parts: abs(math.log(sum(parts.values())) - math.log(passed)))
    total = sum(parts.values())
    return {node: part / total for node, part in parts.items()}


def _squared(distance: Distance) -> float:
    return min(distance.relative, _WORST_ERROR) ** 2


def _names(nodes: Iterable[Origin]) -> list[str]:
    return list(dict.fromkeys(name_of(node) for node in nodes if node.type != INPUT))
