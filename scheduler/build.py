"""Builds a graph's schedule, pass by pass. It reads no values."""

from dataclasses import replace
from itertools import chain

from ipusim.deployment import Deployment
from ipusim.errors import Error, OffchipFullError
from ipusim.graph.tile_graph import Task, TileGraph
from ipusim.layout.views import Variable
from ipusim.options import Options
from ipusim.scheduler.assembly import assemble, variables_of
from ipusim.scheduler.chips.collectives import all_reduce, check_in_step
from ipusim.scheduler.chips.links import Linker
from ipusim.scheduler.chips.partition import Partitioner
from ipusim.scheduler.chips.pipeline import staged
from ipusim.scheduler.chips.placement import placed
from ipusim.scheduler.chips.totals import with_local_totals
from ipusim.scheduler.chips.units import Units, between_pins
from ipusim.scheduler.costs.memory import MemoryModel, offchip_held_bytes
from ipusim.scheduler.offchip import IoTiles
from ipusim.scheduler.passes.fusion import fused
from ipusim.scheduler.passes.recompute import Recomputer
from ipusim.scheduler.passes.streaming import Streamer
from ipusim.scheduler.schedule import Placement, Schedule
from ipusim.support.host_memory import require_host_memory
from ipusim.support.progress import Progress, silent

# The partitioner's sizes are estimates. Where they prove too low, it is told by how much.
_ATTEMPTS = 3
# For each step and tile: its cycles of compute and of exchange, and the bytes that it receives, sends and holds.
_PROFILE_BYTES = 40


def build_schedule(graph: TileGraph, options: Options, progress: Progress = silent) -> Schedule:
    tasks, deployment = _optimized(graph, options), Deployment.of(options)
    steps, tiles = len({(task.name, task.vertices[0].boxes) for task in tasks}), graph.target.tiles
    what = f"a profile of {steps:,} step(s), not counting repeats, on {tiles:,} tiles"
    require_host_memory(steps * tiles * _PROFILE_BYTES, what)
    if deployment.tensor_parallel > 1:
        check_in_step(graph, tasks)
    placement = Placement(
        replicas=deployment.replicas,
        tensor_parallel=deployment.tensor_parallel,
        io=IoTiles.of(graph, int(options["io_tiles"])),
        per_part=graph.per_part,
        shared_outputs=graph.shared_outputs,
    )
    if deployment.chips == deployment.parts == 1 and not deployment.recompute:
        schedule = assemble(graph, options, _streamed(graph, tasks, {}, placement.io), placement, progress)
    else:
        schedule = _on_chips(graph, options, tasks, placement, progress)
    _check_offchip(schedule)
    return schedule


def _on_chips(graph: TileGraph, options: Options, tasks: list[Task], start: Placement, progress: Progress) -> Schedule:
    deployment = Deployment.of(options)
    units = Units.of(tasks, deployment, graph)
    if deployment.chips == 1 or not units.pins or None not in units.pins:
        return _deployed(graph, options, tasks, units, [pin or 0 for pin in units.pins], start, progress)
    runs = Streamer(graph, tasks, {}, IoTiles()).streamed()
    on_one_chip = assemble(graph, {**options, "in_place": False, "fuse": False}, [*chain(*runs)], start, progress)
    partitioner = Partitioner(graph, deployment, tasks, runs, units, on_one_chip)
    capacity_bytes = graph.target.tile_memory_bytes
    tried: dict[tuple[int, ...], tuple[int, Schedule]] = {}
    for _ in range(_ATTEMPTS):
        chips, estimated_bytes = partitioner.chips_of_units(capacity_bytes)
        if tuple(chips) in tried:
            break
        schedule = _deployed(graph, options, tasks, units, chips, start, progress)
        memory = MemoryModel.of(schedule).summary
        tried[tuple(chips)] = memory.max_tile_bytes, schedule
        if memory.fits or estimated_bytes > capacity_bytes:
            break
        partitioner.correct(memory.peak_bytes.reshape(deployment.chips, -1).max(axis=1))
    return min(tried.values(), key=lambda attempt: attempt[0])[1]


def _streamed(graph: TileGraph, tasks: list[Task], homes: dict[Variable, int], io: IoTiles) -> list[Task]:
    return [*chain(*Streamer(graph, tasks, homes, io).streamed())]


def _check_offchip(schedule: Schedule) -> None:
    held, capacity_bytes = offchip_held_bytes(schedule), schedule.target.offchip.bytes
    if max(held) > capacity_bytes:
        raise OffchipFullError(
            f"chip {held.index(max(held))} would keep {max(held):,} bytes in off-chip memory, but has "
            f"{capacity_bytes:,} (offchip.bytes); offload less, or use more chips"
        )


def _optimized(graph: TileGraph, options: Options) -> list[Task]:
    """Layouts are settled before any pass."""
    tasks = list(graph.tasks)
    kept = {
        *variables_of(graph.outputs),
        *graph.resident,
        *graph.inputs.values(),
        *between_pins(tasks, options["pins"], graph),
    }
    return fused(tasks, kept, graph.mappings, graph.target) if options["fuse"] else tasks


def _deployed(
    graph: TileGraph,
    options: Options,
    tasks: list[Task],
    units: Units,
    chips: list[int],
    start: Placement,
    progress: Progress,
) -> Schedule:
    """The schedule with each unit on its chip."""
    deployment = Deployment.of(options)
    parts, homes = placed(graph, deployment, tasks, units, chips)
    tasks, forward = [part for each in parts for part in each], sum(map(len, parts[: units.forward]))
    if deployment.recompute:
        tasks, forward = Recomputer(graph, deployment, tasks, forward, homes).tasks()
    totals = [variable for variable in graph.totals if variable in homes]
    # Each part of the batch runs the program as far as the last term of a total; what follows runs once.
    end = max(
        (n + 1 for n, task in enumerate(tasks) if not graph.totals.keys().isdisjoint(task.writes)), default=len(tasks)
    )
    (body, merges, local_totals), rest = with_local_totals(graph, tasks[:end], homes), tasks[end:]
    graph = replace(graph, totals={**graph.totals, **dict.fromkeys(local_totals, False)})
    if deployment.parts > 1 and (steered := [task for task in body if task.flags]):
        raise Error(
            f"whether {steered[0].shares[-1][0].name} runs depends on the data, "
            "so micro-batches and replicas could not keep in step; run the batch whole"
        )
    if deployment.micro_batches > 1:
        unit_numbers = {origin.number for task in body[:forward] for origin, _ in task.shares}
        backward = {task for task in body[forward:] if task.shares[-1][0].number in unit_numbers}
        body = staged(body, backward, deployment.chips, graph.resident - graph.per_part)
    of_replicas = [variable for variable in totals if graph.totals[variable] and deployment.replicas > 1]
    sums = list(all_reduce(graph, deployment, of_replicas, homes))
    linker = Linker(graph, deployment.chips, [*body, *merges, *sums, *rest], homes)
    tasks = _streamed(graph, linker.linked(), homes, start.io)
    placement = replace(
        start,
        chips=deployment.chips,
        micro_batches=deployment.micro_batches,
        homes=homes,
        originals=linker.originals,
        split_inputs=graph.split_inputs,
        joined_outputs=graph.joined_outputs,
    )
    return assemble(graph, options, tasks, placement, progress)
