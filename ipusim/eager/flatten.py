"""Lists a program's compute sets in order, with what each reads and writes and the loops around it."""

from __future__ import annotations

from collections.abc import Iterator

from ipusim.eager.programs import Execute, If, Program, Repeat, RepeatWhile, Sequence
from ipusim.errors import Error
from ipusim.graph.instructions import Branch, Loop, While, check_trips
from ipusim.graph.tile_graph import Block, Place, Task, counted_trips
from ipusim.kernels.collective import Collective

_MAX_DEPTH = 200


def flatten(program: Program, blocks: tuple[Block, ...] = (), depth: int = 0) -> Iterator[Task]:
    if depth > _MAX_DEPTH:
        raise Error(f"programs are nested more than {_MAX_DEPTH} deep; does one contain itself?")
    if isinstance(program, Execute):
        source = program.compute_set
        if source.vertices:
            check_trips(counted_trips(blocks))
            writes = {variable: count == variable.size for variable, count in source.written().items()}
            yield Task(
                source.name,
                ((source.origin, 1.0),),
                tuple(source.vertices),
                blocks,
                writes,
                Place(collective=kernel if isinstance(kernel := source.vertices[0].kernel, Collective) else None),
                source.is_backward,
            )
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
