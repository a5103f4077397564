"""Chooses the next token from its logits, on the host."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.support.kinds import whole


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 takes the likeliest token. The limits apply in the order of transformers: `top_k` first."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, numbers.Real) or not 0 <= float(self.temperature) < math.inf:
            raise Error(f"temperature must be a number, 0 or more, not {self.temperature!r}")
        if not isinstance(self.top_p, numbers.Real) or not 0 < float(self.top_p) <= 1:
            raise Error(f"top_p must be a number above 0 and at most 1, not {self.top_p!r}")
        if self.top_k is not None:
            whole(1, 2**31).check("top_k", self.top_k)
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise Error("top_k and top_p are for sampling; give a temperature above 0 too")

    def chances(self, logits: Array) -> Array:
        order = np.argsort(-logits, kind="stable")[: self.top_k if self.temperature else 1]
        with np.errstate(over="ignore"):  # A tiny temperature leaves the others no chance.
            weights = np.exp((logits[order].astype(np.float64) - logits[order[0]]) / (self.temperature or 1))
        weights[np.cumsum(weights) - weights >= self.top_p * weights.sum()] = 0
        found = np.zeros(len(logits))
        found[order] = weights / weights.sum()
        return found

    def choose(self, logits: Array, random: np.random.Generator) -> int:
        if not np.isfinite(logits).all():
            raise Error("the logits are not finite; if the model overflows in float16, --numerics names the node")
        return int(random.choice(len(logits), p=self.chances(logits)) if self.temperature else logits.argmax())
