"""The schedule: plain data that the executor runs, the cycle model prices and the memory model sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ipusim.dtypes import Ints
from ipusim.graph.compute_set import Origin
from ipusim.kernels.elementwise import Map
from ipusim.kernels.rounding import Rounding
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.views import Variable, View
from ipusim.targets import Target

#: The rows of the profile that a step's cycles go to, each with a weight. A fused step has several.
Shares = tuple[tuple[Origin, float], ...]


@dataclass(frozen=True)
class Place:
    """Where a step runs."""

    chip: int = 0
    #: For a copy over a link, the chip that sends.
    sender: int | None = None
    #: For a step that each of several micro-batches runs, its stage of the pipeline.
    stage: int | None = None
    #: For one of the two halves of an all-reduce among replicas.
    collective: Literal["reduce-scatter", "all-gather"] | None = None

    @property
    def chips(self) -> tuple[int, ...]:
        return (self.chip,) if self.sender is None else (self.sender, self.chip)

    @property
    def uses_link(self) -> bool:
        return self.sender is not None or self.collective is not None

    @property
    def only_receives(self) -> bool:
        """Whether what arrives lands in its variable, and so takes no buffer and no vertex."""
        return self.sender is not None or self.collective == "all-gather"


@dataclass(frozen=True, eq=False)
class Placement:
    """How a schedule lies on chips. Its tables number the tiles of each chip from 0, and it describes one replica."""

    chips: int = 1
    replicas: int = 1
    micro_batches: int = 1
    #: The chip of each variable that is not on the first.
    homes: Mapping[Variable, int] = field(default_factory=dict)
    #: The constants and flags that other chips hold a duplicate of, by duplicate.
    originals: Mapping[Variable, Variable] = field(default_factory=dict)
    #: The variables of which each micro-batch has its own.
    in_flight: frozenset[Variable] = frozenset()
    #: The inputs that are cut into parts along their first axis, and the outputs that are joined from such parts.
    split_inputs: frozenset[str] = frozenset()
    joined_outputs: frozenset[str] = frozenset()

    def home(self, variable: Variable) -> int:
        return self.homes.get(variable, 0)


@dataclass(frozen=True, eq=False)
class Exchange:
    """`needs` has each tile's elements of every variable that some tile needs and does not own.

    The arrays have a figure for each tile of each of the step's chips.
    """

    needs: Mapping[Variable, Boxes]
    received_bytes: Ints
    sent_bytes: Ints


@dataclass(frozen=True, eq=False)
class Superstep:
    """A sync and an exchange, if any data must move, and then a compute set."""

    name: str
    shares: Shares
    exchange: Exchange
    vertices: tuple[Vertices, ...]
    place: Place

    @property
    def origin(self) -> Origin:
        """The operator that the step finishes."""
        return self.shares[-1][0]

    @property
    def is_in_place(self) -> bool:
        """Whether it is one map that overwrites an operand."""
        first, *others = self.vertices
        is_map = not others and isinstance(first.kernel, Map) and not self.place.uses_link
        return is_map and first.outputs[0] in first.inputs


@dataclass(frozen=True)
class Run:
    step: int


@dataclass(frozen=True)
class Release:
    """The memory of these variables is free from here on."""

    variables: tuple[Variable, ...]


@dataclass(frozen=True)
class Loop:
    count: int
    body: tuple[Instruction, ...] = ()


@dataclass(frozen=True)
class Branch:
    """Runs its body if the flag, of which each tile has a copy, is `when`. The two branches of an If are neighbours."""

    flag: Variable
    when: bool
    body: tuple[Instruction, ...] = ()


@dataclass(frozen=True)
class While:
    flag: Variable
    name: str
    expected_trips: int
    limit: int
    body: tuple[Instruction, ...] = ()


Nest = Loop | Branch | While
Instruction = Run | Release | Nest


@dataclass(frozen=True, eq=False)
class Schedule:
    target: Target
    steps: tuple[Superstep, ...]
    program: tuple[Instruction, ...]
    mappings: Mapping[Variable, Boxes]
    inputs: Mapping[str, Variable]
    outputs: Mapping[str, View]
    #: Variables that are loaded once and always live.
    resident: tuple[Variable, ...]
    #: For each other variable, the first and the last step in which it takes memory.
    lifetimes: Mapping[Variable, tuple[int, int]]
    #: Variables that may be read before all of their elements are written, and so start as zeros.
    zeroed: frozenset[Variable]
    rounding: Rounding
    placement: Placement
    #: How many chips `target.tiles` are the tiles of, one chip after another.
    chips: int = 1
    #: How many replicas a step's vertices are those of, one replica after another.
    replicas: int = 1
