"""How a tile rounds a result to float16."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT64, Array, is_float, largest
from ipusim.kernels.moving import converted

# A float16 has 11 significant bits, and none below 2**-24.
_DIGITS, _LAST_PLACE = 11, -24


def random_bits(key: Array, counts: Array) -> Array:
    """These outputs of the SplitMix64 generator (Steele, Lea and Flood, 2014) that starts at `key`. All are uint64."""
    bits: Array = key + (counts + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    mixed: Array = bits ^ (bits >> 31)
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

    def nearest(self, values: Array) -> Array:
        """Rounds to the nearest float16. An infinity is exact, and has not overflowed."""
        with np.errstate(over="ignore"):
            halves = converted(values, FLOAT16)
        if self.overflow != "inf" and (infinite := np.isinf(halves)).any():
            beyond = np.copysign(largest(FLOAT16), halves) if self.overflow == "clip" else np.nan
            np.copyto(halves, beyond, where=infinite & np.isfinite(values))
        return halves


@dataclass(frozen=True)
class Rounder:
    """Rounds the results of one call of a kernel.

    For stochastic rounding, `keys` has a random number for each position of the work, whichever group holds it.
    """

    rounding: Rounding
    keys: Array | None = None

    def part(self, chunk: tuple[slice, ...]) -> Rounder:
        return self if self.keys is None else replace(self, keys=self.keys[chunk])

    def stream(self, number: int) -> Rounder:
        """Another value at the same positions needs draws of its own."""
        if self.keys is None:
            return self
        return replace(self, keys=random_bits(self.keys, np.array([number], np.uint64)))

    def __call__(self, values: Array) -> Array:
        """`values` may have leading axes before the work's."""
        if self.keys is None:
            return self.rounding.nearest(values)
        lead = values.shape[: max(values.ndim - self.keys.ndim, 0)]
        counts = np.arange(math.prod(lead), dtype=np.uint64).reshape(lead + (1,) * self.keys.ndim)
        return self.rounding.nearest(_stochastic(values.astype(FLOAT64), random_bits(self.keys, counts)))

    def bounded(self, function: str, operands: Sequence[Array], result: Array) -> Array:
        """Keeps finite what overflows even float32, as exp(100) does, so that it is not taken for an exact infinity.

        Those come from infinite operands and from poles, which are at 0 but for two functions.
        """
        if self.rounding.overflow == "inf" or not is_float(result.dtype) or function in ("log1p", "atanh"):
            return result
        if not (overflowed := np.isinf(result)).any():
            return result
        for operand in operands:
            overflowed &= np.isfinite(operand) & (operand != 0)
        return np.where(overflowed, np.copysign(largest(result.dtype), result), result)


def _stochastic(values: Array, bits: Array) -> Array:
    """Picks one of the two neighbours that have float16's digits, each with a chance in proportion to its nearness."""
    place = np.maximum(np.frexp(values)[1] - _DIGITS, _LAST_PLACE)
    fraction, whole = np.modf(np.ldexp(np.abs(values), -place))
    rounded: Array = np.copysign(np.ldexp(whole + ((bits >> 11) * 2.0**-53 < fraction), place), values)
    return rounded
