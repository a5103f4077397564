"""How a graph, which is written for one chip, is spread over several."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ipusim.errors import Error

MAX_CHIPS = 256
MAX_MICRO_BATCHES = 1024
_LIKELY_FILL = 0.88


def _check_count(name: str, value: object, low: int, high: int, besides: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise Error(f"{name} must be {besides}a whole number from {low} to {high:,}, not {value!r}")


@dataclass(frozen=True)
class Deployment:
    """Each of `replicas` has `ipus` chips, through which it passes `micro_batches` parts of its share of the batch."""

    ipus: int | Literal["auto"]
    #: Names of nodes, or shell patterns for them, each with its chip.
    pins: Mapping[str, int]
    micro_batches: int
    replicas: int
    recompute: bool

    def __post_init__(self) -> None:
        if self.ipus != "auto":
            _check_count("ipus", self.ipus, 1, MAX_CHIPS, "auto or ")
        _check_count("micro_batches", self.micro_batches, 1, MAX_MICRO_BATCHES)
        _check_count("replicas", self.replicas, 1, MAX_CHIPS)
        if not isinstance(self.pins, Mapping) or not all(isinstance(pattern, str) for pattern in self.pins):
            raise Error(f"pins must be a mapping from names of nodes to chips, not {self.pins!r}")
        for pattern, chip in self.pins.items():
            _check_count(f"the chip of {pattern}", chip, 0, (MAX_CHIPS if self.ipus == "auto" else self.ipus) - 1)
        if self.chips > self.most_chips:
            raise Error(f"{self.replicas} replicas of {self.chips} chips are past the limit of {MAX_CHIPS} chips")

    def first_guess(self, weights_chips: float) -> "Deployment":
        """With as many chips as are likely to fit weights that would fill so many."""
        return replace(self, ipus=min(self.most_chips, max(self.chips, math.ceil(weights_chips / _LIKELY_FILL))))

    @property
    def most_chips(self) -> int:
        return MAX_CHIPS // self.replicas

    @property
    def least_chips(self) -> int:
        return int(max(self.pins.values(), default=0)) + 1

    @property
    def chips(self) -> int:
        """Those of one replica. Until a search has settled `auto`, it is the fewest that the pins allow."""
        return self.least_chips if self.ipus == "auto" else int(self.ipus)

    @property
    def parts(self) -> int:
        """How many parts a batch is cut into."""
        return int(self.micro_batches * self.replicas)
