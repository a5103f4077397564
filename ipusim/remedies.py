"""What to change when a model does not fit. Only what was estimated again, and fits, is offered."""

from collections.abc import Callable, Mapping
from typing import Any

from ipusim.dtypes import FLOAT16, Shape
from ipusim.errors import Error
from ipusim.frontend.inputs import Input
from ipusim.graph.graph import Graph
from ipusim.profiling.fit import Remedy
from ipusim.profiling.profile import Profile

#: Estimates the model with some options changed.
Estimator = Callable[[Mapping[str, Any]], Profile]

_PROPORTIONS = (0.3, 0.1, 0.03)
# The search for a batch stops when it is this close to the largest that fits.
_BATCH_RESOLUTION = 1.25


def batch_dims(inputs: Mapping[str, Input], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The symbolic dimensions that count the batch, and their one size. Each input may have its own name for it."""
    found = [
        (symbol, size, axis)
        for name, shape in shapes.items()
        for axis, (symbol, size) in enumerate(zip(inputs[name].shape or (), shape, strict=False))
        if isinstance(symbol, str) and size > 1
    ]
    if not found:
        return {}
    # Recurrent models have the batch second. Where nothing is named for it, the outermost that can shrink stands in.
    _, *place = min(found, key=lambda each: ("batch" not in each[0].lower(), each[2]))
    return {symbol: size for symbol, size, axis in found if [size, axis] == place}


def find_remedies(estimate: Estimator, graph: Graph, batch: Mapping[str, int]) -> tuple[Remedy, ...]:
    """`graph` is the one that does not fit, and `batch` its `batch_dims`."""

    def attempt(options: Mapping[str, Any]) -> Remedy | None:
        try:
            profile = estimate(options)
        except Error:  # A model may work at one batch size only.
            return None
        return Remedy(options, profile.memory.max_tile_bytes, profile.cycles.total) if profile.memory.fits else None

    def smaller_batch(options: Mapping[str, Any]) -> Remedy | None:
        too_large = max(batch.values(), default=0)
        size, fitting, found = 1, 0, None
        while fitting < size < too_large and fitting * _BATCH_RESOLUTION < too_large:
            if remedy := attempt({**options, "dims": dict.fromkeys(batch, size)}):
                fitting, found = size, remedy
            else:
                too_large = size
            size = min(4 * fitting, (fitting + too_large) // 2)
        return found

    def lower_proportion(options: Mapping[str, Any]) -> Remedy | None:
        # No proportion helps where the weights alone are too much.
        if graph.reserved_bytes >= graph.target.tile_memory_bytes * (2 if options else 1):
            return None
        lower = (proportion for proportion in _PROPORTIONS if proportion < graph.memory_proportion)
        return next(filter(None, (attempt({**options, "memory_proportion": each}) for each in lower)), None)

    half = {} if graph.precision == FLOAT16 else {"precision": "float16"}
    alone = attempt(half) if half else None, smaller_batch({}), lower_proportion({})
    together = (smaller_batch(half), lower_proportion(half)) if half and not any(alone) else ()
    return tuple(filter(None, (*alone, *together)))
