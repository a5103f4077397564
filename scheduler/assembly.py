"""Makes a schedule of tasks that have their places: it frees variables, and derives the exchanges."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ipusim.errors import Error
from ipusim.graph.instructions import Instruction, Release, Run
from ipusim.graph.tile_graph import Task, TileGraph
from ipusim.kernels.rounding import Rounding
from ipusim.layout.views import Variable, View
from ipusim.options import Options
from ipusim.scheduler.chips.pipeline import pipelined
from ipusim.scheduler.liveness import lifetimes
from ipusim.scheduler.passes.inplacing import aliases, renamed
from ipusim.scheduler.passes.joining import joined
from ipusim.scheduler.schedule import Placement, Schedule
from ipusim.scheduler.supersteps import supersteps
from ipusim.support.progress import Progress, track


def variables_of(outputs: Mapping[str, View]) -> list[Variable]:
    return [variable for view in outputs.values() for variable in view.variables]


def assemble(
    graph: TileGraph, options: Options, tasks: list[Task], placement: Placement, progress: Progress
) -> Schedule:
    outputs, loaded = dict(graph.outputs), graph.resident
    resident = {*loaded, *(duplicate for duplicate, original in placement.originals.items() if original in loaded)}
    shared = {variable for name, variable in graph.inputs.items() if name not in placement.split_inputs}
    if options["in_place"]:
        lives = lifetimes(tasks, graph.inputs.values(), variables_of(outputs))
        names = aliases(tasks, lives, resident | (shared if placement.micro_batches > 1 else set()), graph.mappings)
        outputs = {name: view.renamed(names) for name, view in outputs.items()}
        tasks = [renamed(task, names) for task in tasks]
    if options["fuse"]:
        tasks = joined(tasks, graph.mappings, graph.target)
    results = variables_of(outputs)
    used = {*results, *(variable for task in tasks for variable in (*task.reads, *task.writes))}
    inputs = {name: variable for name, variable in graph.inputs.items() if variable in used}
    lives = lifetimes(tasks, inputs.values(), results)
    temporary = {variable: life for variable, life in lives.items() if variable not in resident}
    filled = {*inputs.values(), *(variable for task in tasks for variable in task.writes)}
    for variable in temporary.keys() - filled:
        raise Error(f"{variable.name} is read but never written; give it an initial value, or make it an input")
    temporary |= {copy: temporary[flag] for copy, flag in placement.originals.items() if flag in temporary}
    if placement.micro_batches > 1:
        split = {inputs[name] for name in placement.split_inputs.keys() & inputs.keys()}
        temporary, in_flight = pipelined(tasks, temporary, shared | set(graph.totals), split)
        placement = replace(placement, in_flight=in_flight)

    releases = defaultdict(list)
    for variable, life in temporary.items():
        releases[life.last, life.depth].append(variable)
    return Schedule(
        target=graph.target,
        steps=tuple(supersteps(track(tasks, "Deriving exchanges", progress), graph.mappings, graph.target)),
        program=tuple(_instructions(tasks, range(len(tasks)), 0, releases)),
        mappings={variable: graph.mappings.of(variable) for variable in lives},
        inputs=inputs,
        outputs=outputs,
        resident=tuple(variable for variable in lives if variable not in temporary),
        lifetimes={variable: (life.first, life.last) for variable, life in temporary.items()},
        zeroed=frozenset(variable for variable, life in temporary.items() if not life.defined),
        rounding=Rounding(options["half_overflow"], options["stochastic_rounding"], int(options["seed"])),
        placement=placement,
    )


def _instructions(
    tasks: Sequence[Task], steps: Sequence[int], depth: int, releases: Mapping[tuple[int, int], list[Variable]]
) -> Iterator[Instruction]:
    """Nests the steps in their blocks again, and frees each variable after the step or block that last needs it."""
    for key, members in itertools.groupby(steps, lambda step: tasks[step].blocks[depth : depth + 1] or step):
        inside = list(members)
        if isinstance(key, int):
            yield Run(key)
        else:
            yield replace(key[0].nest, body=tuple(_instructions(tasks, inside, depth + 1, releases)))
        if variables := releases.get((inside[-1], depth)):
            yield Release(tuple(variables))
