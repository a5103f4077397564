"""Builds a graph's schedule, pass by pass. It reads no values."""

from ipusim.errors import Error
from ipusim.graph.graph import Graph
from ipusim.scheduler.assembly import assemble, variables_of
from ipusim.scheduler.chips.links import Linker
from ipusim.scheduler.chips.partition import Partitioner
from ipusim.scheduler.chips.pipeline import staged
from ipusim.scheduler.chips.placement import placed
from ipusim.scheduler.chips.replicas import all_reduce
from ipusim.scheduler.chips.units import Layers, between_pins
from ipusim.scheduler.costs.memory import MemoryModel
from ipusim.scheduler.flatten import Stage, flatten, without_dead
from ipusim.scheduler.passes.fusion import fused
from ipusim.scheduler.passes.recompute import Recomputer
from ipusim.scheduler.schedule import Placement, Schedule
from ipusim.support.host_memory import require_host_memory
from ipusim.support.progress import Progress, silent

# The partitioner's sizes are estimates. Where they prove too low, it is given less memory to fill.
_ATTEMPTS = 3
_MARGIN = 1.02
# For each step and tile: its cycles of compute and of exchange, and its live bytes.
_PROFILE_BYTES = 24


def build_schedule(graph: Graph, progress: Progress = silent) -> Schedule:
    stages, deployment = _optimized(graph), graph.deployment
    steps, tiles = len(stages), graph.target.tiles
    require_host_memory(steps * tiles * _PROFILE_BYTES, f"a profile of {steps:,} step(s) on {tiles:,} tiles")
    if deployment.chips == deployment.parts == 1 and not deployment.recompute:
        return assemble(graph, stages, Placement(), progress, in_place=graph.in_place)
    layers = Layers.of(stages, graph)
    if deployment.chips == 1 or not layers.pins:
        return _deployed(graph, stages, layers, [0] * len(layers.pins), progress)
    partitioner = Partitioner(graph, stages, layers, assemble(graph, stages, Placement(), progress, in_place=False))
    limit_bytes = capacity_bytes = float(graph.target.tile_memory_bytes)
    tried: dict[tuple[int, ...], tuple[int, Schedule]] = {}
    for _ in range(_ATTEMPTS):
        chips, estimated_bytes = partitioner.chips_of_layers(limit_bytes)
        if tuple(chips) in tried:
            break
        schedule = _deployed(graph, stages, layers, chips, progress)
        peak_bytes = MemoryModel(schedule).summary().max_tile_bytes
        tried[tuple(chips)] = peak_bytes, schedule
        if peak_bytes <= capacity_bytes or estimated_bytes > limit_bytes:
            break
        limit_bytes = estimated_bytes * capacity_bytes / peak_bytes / _MARGIN
    return min(tried.values(), key=lambda attempt: attempt[0])[1]


def _optimized(graph: Graph) -> list[Stage]:
    """Layouts are settled before any pass."""
    stages, kept = list(flatten(graph.program)), [*variables_of(graph.outputs), *graph.loaders]
    if graph.recipes.folds:
        stages = without_dead(stages, kept)
    kept += between_pins(stages, graph.deployment.pins)
    return fused(stages, {*kept, *graph.inputs.values()}, graph.mappings, graph.target) if graph.fuse else stages


def _deployed(graph: Graph, stages: list[Stage], layers: Layers, chips: list[int], progress: Progress) -> Schedule:
    """The schedule with each layer on its chip."""
    deployment = graph.deployment
    parts, homes = placed(graph, stages, layers, chips)
    stages, forward = [part for each in parts for part in each], sum(map(len, parts[: layers.forward]))
    if deployment.recompute:
        stages = Recomputer(graph, stages, forward, homes).stages()
    totals = [variable for variable in graph.totals if variable in homes]
    # Each part of the batch runs the program as far as the last term of a total; what follows runs once.
    end = max(
        (n + 1 for n, stage in enumerate(stages) if not stage.writes.keys().isdisjoint(totals)), default=len(stages)
    )
    body, rest = stages[:end], stages[end:]
    if deployment.parts > 1 and (steered := [stage for stage in body if stage.flags]):
        raise Error(
            f"whether {steered[0].shares[-1][0].name} runs depends on the data, "
            "so micro-batches and replicas could not keep in step; run the batch whole"
        )
    if deployment.micro_batches > 1:
        layer_numbers = {origin.number for stage in body[:forward] for origin, _ in stage.shares}
        backward = {stage for stage in body[forward:] if stage.shares[-1][0].number in layer_numbers}
        body = staged(body, backward, deployment.chips, graph.loaders)
    sums = list(all_reduce(graph, totals, homes)) if deployment.replicas > 1 else []
    linker = Linker(graph, [*body, *sums, *rest], homes)
    stages = linker.linked()
    once = {*totals, *(variable for stage in rest for variable in stage.writes)}
    joined = (name for name, view in graph.outputs.items() if view.shape and once.isdisjoint(view.variables))
    placement = Placement(
        chips=deployment.chips,
        replicas=deployment.replicas,
        micro_batches=deployment.micro_batches,
        homes=homes,
        originals=linker.originals,
        split_inputs=frozenset(graph.split_inputs),
        joined_outputs=frozenset(joined if deployment.parts > 1 else ()),
    )
    return assemble(graph, stages, placement, progress, in_place=graph.in_place)
