"""How a graph, which is written for one chip, is spread over several."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ipusim.errors import Error
from ipusim.options import MAX_CHIPS, Options
from ipusim.support.kinds import whole

#: Up to so many chips, `auto` tries fewer until they do not fit. Past that an estimate takes seconds, so it starts
#: with more room, and takes the first count that fits.
FEW_CHIPS = 32
_LIKELY_FILL, _SAFE_FILL = 0.88, 0.82
_UNEVENNESS = 1.06
# About how much of the activations is still kept when they are recomputed.
_CHECKPOINT_SHARE = 0.25


@dataclass(frozen=True)
class Deployment:
    """Each of `replicas` has `ipus` chips, through which it passes `micro_batches` parts of its share of the batch.

    With `tensor_parallel`, so many chips stand for each of `ipus`. All run one program, each on its share of the data.
    """

    ipus: int | Literal["auto"]
    #: Names of nodes, or shell patterns for them, each with its chip.
    pins: Mapping[str, int]
    micro_batches: int
    replicas: int
    recompute: bool
    tensor_parallel: int

    @staticmethod
    def of(options: Options) -> "Deployment":
        ipus, micro_batches, replicas = options["ipus"], int(options["micro_batches"]), int(options["replicas"])
        ranks = int(options["tensor_parallel"])
        return Deployment(ipus, options["pins"], micro_batches, replicas, options["recompute"], ranks)

    def __post_init__(self) -> None:
        for pattern, chip in self.pins.items():
            whole(0, self.chips - 1).check(f"the chip of {pattern}", chip)
        if self.chips > self.most_chips:
            chips = self.chips * self.tensor_parallel
            raise Error(f"{self.replicas} replica(s) of {chips} chips are past the limit of {MAX_CHIPS} chips")

    def likely_chips(self, weights_chips: float) -> int:
        """How many chips a model is likely to need, if its weights alone would fill `weights_chips`."""
        fill = _LIKELY_FILL if weights_chips <= FEW_CHIPS * _LIKELY_FILL else _SAFE_FILL
        return min(self.most_chips, max(self.chips, math.ceil(weights_chips / fill)))

    def waiting(self, chip: int) -> int:
        """How many micro-batches can have passed a chip forwards and not yet come back."""
        return min(self.micro_batches, 2 * (self.chips - chip) - 1)

    def stashes(self, chip: int) -> float:
        """About how many times over a chip holds the activations that its backward pass reads.

        Recomputation takes longer segments where more micro-batches wait, so what it keeps grows by the square root.
        """
        return _CHECKPOINT_SHARE * math.sqrt(self.waiting(chip)) if self.recompute else self.waiting(chip)

    @property
    def fullest_share(self) -> float:
        """About how much of the weights a chip must be able to hold. Each of many gets only a few, so less evenly."""
        return (1 if self.chips <= FEW_CHIPS else _UNEVENNESS) / self.chips

    @property
    def most_chips(self) -> int:
        return MAX_CHIPS // (self.replicas * self.tensor_parallel)

    @property
    def least_chips(self) -> int:
        return int(max(self.pins.values(), default=0)) + 1

    @property
    def chips(self) -> int:
        """Those that share the layers. Until a search has settled `auto`, it is the fewest that the pins allow."""
        return self.least_chips if self.ipus == "auto" else int(self.ipus)

    @property
    def parts(self) -> int:
        """How many parts a batch is cut into."""
        return self.micro_batches * self.replicas
