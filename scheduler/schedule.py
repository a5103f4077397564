"""The schedule: plain data that the executor runs, the cycle model prices and the memory model sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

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


@dataclass(frozen=True, eq=False)
class Exchange:
    """`needs` has each tile's elements of every variable that some tile needs and does not own."""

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

    @property
    def origin(self) -> Origin:
        """The operator that the step finishes."""
        return self.shares[-1][0]

    @property
    def is_in_place(self) -> bool:
        """Whether it is one map that overwrites an operand."""
        first, *others = self.vertices
        return not others and isinstance(first.kernel, Map) and first.outputs[0] in first.inputs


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
    #: How many chips `target.tiles` are the tiles of, one chip after another.
    chips: int = 1
