"""The cycle model: prices a schedule on its target."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from ipusim.dtypes import FLOAT16, device_bytes
from ipusim.ir.operators import Origin
from ipusim.kernels.matrix import is_float8, matrix_mode
from ipusim.profiling.profile import Chip, Operator, Profile, Step, TargetChange
from ipusim.scheduler.costs.descriptions import describe_split
from ipusim.scheduler.costs.energy import step_energy
from ipusim.scheduler.costs.memory import MemoryModel
from ipusim.scheduler.costs.steps import for_each_step, step_cost
from ipusim.scheduler.costs.timeline import timed
from ipusim.scheduler.loop import depends_on_data, expected_trips
from ipusim.scheduler.schedule import Schedule, Superstep
from ipusim.targets import Target
from ipusim.targets.changes import changes_of


def price(schedule: Schedule) -> Profile:
    """The profile that a run has or, where control flow depends on data, that an estimate assumes."""
    target, placement = schedule.target, schedule.placement
    places = defaultdict(list)
    for step in schedule.steps:
        for origin in dict(step.shares):
            places[origin].append(step)
    rows = {origin: row for row, origin in enumerate(places)}
    memory = MemoryModel.of(schedule)
    costs = for_each_step(schedule.steps, lambda step: step_cost(step, target, placement))
    flops = for_each_step(schedule.steps, lambda step: sum(each.kernel.flops(each.work) for each in step.vertices))
    splits = for_each_step(schedule.steps, lambda step: describe_split(step.vertices, target.tiles))
    hops = for_each_step(schedule.steps, lambda step: int(step.exchange.mesh.hops.max()) if step.exchange.mesh else 0)
    cycles = {step.code: cost.compute_cycles for step, cost in zip(schedule.steps, costs, strict=True)}
    energies = for_each_step(schedule.steps, lambda step: step_energy(step, cycles[step.code], target, placement))
    steps = tuple(
        Step(
            name=step.name,
            shares=tuple((rows[origin], weight) for origin, weight in step.shares),
            trips=1,
            sync_cycles=costs[number].sync_cycles,
            exchange_cycles=costs[number].exchange_cycles,
            compute_cycles=costs[number].compute_cycles,
            received_bytes=step.exchange.received_bytes,
            sent_bytes=step.exchange.sent_bytes,
            live_bytes=memory.live_bytes[number].reshape(-1),
            flops=flops[number],
            split=splits[number],
            chips=step.place.chips,
            link_bytes=_link_bytes(step, placement.replicas * placement.tensor_parallel),
            group=step.place.collective.group if step.place.collective else "",
            offchip_bytes=step.exchange.offchip_bytes,
            is_background=step.place.is_background,
            plan=next((origin.plan for origin, _ in step.shares if origin.plan), None),
            mesh_bytes=step.exchange.mesh and step.exchange.mesh.loads.reshape(-1),
            hops=hops[number],
            energy=energies[number],
        )
        for number, step in enumerate(schedule.steps)
    )
    host_cycles, wait_cycles = _host_cycles(schedule)
    profile = Profile(
        chip=with_changes(_chip(schedule, flops), target),
        operators=tuple(_operator(origin, own) for origin, own in places.items()),
        steps=steps,
        memory=memory.summary,
        host_cycles=host_cycles,
        host_wait_cycles=wait_cycles,
        notes=tuple(_notes(schedule, places)),
        micro_batches=placement.micro_batches,
        program=_program({origin.pass_name for origin in places}),
    )
    trips = expected_trips(schedule.program, functools.cache(lambda step: costs[step].total))
    for number, step in enumerate(schedule.steps):
        trips[number] *= 1 if step.place.stage is None else placement.micro_batches
    profile = timed(profile, schedule, trips, exact=not depends_on_data(schedule.program))
    if left_out := profile.repetition.times * profile.repetition.micro_batches:
        note = f"The pipeline repeats itself, so timelines leave out {left_out:,} of its ticks. The totals count all."
        return replace(profile, notes=(*profile.notes, note))
    return profile


def step_cycles(schedule: Schedule) -> list[int]:
    """The cycles that each step is expected to take in all."""
    once = for_each_step(schedule.steps, lambda step: step_cost(step, schedule.target, schedule.placement).total)
    trips = expected_trips(schedule.program, once.__getitem__)
    return [cycles * trips[number] for number, cycles in enumerate(once)]


def with_changes(chip: Chip, target: Target) -> Chip:
    """Records how the target differs from a built-in one."""
    base, changes = changes_of(target)
    return replace(chip, base=base, changes=tuple(TargetChange(*change) for change in changes))


def _program(passes: Collection[str]) -> str:
    return "training" if "optimizer" in passes else "gradients" if "backward" in passes else "inference"


def _chip(schedule: Schedule, step_flops: Sequence[int]) -> Chip:
    target, flops = schedule.target, Counter({schedule.target.matrix.float32: 0})
    for step, count in zip(schedule.steps, step_flops, strict=True):
        each = step.vertices[0]
        if each.kernel.axis_names:
            mode, _ = matrix_mode(target, each.inputs[0].storage, each.outputs[0].storage)
        else:
            is_narrow = each.inputs and each.inputs[0].storage.itemsize <= FLOAT16.itemsize
            mode = target.matrix.float16 if is_narrow else target.matrix.float32
        flops[mode] += count
    ((mode, _),) = flops.most_common(1)
    tile_cycles_per_second = (target.tiles - schedule.placement.io.tiles) * target.clock_hz
    return Chip(
        name=target.name,
        tiles=target.tiles,
        ipus=math.prod(schedule.placement.machine),
        tensor_parallel=schedule.placement.tensor_parallel,
        io_tiles=schedule.placement.io.tiles,
        offchip_bytes=target.offchip.bytes,
        offchip_bytes_per_second=target.offchip.bytes_per_second,
        replicas=schedule.placement.replicas,
        link_bytes_per_second=target.link.bytes_per_second,
        clock_hz=target.clock_hz,
        peak_flops_per_second=2 * mode.inputs * mode.outputs / mode.cycles_per_row * tile_cycles_per_second,
        exchange_bytes_per_second=target.exchange.receive_bytes_per_cycle * tile_cycles_per_second,
        sending_bytes_per_second=target.exchange.send_bytes_per_cycle * tile_cycles_per_second,
        mesh_width=target.mesh_width,
        wire_bytes_per_cycle=target.exchange.wire_bytes_per_cycle if target.mesh_width else 0.0,
        idle_watts=target.energy.idle_tile_watts * target.tiles,
    )


def _operator(origin: Origin, steps: list[Superstep]) -> Operator:
    """An operator that is one map in place is named so. Backward work keeps its name."""
    in_place = len(steps) == 1 and steps[0].is_in_place and not origin.type.endswith(("Grad", "GradSum", "Recompute"))
    return Operator(origin.name, origin.type + "Inplace" * in_place, origin.joined, origin.pass_name, origin.owner)


def _link_bytes(step: Superstep, members: int) -> int:
    """What the tiles of all copies of the program receive from other chips."""
    if (kernel := step.place.collective) and kernel.is_in_pieces:
        size_bytes = sum(variable.chip_bytes for variable in step.exchange.needs)
        return size_bytes * (kernel.members - 1) * members // kernel.members
    return step.exchange.wire_bytes * members


def _host_cycles(schedule: Schedule) -> tuple[int, int | None]:
    """Those of one transfer of all inputs and one of all outputs. Each replica has its own way to the host.

    Then, with I/O tiles, those for which compute stops: to hand over what their buffers hold, and for the rest.
    """
    host, placement = schedule.target.host, schedule.placement
    sizes_bytes = [
        sum(
            tensor.size * device_bytes(tensor.storage) * (placement.micro_batches if name in in_parts else 1)
            for name, tensor in tensors.items()
        )
        for tensors, in_parts in (
            (schedule.inputs, placement.split_inputs),
            (schedule.outputs, placement.joined_outputs),
        )
    ]
    seconds = sum(host.latency_seconds + size / host.bytes_per_second for size in sizes_bytes if size)
    cycles, io = math.ceil(seconds * schedule.target.clock_hz), placement.io
    if not io.tiles or not cycles:
        return cycles, None
    buffered_bytes = min(io.tiles * io.host_bytes * placement.micro_batches, sum(sizes_bytes))
    handing_cycles = buffered_bytes / io.tiles / schedule.target.exchange.send_bytes_per_cycle
    return cycles, min(math.ceil(handing_cycles + cycles * (1 - buffered_bytes / sum(sizes_bytes))), cycles)


def _notes(schedule: Schedule, origins: Iterable[Origin]) -> Iterator[str]:
    if idioms := Counter(origin.type for origin in origins if origin.joined):
        counts = ", ".join(f"{count:,} {kind}" for kind, count in idioms.items())
        yield f"Written-out nodes were joined into {counts}; --no-idioms leaves them apart."
    types = {variable.storage for variable in schedule.mappings}
    if wide := sorted(dtype.name for dtype in types if device_bytes(dtype) < dtype.itemsize):
        yield f"The chip has no 64-bit types: {' and '.join(wide)} values are kept exact and charged as 32-bit."
    if any(dtype.name == "bfloat16" for dtype in types):
        yield "The chip has no bfloat16: such values are rounded as bfloat16 and charged as float16."
    products = (step.vertices[0] for step in schedule.steps if step.vertices[0].kernel.axis_names)
    if not schedule.target.matrix.has_float8 and any(is_float8(each.inputs[0].storage) for each in products):
        yield "This chip cannot multiply FP8, so such products are charged as float16. The c600 can."
    if (parts := schedule.placement.micro_batches * schedule.placement.replicas) > 1:
        yield f"The batch runs in {parts:,} parts."
