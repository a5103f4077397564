"""The values that searches try."""

from collections.abc import Iterator, Mapping
from typing import Any

from ipusim.options import OPTIONS
from ipusim.search.space import Point
from ipusim.targets import Target

#: The options that change what a program computes, with their values.
CHANGING_RESULTS: Mapping[str, tuple[str, ...]] = {
    "precision": ("float32", "float16"),
    "partials": ("float32", "float16"),
    "quantize": ("none", "int8", "int4"),
    "optimizer_precision": ("float32", "float16"),
}
PROPORTIONS = (0.6, 0.3, 0.1, 0.03)


def powers_of_two(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def ladder(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on."""
    return sorted({*powers_of_two(most), *(3 * each for each in powers_of_two(most // 3))})


def offloads(chip: Target, *, is_training: bool, is_decoder: bool) -> list[tuple[str, ...]]:
    if not chip.offchip.bytes:
        return [()]
    if is_training:
        return [(), ("optimizer",), ("optimizer", "weights")]
    return [(), ("cache",), ("weights",), ("cache", "weights")] if is_decoder else [(), ("weights",)]


def savers_off(options: Mapping[str, Any]) -> Iterator[Point]:
    """For each option that is set to save memory at a cost in time, the change that undoes it."""
    yield from ({name: False} for name in ("recompute", "shard_optimizer") if options[name])
    yield from ({"offload": tuple(each for each in options["offload"] if each != kind)} for kind in options["offload"])
    if options["memory_proportion"] < (default := OPTIONS["memory_proportion"].default):
        yield {"memory_proportion": default}
