"""What to change when a decoder does not fit. Its sizes are keywords of the session, and no dimensions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ipusim.profiling.fit import Remedy
from ipusim.sessions.remedies import Estimate, find_remedies

# The search for a shorter context halves it so many times at most.
_HALVINGS = 4


def decoder_remedies(
    estimate: Callable[[Mapping[str, Any]], Estimate], misfit: Estimate, batch_size: int, context: int, tokens: int
) -> tuple[Remedy, ...]:
    """`estimate` takes changed keywords, and gives the fuller program. A context must keep room for `tokens`."""

    def keywords(changes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in changes.items() if name != "dims"} | dict(changes.get("dims", {}))

    found = find_remedies(lambda changes: estimate(keywords(changes)), misfit, {"batch_size": batch_size})
    remedies = [replace(remedy, options=keywords(remedy.options)) for remedy in found]
    graph = misfit.graph
    weights_bytes = sum(each.chip_bytes for each in graph.constants if not each.is_offchip)
    if weights_bytes > graph.deployment.chips * graph.target.memory_bytes:  # No context is short enough.
        return tuple(remedies)
    contexts = {max(context >> halvings, tokens) for halvings in range(1, _HALVINGS + 1)}
    shorter = []
    for each in sorted(each for each in contexts if each < context):  # If the shortest does not fit, none does.
        if not (profile := estimate({"context": each}).profile).memory.fits:
            break
        shorter = [Remedy({"context": each}, profile.memory.max_tile_bytes, profile.cycles.total)]
    return (*shorter, *remedies)
