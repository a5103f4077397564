"""How a tile rounds a result to float16."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT32, Array, Shape, largest
from ipusim.jit.code import INT32, Value
from ipusim.jit.conversions import converted, to_float32_for_rounding
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder
from ipusim.kernels.copies import Copies
from ipusim.layout.views import MAX_ELEMENTS

Bits = TypeVar("Bits", Array, Value)

_UINT64 = np.dtype(np.uint64)
# A float16 has 10 bits behind its leading one, and none below 2**-24. A float32's exponent has a bias.
_FRACTION_BITS, _LAST_PLACE, _BIAS = 10, -24, 127


def random_bits(key: Bits, counts: Bits) -> Bits:
    """These outputs of the SplitMix64 generator (Steele, Lea and Flood, 2014) that starts at `key`. All are uint64."""
    bits: Bits = key + (counts + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    mixed: Bits = bits ^ (bits >> 31)
    return mixed


@dataclass(frozen=True)
class Rounding:
    """A result beyond float16's range becomes `overflow`: "inf", "clip" (the largest finite value) or "nan"."""

    overflow: str = "inf"
    is_stochastic: bool = False
    seed: int = 0

    @property
    def is_ieee(self) -> bool:
        """Whether this is what a plain conversion does."""
        return self.overflow == "inf" and not self.is_stochastic

    def to_half(self, value: Value, keys: Sequence[Value], term: Value, instruction: int) -> Value:
        """A float32 that a plain conversion takes to the right float16. An infinity is exact, and has not overflowed.

        A position's draws follow from its key, and differ for each term of a reduction and each instruction.
        """
        rounded = to_float32_for_rounding(value)
        is_finite = abs(value) < math.inf if value.is_float else abs(rounded) < math.inf
        if self.is_stochastic:
            key = random_bits(keys[0], term.view(_UINT64))
            rounded = _stochastic(rounded, random_bits(key, key.like(instruction)))
        if self.overflow == "inf":
            return rounded
        beyond = rounded.like(largest(FLOAT16)).intrinsic("copysign", rounded) if self.overflow == "clip" else math.nan
        return (abs(converted(rounded, FLOAT16)).equals(math.inf) & is_finite).select(beyond, rounded)

    def bounded(self, function: str, operands: Sequence[Value], result: Value) -> Value:
        """Keeps finite what overflows even float32, as exp(100) does, so that it is not taken for an exact infinity.

        Those come from infinite operands and from poles, which are at 0 but for two functions.
        """
        if self.overflow == "inf" or not result.is_float or function in ("log1p", "atanh", "where"):
            return result
        overflowed = abs(result).equals(math.inf)
        for operand in operands:
            overflowed &= (abs(operand) < math.inf) & operand.differs(0)
        return overflowed.select(result.like(largest(result.dtype)).intrinsic("copysign", result), result)


IEEE = Rounding()


def _stochastic(value: Value, bits: Value) -> Value:
    """Picks one of the two neighbours that have float16's digits, each with a chance in proportion to its nearness."""
    place = (((abs(value).view(INT32) >> 23) - _FRACTION_BITS).at_least(_LAST_PLACE + _BIAS) << 23).view(FLOAT32)
    steps = abs(value) / place
    whole, draw = steps.intrinsic("floor"), converted((bits >> 40).resized(INT32), FLOAT32) * 2.0**-24
    return ((draw < steps - whole).select(whole + 1, whole) * place).intrinsic("copysign", value)


@dataclass(frozen=True)
class Site:
    """Where a call lies in its step, in terms that do not depend on the grouping of tiles."""

    #: The number of its `Vertices` within a replica. Replicas round alike, so that their weights stay the same.
    number: int
    shape: Shape
    #: From the call's positions to those in the whole work.
    copies: Copies
    #: For each output of uneven lengths, by its number, a site with the positions of its own elements.
    of_outputs: tuple[tuple[int, Site], ...] = ()


@dataclass(frozen=True)
class Rounder:
    """Rounds the results of one call of a kernel. `clock` counts the supersteps, if the rounding is stochastic."""

    rounding: Rounding
    site: Site
    recorder: Recorder
    clock: Region | None
    #: Another value at the same positions needs draws of its own.
    stream: int = 0

    def for_output(self, number: int) -> Rounder:
        return replace(self, site=dict(self.site.of_outputs).get(number, self.site), stream=number)

    def keys(self, shape: Shape) -> list[Region]:
        """If it draws, a key for each position, whichever group holds it. There may be axes before the work's."""
        if not self.clock:
            return []
        counts, copies = (self.rounding.seed, self.site.number, self.stream), self.site.copies

        def fill(clock: list[Array], keys: list[Array]) -> None:
            key = np.zeros(1, np.uint64)
            for count in (*counts, clock[0][0]):
                key = random_bits(key, np.array([count], np.uint64))
            lines = keys[0].reshape(-1, copies.count)
            firsts = key + np.arange(len(lines), dtype=np.uint64) * MAX_ELEMENTS
            np.add(firsts[:, None], copies.places().view(np.uint64), out=lines)

        self.recorder.python(fill, [self.clock], [keys := self.recorder.scratch(shape, _UINT64)])
        return [keys]

    def keys_of_terms(self, shape: Shape) -> list[Region]:
        """All the terms of a reduction's result have one key."""
        lead, found = (0,) * (len(shape) - len(self.site.shape)), replace(self, stream=1).keys(self.site.shape)
        return [keys._replace(shape=shape, strides=lead + keys.strides) for keys in found]
