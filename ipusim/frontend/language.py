"""What generation needs of a language model, whichever kind of file it comes from."""

from collections.abc import Collection
from typing import Protocol

import numpy as np

from ipusim.dtypes import Shape
from ipusim.frontend.checkpoints.files import Checkpoint
from ipusim.ir.operators import OperatorGraph
from ipusim.tracing.tracer import Tracer

#: The inputs of a step: [row, token] twice, and for each row which of its tokens gets the logits.
TOKENS, POSITIONS, LAST = "tokens", "positions", "last"
LOGITS = "logits"
INDEX = np.dtype(np.int32)


class LanguageModel(Protocol):
    """A decoder with a cache for a context of a fixed length."""

    #: Where its tokenizer and its end tokens are.
    files: Checkpoint
    vocabulary: int
    parameters: int
    #: The most tokens of a row that one step can take.
    longest_step: int
    #: The names of the constants that are weights, and not tables such as those of rotary embeddings.
    weights: Collection[str]

    def check(self) -> None:
        """Refuses weights that are missing or do not suit it, without reading them."""

    def step(self, graph: Tracer, shape: Shape) -> OperatorGraph:
        """Some tokens of each row join its cache at consecutive positions, and one of them gets logits.

        `shape` is that of the tokens of the whole batch, and the graph is for one of its parts. The cache is `carried`.
        """
