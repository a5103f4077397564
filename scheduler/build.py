"""Builds a graph's schedule, pass by pass. It reads no values."""

from dataclasses import replace

from ipusim.deployment import Deployment
from ipusim.errors import Error
from ipusim.graph.tile_graph import Task, TileGraph
from ipusim.options import Options
from ipusim.scheduler.assembly import assemble, variables_of
from ipusim.scheduler.chips.links import Linker
from ipusim.scheduler.chips.partition import Partitioner
from ipusim.scheduler.chips.pipeline import staged
from ipusim.scheduler.chips.placement import placed
from ipusim.scheduler.chips.replicas import all_reduce
from ipusim.scheduler.chips.totals import with_local_totals
from ipusim.scheduler.chips.units import Units, between_pins
from ipusim.scheduler.costs.memory import MemoryModel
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


def build_schedule(graph: TileGraph, options: Options, progress: Progress = silent) -> Schedule:
    tasks, deployment = _optimized(graph, options), Deployment.of(options)
    steps, tiles = len(tasks), graph.target.tiles
    require_host_memory(steps * tiles * _PROFILE_BYTES, f"a profile of {steps:,} step(s) on {tiles:,} tiles")
    if deployment.chips == deployment.parts == 1 and not deployment.recompute:
        return assemble(graph, options, tasks, Placement(), progress)
    units = Units.of(tasks, deployment)
    if deployment.chips == 1 or not units.pins:
        return _deployed(graph, options, tasks, units, [0] * len(units.pins), progress)
    on_one_chip = assemble(graph, {**options, "in_place": False}, tasks, Placement(), progress)
    partitioner = Partitioner(graph, deployment, tasks, units, on_one_chip)
    limit_bytes = capacity_bytes = float(graph.target.tile_memory_bytes)
    tried: dict[tuple[int, ...], tuple[int, Schedule]] = {}
    for _ in range(_ATTEMPTS):
        chips, estimated_bytes = partitioner.chips_of_units(limit_bytes)
        if tuple(chips) in tried:
            break
        schedule = _deployed(graph, options, tasks, units, chips, progress)
        peak_bytes = MemoryModel.of(schedule).summary.max_tile_bytes
        tried[tuple(chips)] = peak_bytes, schedule
        if peak_bytes <= capacity_bytes or estimated_bytes > limit_bytes:
            break
        limit_bytes = estimated_bytes * capacity_bytes / peak_bytes / _MARGIN
    return min(tried.values(), key=lambda attempt: attempt[0])[1]


def _optimized(graph: TileGraph, options: Options) -> list[Task]:
    """Layouts are settled before any pass."""
    tasks = list(graph.tasks)
    kept = {
        *variables_of(graph.outputs),
        *graph.resident,
        *graph.inputs.values(),
        *between_pins(tasks, options["pins"]),
    }
    return fused(tasks, kept, graph.mappings, graph.target) if options["fuse"] else tasks


def _deployed(
    graph: TileGraph, options: Options, tasks: list[Task], units: Units, chips: list[int], progress: Progress
) -> Schedule:
    """The schedule with each unit on its chip."""
    deployment = Deployment.of(options)
    parts, homes = placed(graph, deployment, tasks, units, chips)
    tasks, forward = [part for each in parts for part in each], sum(map(len, parts[: units.forward]))
    if deployment.recompute:
        tasks, forward = Recomputer(graph, deployment, tasks, forward, homes).tasks()
    totals = [variable for variable in graph.totals if variable in homes]
    # Each part of the batch runs the program as far as the last term of a total; what follows runs once.
    end = max((n + 1 for n, task in enumerate(tasks) if not task.writes.keys().isdisjoint(totals)), default=len(tasks))
    (body, merges, local_totals), rest = with_local_totals(graph, tasks[:end], homes), tasks[end:]
    graph = replace(graph, totals=(*graph.totals, *local_totals))
    if deployment.parts > 1 and (steered := [task for task in body if task.flags]):
        raise Error(
            f"whether {steered[0].shares[-1][0].name} runs depends on the data, "
            "so micro-batches and replicas could not keep in step; run the batch whole"
        )
    if deployment.micro_batches > 1:
        unit_numbers = {origin.number for task in body[:forward] for origin, _ in task.shares}
        backward = {task for task in body[forward:] if task.shares[-1][0].number in unit_numbers}
        body = staged(body, backward, deployment.chips, graph.resident - graph.per_part)
    sums = list(all_reduce(graph, deployment, totals, homes)) if deployment.replicas > 1 else []
    linker = Linker(graph, deployment.chips, [*body, *merges, *sums, *rest], homes)
    tasks = linker.linked()
    placement = Placement(
        chips=deployment.chips,
        replicas=deployment.replicas,
        micro_batches=deployment.micro_batches,
        homes=homes,
        originals=linker.originals,
        per_part=graph.per_part,
        split_inputs=graph.split_inputs,
        joined_outputs=graph.joined_outputs,
    )
    return assemble(graph, options, tasks, placement, progress)
