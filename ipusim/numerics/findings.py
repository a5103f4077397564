"""What a diagnosis finds, as plain data."""

import math
import shlex
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal

#: The error that is usual after many nodes in float16: ten times the most that one rounding makes.
HALF_ERROR = 0.005
_LEAST_AMPLIFICATION = 4


@dataclass(frozen=True)
class Fault:
    """A node, or an input (its `type` is "Input"), that overflows or makes a NaN."""

    name: str
    type: str
    kind: Literal["overflow", "nan"]
    #: How many values did so, in the first step where any did.
    count: int
    #: The greatest magnitude that overflowed, which is infinite beyond float32. It is None for a NaN.
    magnitude: float | None = None


@dataclass(frozen=True)
class NodeError:
    """Errors are relative, in the L2 norm, and infinite where only one of the two values is finite."""

    name: str
    type: str
    #: Against the same node in float32 on the same operands: what this node adds.
    own_error: float
    #: Against the whole model in float32: with what it inherits.
    error: float
    #: The greatest finite magnitude of its results, computed in float32 from the same operands.
    largest: float
    #: The share of its results that are zero, and would not be in float32.
    flushed: float
    #: The error of the operand that is furthest off, and the node or input that gives it.
    inherited: float
    inherited_from: str | None
    #: The error that its operands cause in its results, over `inherited`. It is 0 if that is 0 or infinite.
    amplification: float


@dataclass(frozen=True)
class Trial:
    """A run of the model with some nodes spared. The figures are those of that run."""

    #: The whole option: the patterns that were given, and then the new ones.
    keep_float32: tuple[str, ...]
    #: The names of the nodes that the new patterns stand for.
    nodes: tuple[str, ...]
    #: Of the output that is furthest from a run in float32 without `quantize`.
    error: float
    #: How many of the outputs' values are NaN or infinite, and are not in that run.
    not_finite: int
    #: For a decoder, those of a step of decoding.
    cycles: int
    #: For a decoder, those of a chunk of prefill.
    prefill_cycles: int | None
    max_tile_bytes: int
    total_ipus: int
    fits: bool

    @property
    def flags(self) -> str:
        """The option as a POSIX shell takes it."""
        return " ".join(f"--keep-float32 {shlex.quote(pattern)}" for pattern in self.keep_float32)


@dataclass(frozen=True)
class Sparing:
    """A search for nodes that are worth keeping in float32."""

    #: The error of the outputs that the types account for.
    usual_error: float
    #: The run with the options as they were given.
    before: Trial | None = None
    trials: tuple[Trial, ...] = ()
    #: One of the trials. None if none was needed, or none helped.
    suggestion: Trial | None = None
    #: Those that remain with the suggestion. None if there is no suggestion, or there were none without it.
    faults: tuple[Fault, ...] | None = None
    #: Why a run could not be made, which ended the search.
    failure: str | None = None


@dataclass(frozen=True)
class Numerics:
    #: In the order in which they happen. The later ones may follow from the first. A node may have one of each kind.
    faults: tuple[Fault, ...]
    #: Each node that computes floats, with the greatest `own_error` first.
    nodes: tuple[NodeError, ...]
    #: None if there was no search, as when the outputs are as good as their types allow and nothing overflows.
    sparing: Sparing | None = None

    @property
    def first_fault(self) -> Fault | None:
        return self.faults[0] if self.faults else None

    @property
    def amplifiers(self) -> tuple[NodeError, ...]:
        """The nodes that make the error of their operands several times as large, with the greatest factor first."""
        found = (
            node
            for node in self.nodes
            if node.amplification >= _LEAST_AMPLIFICATION and node.amplification * node.inherited > HALF_ERROR
        )
        return tuple(sorted(found, key=lambda node: -node.amplification))

    def summary(self) -> dict[str, Any]:
        """The same for JSON, which has no infinity: that becomes None."""
        return {key: _plain(getattr(self, key)) for key in ("first_fault", "faults", "nodes", "amplifiers", "sparing")}


def _plain(value: object) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if is_dataclass(value):
        flags = {"flags": value.flags} if isinstance(value, Trial) else {}
        return {key: _plain(each) for key, each in vars(value).items()} | flags
    return None if value == math.inf else value
