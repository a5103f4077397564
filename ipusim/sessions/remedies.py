"""What to change when a model does not fit. Only what was estimated again, and fits, is offered."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from ipusim.deployment import FEW_CHIPS
from ipusim.eager.graph import Graph
from ipusim.errors import Error, OffchipFullError
from ipusim.profiling.fit import Remedy
from ipusim.profiling.profile import Profile


class Estimate(Protocol):
    @property
    def graph(self) -> Graph: ...

    @property
    def profile(self) -> Profile: ...

    @property
    def resident_bytes(self) -> int: ...


E = TypeVar("E", bound=Estimate)
#: Estimates the model with some options changed.
Estimator = Callable[[Mapping[str, Any]], Estimate]

_PROPORTIONS = (0.3, 0.1, 0.03)
# The search for a batch stops when it is this close to the largest that fits.
_BATCH_RESOLUTION = 1.25
# The search for chips gives up when doubling them does not shrink the fullest tile to this share.
_WORTHWHILE = 0.95
# Among many chips, it takes no smaller step than this, and goes back only after one that is much larger.
_LEAST_GROWTH, _OVERSHOOT = 1.04, 1.08


def fewest_chips(estimate: Callable[[int], E], like: Estimate, count: int) -> E:
    """The estimate for the fewest chips that fit or, once more chips stop helping, the one that comes nearest.

    The search starts at `count`. It assumes that a model which fits also fits on more chips.
    """
    graph = like.graph
    capacity_bytes, most = graph.target.tile_memory_bytes, graph.deployment.most_chips
    too_few = max(graph.deployment.least_chips - 1, like.resident_bytes // graph.target.memory_bytes)
    first, best = count, estimate(count)
    nearest = count, best
    while not best.profile.memory.fits:
        peak_bytes = best.profile.memory.max_tile_bytes
        if peak_bytes < _WORTHWHILE * nearest[1].profile.memory.max_tile_bytes:
            nearest = count, best
        if count >= min(most, 2 * nearest[0] + 1):
            return nearest[1]
        growth = min(2, max(math.sqrt(peak_bytes / capacity_bytes), _LEAST_GROWTH))
        too_few, count = count, min(most, max(count + 1, int(count * growth)))
        best = estimate(count)
    while count - too_few > 1 and (count <= FEW_CHIPS or count > _OVERSHOOT * max(too_few, first)):
        middle = (too_few + count + 1) // 2
        try:
            other = estimate(middle)
        except OffchipFullError:
            other = None
        if other and other.profile.memory.fits:
            count, best = middle, other
        else:
            too_few = middle
    return best


def find_remedies(estimate: Estimator, misfit: Estimate, batch: Mapping[str, int]) -> tuple[Remedy, ...]:
    """`batch` has the symbolic dimensions that count the batch, with their size."""
    graph = misfit.graph
    weights_chips = misfit.resident_bytes / graph.target.memory_bytes

    def attempt(options: Mapping[str, Any]) -> Remedy | None:
        try:
            profile = estimate(options).profile
        except Error:  # A model may work at one batch size only.
            return None
        return _if_it_fits(options, profile)

    def more_chips() -> Remedy | None:
        guess = graph.deployment.likely_chips(weights_chips)
        try:
            start = max(guess, graph.deployment.chips + 1)
            profile = fewest_chips(lambda ipus: estimate({"ipus": ipus}), misfit, start).profile
        except Error:
            return None
        return _if_it_fits({"ipus": profile.chip.shown_ipus}, profile)

    def smaller_batch(options: Mapping[str, Any]) -> Remedy | None:
        parts = graph.deployment.parts
        too_large = max(batch.values(), default=0) // parts
        size, fitting, found = 1, 0, None
        while fitting < size < too_large and fitting * _BATCH_RESOLUTION < too_large:
            if remedy := attempt({**options, "dims": dict.fromkeys(batch, size * parts)}):
                fitting, found = size, remedy
            else:
                too_large = size
            size = min(4 * fitting, (fitting + too_large) // 2)
        return found

    def lower_proportion(options: Mapping[str, Any]) -> Remedy | None:
        # No proportion helps where the weights alone are too much.
        if weights_chips >= graph.deployment.chips * (2 if options else 1):
            return None
        lower = (proportion for proportion in _PROPORTIONS if proportion < graph.options["memory_proportion"])
        return next(filter(None, (attempt({**options, "memory_proportion": each}) for each in lower)), None)

    half = {} if graph.options["precision"] == "float16" else {"precision": "float16"}
    can_recompute = graph.is_backward and not graph.deployment.recompute
    recomputed = attempt({"recompute": True}) if can_recompute else None
    alone = attempt(half) if half else None, smaller_batch({}), lower_proportion({}), recomputed
    together = (smaller_batch(half), lower_proportion(half)) if half and not any(alone) else ()
    return tuple(filter(None, (*alone, *together, more_chips())))


def _if_it_fits(options: Mapping[str, Any], profile: Profile) -> Remedy | None:
    return Remedy(options, profile.memory.max_tile_bytes, profile.cycles.total) if profile.memory.fits else None
