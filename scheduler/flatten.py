"""Lists a program's compute sets in order, with what each reads and writes and the loops around it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ipusim.errors import Error, LimitError
from ipusim.graph.programs import MAX_TRIPS, Execute, If, Program, Repeat, RepeatWhile, Sequence
from ipusim.kernels.vertices import Vertices
from ipusim.layout.views import Variable
from ipusim.scheduler.schedule import Branch, Loop, Nest, Place, Shares, While

_MAX_DEPTH = 200


@dataclass(frozen=True, eq=False)
class Block:
    """One place where a program repeats or branches. `nest` has no body yet."""

    nest: Nest


@dataclass(frozen=True, eq=False)
class Stage:
    """A compute set at its place in the program. `blocks` go from the outermost in."""

    name: str
    shares: Shares
    vertices: tuple[Vertices, ...]
    blocks: tuple[Block, ...]
    #: For each variable written, whether all of it is.
    writes: dict[Variable, bool]
    place: Place = field(default_factory=Place)

    @property
    def flags(self) -> list[Variable]:
        """The predicates that steer the program here."""
        return [block.nest.flag for block in self.blocks if not isinstance(block.nest, Loop)]

    @property
    def reads(self) -> list[Variable]:
        """With a variable once for each view of it, and with the flags."""
        return [variable for each in self.vertices for view in each.inputs for variable in view.variables] + self.flags


def counted_trips(blocks: Iterable[Block]) -> int:
    return math.prod(block.nest.count for block in blocks if isinstance(block.nest, Loop))


def check_trips(total: int) -> None:
    if total > MAX_TRIPS:
        raise LimitError(f"the trips of nested loops multiply to {total:,}; the limit is {MAX_TRIPS:,}")


def flatten(program: Program, blocks: tuple[Block, ...] = (), depth: int = 0) -> Iterator[Stage]:
    if depth > _MAX_DEPTH:
        raise Error(f"programs are nested more than {_MAX_DEPTH} deep; does one contain itself?")
    if isinstance(program, Execute):
        source = program.compute_set
        if source.vertices:
            check_trips(counted_trips(blocks))
            writes = {variable: count == variable.size for variable, count in source.written().items()}
            yield Stage(source.name, ((source.origin, 1.0),), tuple(source.vertices), blocks, writes)
    elif isinstance(program, Repeat):
        if program.count:
            yield from flatten(program.body, (*blocks, Block(Loop(int(program.count)))), depth + 1)
    elif isinstance(program, If):
        yield from flatten(program.tell, blocks, depth)
        for when, body in ((True, program.then), (False, program.otherwise)):
            yield from flatten(body, (*blocks, Block(Branch(program.flag, when))), depth + 1)
    elif isinstance(program, RepeatWhile):
        yield from flatten(program.tell, blocks, depth)
        nest = While(program.flag, program.tell.compute_set.origin.name, program.trips, program.limit)
        yield from flatten(Sequence(program.body, program.tell), (*blocks, Block(nest)), depth + 1)
    else:
        for child in program.programs:
            yield from flatten(child, blocks, depth + 1)


def outermost(stages: list[Stage]) -> list[range]:
    """The positions of each stage that is in no block, and of each run of stages that are in some."""
    runs = itertools.groupby(range(len(stages)), lambda position: -1 if stages[position].blocks else position)
    return [range(members[0], members[-1] + 1) for members in (list(run) for _, run in runs)]


def without_dead(stages: list[Stage], wanted: Iterable[Variable]) -> list[Stage]:
    """Drops the stages whose results nothing reads. What a loop reads counts as read throughout."""
    looped = (stage for stage in stages if not all(isinstance(block.nest, Branch) for block in stage.blocks))
    needed = {*wanted, *(variable for stage in looped for variable in stage.reads)}
    kept = []
    for stage in reversed(stages):
        if not needed.isdisjoint(stage.writes):
            needed.update(stage.reads)
            kept.append(stage)
    return kept[::-1]
