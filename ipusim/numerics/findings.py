"""What a diagnosis finds, as plain data."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal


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


@dataclass(frozen=True)
class Numerics:
    #: In the order in which they happen. The later ones may follow from the first. A node may have one of each kind.
    faults: tuple[Fault, ...]
    #: Each node that computes floats, with the greatest `own_error` first.
    nodes: tuple[NodeError, ...]

    @property
    def first_fault(self) -> Fault | None:
        return self.faults[0] if self.faults else None

    def summary(self) -> dict[str, Any]:
        """The same for JSON, which has no infinity: that becomes None."""
        faults, nodes = ([_plain(row) for row in rows] for rows in (self.faults, self.nodes))
        return {"first_fault": faults[0] if faults else None, "faults": faults, "nodes": nodes}


def _plain(row: Fault | NodeError) -> dict[str, Any]:
    return {key: None if value == math.inf else value for key, value in asdict(row).items()}
