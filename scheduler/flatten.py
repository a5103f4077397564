"""Lists a program's compute sets in order, with what each reads and writes and the loops around it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ipusim.errors import Error
from ipusim.graph.programs import Execute, Origin, Program, Repeat
from ipusim.kernels.vertices import Vertices
from ipusim.layout.views import Variable

_MAX_DEPTH = 200


@dataclass(frozen=True, eq=False)
class Block:
    """One place where a program repeats."""

    count: int


@dataclass(frozen=True, eq=False)
class Stage:
    """A compute set at its place in the program. `blocks` go from the outermost in."""

    name: str
    origin: Origin
    vertices: tuple[Vertices, ...]
    blocks: tuple[Block, ...]
    #: For each variable written, whether all of it is.
    writes: dict[Variable, bool]

    @property
    def reads(self) -> list[Variable]:
        return [variable for each in self.vertices for view in each.inputs for variable in view.variables]


def flatten(program: Program, blocks: tuple[Block, ...] = (), depth: int = 0) -> Iterator[Stage]:
    if depth > _MAX_DEPTH:
        raise Error(f"programs are nested more than {_MAX_DEPTH} deep; does one contain itself?")
    if isinstance(program, Execute):
        source = program.compute_set
        if source.vertices:
            writes = {variable: count == variable.size for variable, count in source.written().items()}
            yield Stage(source.name, source.origin, tuple(source.vertices), blocks, writes)
    elif isinstance(program, Repeat):
        if program.count:
            yield from flatten(program.body, (*blocks, Block(int(program.count))), depth + 1)
    else:
        for child in program.programs:
            yield from flatten(child, blocks, depth + 1)


def without_dead(stages: list[Stage], wanted: Iterable[Variable]) -> list[Stage]:
    """Drops the stages whose results nothing reads. What a loop reads counts as read throughout."""
    needed = {*wanted, *(variable for stage in stages if stage.blocks for variable in stage.reads)}
    kept = []
    for stage in reversed(stages):
        if not needed.isdisjoint(stage.writes):
            needed.update(stage.reads)
            kept.append(stage)
    return kept[::-1]
