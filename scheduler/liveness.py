"""Finds the steps in which each variable takes memory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ipusim.graph.instructions import Loop
from ipusim.graph.tile_graph import Block, Task
from ipusim.layout.views import Variable


@dataclass(frozen=True)
class Lifetime:
    """Steps -1 and `len(tasks)` are the host's writing and reading.

    `depth` is how many blocks around the last step the variable is local to; it outlives those further in.
    `defined` says that its first use writes all of it, and runs whenever a later use does.
    """

    first: int
    last: int
    depth: int
    defined: bool


def lifetimes(
    tasks: Sequence[Task], inputs: Collection[Variable], outputs: Collection[Variable]
) -> dict[Variable, Lifetime]:
    first, defined = dict.fromkeys(inputs, -1), set(inputs)
    last = dict(first)
    spans: dict[Block, tuple[int, int]] = {}
    for step, task in enumerate(tasks):
        reads = task.reads
        defined.update(v for v, whole in task.writes.items() if whole and v not in first and v not in reads)
        for variable in (*reads, *task.writes):
            first.setdefault(variable, step)
            last[variable] = step
        for block in task.blocks:
            spans[block] = spans.get(block, (step,))[0], step
    for variable in outputs:
        first.setdefault(variable, len(tasks))
        last[variable] = len(tasks)

    def blocks(step: int) -> tuple[Block, ...]:
        return tasks[step].blocks if 0 <= step < len(tasks) else ()

    found = {}
    for variable, start in first.items():
        # A value that enters a block, leaves it or passes from trip to trip is live in all of that block.
        stop = last[variable]
        shared = sum(block in blocks(stop) for block in blocks(start))
        is_defined = variable in defined and all(isinstance(block.nest, Loop) for block in blocks(start)[shared:])
        depth = shared if is_defined else 0
        found[variable] = Lifetime(
            spans[blocks(start)[depth]][0] if depth < len(blocks(start)) else start,
            spans[blocks(stop)[depth]][1] if depth < len(blocks(stop)) else stop,
            depth,
            is_defined,
        )
    return found
