"""The tile graph: what the scheduler is given."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ipusim.graph.instructions import Loop, Nest
from ipusim.graph.mappings import Mappings
from ipusim.ir.operators import Origin
from ipusim.kernels.collective import Collective
from ipusim.kernels.vertices import Vertices
from ipusim.layout.cuts import Cut
from ipusim.layout.views import Variable, View
from ipusim.targets.target import Target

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
    #: For a step that a group of chips runs together.
    collective: Collective | None = None
    #: Whether the chip's I/O tiles run it alone, while the others go on.
    is_background: bool = False

    @property
    def chips(self) -> tuple[int, ...]:
        return (self.chip,) if self.sender is None else (self.sender, self.chip)

    @property
    def uses_link(self) -> bool:
        return self.sender is not None or self.collective is not None


@dataclass(frozen=True, eq=False)
class Block:
    """One place where a program repeats or branches. `nest` has no body yet."""

    nest: Nest


@dataclass(frozen=True, eq=False)
class Task:
    """A compute set at its place in the program. `blocks` go from the outermost in."""

    name: str
    shares: Shares
    vertices: tuple[Vertices, ...]
    blocks: tuple[Block, ...]
    #: For each variable written, whether all of it is.
    writes: dict[Variable, bool]
    place: Place = field(default_factory=Place)
    is_backward: bool = False

    @property
    def flags(self) -> list[Variable]:
        """The predicates that steer the program here."""
        return [block.nest.flag for block in self.blocks if not isinstance(block.nest, Loop)]

    @cached_property
    def reads(self) -> list[Variable]:
        """With a variable once for each view of it, and with the flags."""
        return [variable for each in self.vertices for view in each.inputs for variable in view.variables] + self.flags


def counted_trips(blocks: Iterable[Block]) -> int:
    return math.prod(block.nest.count for block in blocks if isinstance(block.nest, Loop))


def outermost(tasks: list[Task]) -> list[range]:
    """The positions of each task that is in no block, and of each run of tasks that are in some."""
    runs = itertools.groupby(range(len(tasks)), lambda position: -1 if tasks[position].blocks else position)
    return [range(members[0], members[-1] + 1) for members in (list(run) for _, run in runs)]


@dataclass(frozen=True, eq=False)
class TileGraph:
    """A program for the tiles of one chip. It holds no options, no values and no record of the ops that made it."""

    target: Target
    tasks: tuple[Task, ...]
    mappings: Mappings
    inputs: Mapping[str, Variable]
    outputs: Mapping[str, View]
    #: The variables that are loaded once and stay on the tiles.
    resident: frozenset[Variable]
    #: Where a batch runs in parts, the graph is for one. These inputs are cut and these outputs joined, and these
    #: variables add up a term from each micro-batch and, where it says so, from each replica.
    split_inputs: Mapping[str, Cut]
    joined_outputs: Mapping[str, Cut]
    totals: Mapping[Variable, bool]
    #: The resident variables of which each part has its own.
    per_part: frozenset[Variable]
    #: The outputs that are joined from those of the chips of tensor parallelism.
    shared_outputs: Mapping[str, Cut]
    #: Numbers for further variables.
    numbers: Iterator[int]
    #: Where it shares its weights with another program, the chips of that one's `Residence`.
    given_chips: Mapping[Hashable, int]
