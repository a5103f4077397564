"""Builds a graph's schedule. It reads no values."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ipusim.errors import Error
from ipusim.graph.graph import Graph
from ipusim.layout.views import Variable, View
from ipusim.progress import Progress, silent, track
from ipusim.scheduler.exchange import plan_exchange
from ipusim.scheduler.flatten import Stage, flatten, without_dead
from ipusim.scheduler.fusion import fused
from ipusim.scheduler.inplacing import aliases, renamed, renamed_view
from ipusim.scheduler.liveness import lifetimes
from ipusim.scheduler.schedule import Instruction, Release, Run, Schedule, Superstep


def build_schedule(graph: Graph, progress: Progress = silent) -> Schedule:
    stages, outputs = _optimized(graph)
    results = _variables(outputs)
    used = {*results, *(variable for stage in stages for variable in (*stage.reads, *stage.writes))}
    inputs = {name: variable for name, variable in graph.inputs.items() if variable in used}
    lives = lifetimes(stages, inputs.values(), results)
    temporary = {variable: life for variable, life in lives.items() if variable not in graph.loaders}
    filled = {*inputs.values(), *(variable for stage in stages for variable in stage.writes)}
    for variable in temporary.keys() - filled:
        raise Error(f"{variable.name} is read but never written; give it an initial value, or make it an input")

    releases = defaultdict(list)
    for variable, life in temporary.items():
        releases[life.last, life.depth].append(variable)
    tiles = graph.target.tiles
    return Schedule(
        target=graph.target,
        steps=tuple(
            Superstep(stage.name, stage.shares, plan_exchange(stage.vertices, graph.mappings, tiles), stage.vertices)
            for stage in track(stages, "Planning exchanges", progress)
        ),
        program=tuple(_instructions(stages, range(len(stages)), 0, releases)),
        mappings={variable: graph.mappings.of(variable) for variable in lives},
        inputs=inputs,
        outputs=outputs,
        resident=tuple(variable for variable in lives if variable not in temporary),
        lifetimes={variable: (life.first, life.last) for variable, life in temporary.items()},
        zeroed=frozenset(variable for variable, life in temporary.items() if not life.defined),
        rounding=graph.rounding,
    )


def _variables(outputs: Mapping[str, View]) -> list[Variable]:
    return [variable for view in outputs.values() for variable in view.variables]


def _optimized(graph: Graph) -> tuple[list[Stage], dict[str, View]]:
    """The graph's stages and outputs after the passes. Layouts are settled before any of them."""
    stages, results = list(flatten(graph.program)), _variables(graph.outputs)
    if graph.recipes.folds:
        stages = without_dead(stages, [*results, *graph.loaders])
    if graph.fuse:
        stages = fused(stages, {*results, *graph.loaders, *graph.inputs.values()}, graph.mappings, graph.target)
    if not graph.in_place:
        return stages, dict(graph.outputs)
    names = aliases(stages, lifetimes(stages, graph.inputs.values(), results), graph.loaders, graph.mappings)
    outputs = {name: renamed_view(view, names) for name, view in graph.outputs.items()}
    return [renamed(stage, names) for stage in stages], outputs


def _instructions(
    stages: Sequence[Stage], steps: Sequence[int], depth: int, releases: Mapping[tuple[int, int], list[Variable]]
) -> Iterator[Instruction]:
    """Nests the steps in their blocks again, and frees each variable after the step or block that last needs it."""
    for key, members in itertools.groupby(steps, lambda step: stages[step].blocks[depth : depth + 1] or step):
        inside = list(members)
        if isinstance(key, int):
            yield Run(key)
        else:
            yield replace(key[0].nest, body=tuple(_instructions(stages, inside, depth + 1, releases)))
        if variables := releases.get((inside[-1], depth)):
            yield Release(tuple(variables))
