"""The schedule: plain data that the executor runs, the cycle model prices and the memory model sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints
from ipusim.graph.instructions import Instruction
from ipusim.graph.tile_graph import Place, Shares
from ipusim.ir.operators import Origin
from ipusim.kernels.elementwise import Map
from ipusim.kernels.rounding import Rounding
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.cuts import Cut
from ipusim.layout.shares import Group
from ipusim.layout.views import Variable, View
from ipusim.scheduler.mesh import MeshTraffic
from ipusim.scheduler.offchip import IoTiles
from ipusim.targets import Target


class Member(NamedTuple):
    """One of the copies of the program: a replica, and a position among the chips of tensor parallelism."""

    replica: int = 0
    rank: int = 0

    def position(self, group: Group | None) -> int:
        return 0 if group is None else self.replica if group == "replicas" else self.rank


class Chips(NamedTuple):
    """The chips of all copies of the program. Those of tensor parallelism, which exchange the most, are neighbours."""

    ipus: int
    replicas: int
    tensor_parallel: int

    @property
    def members(self) -> list[Member]:
        return [Member(replica, rank) for replica in range(self.replicas) for rank in range(self.tensor_parallel)]

    def groups(self, group: Group) -> list[list[Member]]:
        members, ranks = self.members, self.tensor_parallel
        if group == "replicas":
            return [members[rank::ranks] for rank in range(ranks)]
        return [members[first : first + ranks] for first in range(0, len(members), ranks)]

    def number(self, chip: int, member: Member) -> int:
        return (member.replica * self.ipus + chip) * self.tensor_parallel + member.rank


@dataclass(frozen=True, eq=False)
class Placement:
    """How a schedule lies on chips. Its tables number the tiles of each chip from 0, and it describes one member."""

    chips: int = 1
    replicas: int = 1
    tensor_parallel: int = 1
    micro_batches: int = 1
    io: IoTiles = field(default_factory=IoTiles)
    #: The chip of each variable that is not on the first.
    homes: Mapping[Variable, int] = field(default_factory=dict)
    #: The constants and flags that other chips hold a duplicate of, by duplicate.
    originals: Mapping[Variable, Variable] = field(default_factory=dict)
    #: The temporary and the resident variables of which each micro-batch has its own.
    in_flight: frozenset[Variable] = frozenset()
    per_part: frozenset[Variable] = frozenset()
    #: The inputs that are cut into parts and the outputs that are joined from such parts.
    split_inputs: Mapping[str, Cut] = field(default_factory=dict)
    joined_outputs: Mapping[str, Cut] = field(default_factory=dict)
    #: The outputs that are joined from those of the chips of tensor parallelism.
    shared_outputs: Mapping[str, Cut] = field(default_factory=dict)

    @property
    def machine(self) -> Chips:
        return Chips(self.chips, self.replicas, self.tensor_parallel)

    def copies(self, variable: Variable) -> int:
        """How many of it are on the tiles for good."""
        return self.micro_batches if variable in self.per_part else 1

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
    #: What each of the step's transfers between chips carries.
    wire_bytes: int = 0
    #: What the chip moves to or from off-chip memory. The arrays leave that out.
    offchip_bytes: int = 0
    #: On a mesh, if anything crosses it. The loads are in bytes.
    mesh: MeshTraffic | None = None


@dataclass(frozen=True, eq=False)
class Superstep:
    """A sync and an exchange, if any data must move, and then a compute set."""

    name: str
    shares: Shares
    exchange: Exchange
    vertices: tuple[Vertices, ...]
    place: Place
    #: Equal for the steps that are the same vertices on the same layouts, as those of repeated layers are.
    code: int

    @property
    def origin(self) -> Origin:
        """The operator that the step finishes."""
        return self.shares[-1][0]

    @property
    def only_transfers(self) -> bool:
        """Whether it is a copy between chips, or to or from off-chip memory, which takes no vertex."""
        return self.place.sender is not None or (self.exchange.offchip_bytes > 0 and is_move(self.vertices[0]))

    @cached_property
    def lands_in_place(self) -> bool:
        """Whether it only copies, so that what a tile receives goes straight to its variable, with no buffer."""
        if self.place.uses_link:
            return not self.place.collective or self.place.collective.kind == "all-gather"
        if not self.exchange.needs or not all(map(is_move, self.vertices)):
            return False
        written = {variable for each in self.vertices for variable in each.outputs[0].variables}
        return all(written.isdisjoint(each.inputs[0].variables) for each in self.vertices)

    @property
    def scratch_bytes(self) -> Ints:
        """What each tile's vertices work in."""
        found = np.zeros_like(self.exchange.received_bytes)
        for each in self.vertices:
            if each.kernel.scratch_bytes:
                found[each.boxes.label] = np.maximum(found[each.boxes.label], each.kernel.scratch_bytes)
        return found

    @property
    def buffer_bytes(self) -> Ints:
        """What each tile holds for the length of the step: the data that it receives, and its scratch."""
        return self.exchange.received_bytes * (not self.lands_in_place) + self.scratch_bytes

    @property
    def is_in_place(self) -> bool:
        """Whether it is one map that overwrites an operand."""
        first, *others = self.vertices
        is_map = not others and isinstance(first.kernel, Map) and not self.place.uses_link
        return is_map and first.outputs[0] in first.inputs


def is_move(vertices: Vertices) -> bool:
    is_copy = isinstance(vertices.kernel, Map) and vertices.kernel.formula.is_copy
    return is_copy and vertices.inputs[0].storage == vertices.outputs[0].storage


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
    #: How many copies of the program a step's vertices are those of, one after another.
    members: int = 1
