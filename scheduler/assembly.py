"""Makes a schedule of stages that have their places: it frees variables, and plans the exchanges."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ipusim.errors import Error
from ipusim.graph.graph import Graph
from ipusim.layout.views import Variable, View
from ipusim.scheduler.chips.links import link_exchange
from ipusim.scheduler.chips.pipeline import pipelined
from ipusim.scheduler.chips.replicas import collective_exchange
from ipusim.scheduler.exchange import exchange_of
from ipusim.scheduler.flatten import Stage
from ipusim.scheduler.liveness import lifetimes
from ipusim.scheduler.passes.inplacing import aliases, renamed, renamed_view
from ipusim.scheduler.schedule import Exchange, Instruction, Placement, Release, Run, Schedule, Superstep
from ipusim.support.progress import Progress, track


def variables_of(outputs: Mapping[str, View]) -> list[Variable]:
    return [variable for view in outputs.values() for variable in view.variables]


def assemble(
    graph: Graph, stages: list[Stage], placement: Placement, progress: Progress, *, in_place: bool
) -> Schedule:
    outputs, loaded = dict(graph.outputs), graph.loaders.keys()
    resident = {*loaded, *(duplicate for duplicate, original in placement.originals.items() if original in loaded)}
    shared = {variable for name, variable in graph.inputs.items() if name not in placement.split_inputs}
    if in_place:
        lives = lifetimes(stages, graph.inputs.values(), variables_of(outputs))
        names = aliases(stages, lives, resident | (shared if placement.micro_batches > 1 else set()), graph.mappings)
        outputs = {name: renamed_view(view, names) for name, view in outputs.items()}
        stages = [renamed(stage, names) for stage in stages]
    results = variables_of(outputs)
    used = {*results, *(variable for stage in stages for variable in (*stage.reads, *stage.writes))}
    inputs = {name: variable for name, variable in graph.inputs.items() if variable in used}
    lives = lifetimes(stages, inputs.values(), results)
    temporary = {variable: life for variable, life in lives.items() if variable not in resident}
    filled = {*inputs.values(), *(variable for stage in stages for variable in stage.writes)}
    for variable in temporary.keys() - filled:
        raise Error(f"{variable.name} is read but never written; give it an initial value, or make it an input")
    temporary |= {copy: temporary[flag] for copy, flag in placement.originals.items() if flag in temporary}
    if placement.micro_batches > 1:
        split = {inputs[name] for name in placement.split_inputs & inputs.keys()}
        temporary, in_flight = pipelined(stages, temporary, shared | set(graph.totals), split)
        placement = replace(placement, in_flight=in_flight)

    releases = defaultdict(list)
    for variable, life in temporary.items():
        releases[life.last, life.depth].append(variable)
    return Schedule(
        target=graph.target,
        steps=tuple(
            Superstep(stage.name, stage.shares, _exchange(stage, graph), stage.vertices, stage.place)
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
        placement=placement,
    )


def _exchange(stage: Stage, graph: Graph) -> Exchange:
    if stage.place.collective:
        return collective_exchange(stage, graph)
    if stage.place.uses_link:
        return link_exchange(stage.vertices, graph.target.tiles)
    return exchange_of(stage.vertices, graph.mappings, graph.target.tiles)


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
