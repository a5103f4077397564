"""The cycle model: prices a schedule on its target."""

import math
from collections import Counter, defaultdict

import numpy as np

from ipusim.dtypes import FLOAT16, Ints, device_bytes
from ipusim.graph.compute_set import Origin
from ipusim.kernels.vertices import kernel_cycles
from ipusim.profiling.profile import Chip, Operator, Profile, Step
from ipusim.scheduler.loop import depends_on_data, expected_trips
from ipusim.scheduler.memory import live_bytes, memory_use
from ipusim.scheduler.schedule import Exchange, Schedule, Superstep
from ipusim.scheduler.splits import describe_split
from ipusim.targets import Target


def price(schedule: Schedule) -> Profile:
    """The profile that a run has or, where control flow depends on data, that an estimate assumes."""
    target = schedule.target
    places = defaultdict(list)
    for step in schedule.steps:
        for origin in dict(step.shares):
            places[origin].append(step)
    rows = {origin: row for row, origin in enumerate(places)}
    live = list(live_bytes(schedule))
    steps = tuple(
        Step(
            name=step.name,
            shares=tuple((rows[origin], weight) for origin, weight in step.shares),
            trips=1,
            sync_cycles=math.ceil(target.exchange.sync_cycles) if step.exchange.needs else 0,
            exchange_cycles=_exchange_cycles(step.exchange, target),
            compute_cycles=_compute_cycles(step, target),
            received_bytes=step.exchange.received_bytes,
            sent_bytes=step.exchange.sent_bytes,
            live_bytes=live[number + 1],
            flops=sum(each.kernel.flops(each.work) for each in step.vertices),
            split=describe_split(step.vertices, target.tiles),
        )
        for number, step in enumerate(schedule.steps)
    )
    profile = Profile(
        chip=_chip(schedule),
        operators=tuple(_operator(origin, own) for origin, own in places.items()),
        steps=steps,
        memory=memory_use(schedule, live),
        host_cycles=_host_cycles(schedule),
        notes=_notes(schedule),
    )
    trips = expected_trips(schedule.program, lambda step: steps[step].cycles.total)
    return profile.with_trips(trips, exact=not depends_on_data(schedule.program))


def _chip(schedule: Schedule) -> Chip:
    target, flops = schedule.target, Counter({schedule.target.matrix.float32: 0})
    for each in (each for step in schedule.steps for each in step.vertices if each.inputs):
        mode = target.matrix.float32
        if each.inputs[0].storage.itemsize <= FLOAT16.itemsize:
            has_half_partials = each.kernel.axis_names and each.outputs[0].storage == FLOAT16
            mode = target.matrix.float16_half_partials if has_half_partials else target.matrix.float16
        flops[mode] += each.kernel.flops(each.work)
    ((mode, _),) = flops.most_common(1)
    tile_cycles_per_second = target.tiles * target.clock_hz
    return Chip(
        name=target.name,
        tiles=target.tiles,
        ipus=1,
        clock_hz=target.clock_hz,
        peak_flops_per_second=2 * mode.inputs * mode.outputs / mode.cycles_per_row * tile_cycles_per_second,
        exchange_bytes_per_second=target.exchange.receive_bytes_per_cycle * tile_cycles_per_second,
    )


def _operator(origin: Origin, steps: list[Superstep]) -> Operator:
    """An operator that is one map in place is named so. Backward work keeps its name."""
    in_place = len(steps) == 1 and steps[0].is_in_place and not origin.type.endswith(("Grad", "GradSum"))
    return Operator(origin.name, origin.type + "Inplace" * in_place)


def _exchange_cycles(exchange: Exchange, target: Target) -> Ints:
    """A tile sends and receives at the same time."""
    rates = target.exchange
    busy = np.maximum(
        exchange.sent_bytes / rates.send_bytes_per_cycle, exchange.received_bytes / rates.receive_bytes_per_cycle
    )
    return np.ceil(np.where(busy, busy + rates.latency_cycles + rates.setup_cycles, 0)).astype(np.int64)


def _compute_cycles(step: Superstep, target: Target) -> Ints:
    busy = kernel_cycles(step.vertices, target)
    return np.ceil(np.where(busy, busy + target.tile.compute_set_cycles, 0)).astype(np.int64)


def _host_cycles(schedule: Schedule) -> int:
    """One transfer of all inputs, and one of all outputs."""
    host = schedule.target.host
    sizes_bytes = [
        sum(tensor.size * device_bytes(tensor.storage) for tensor in tensors.values())
        for tensors in (schedule.inputs, schedule.outputs)
    ]
    seconds = sum(host.latency_seconds + size / host.bytes_per_second for size in sizes_bytes if size)
    return math.ceil(seconds * schedule.target.clock_hz)


def _notes(schedule: Schedule) -> tuple[str, ...]:
    wide = sorted({v.storage.name for v in schedule.mappings if device_bytes(v.storage) < v.storage.itemsize})
    if not wide:
        return ()
    return (f"The chip has no 64-bit types: {' and '.join(wide)} values are kept exact and charged as 32-bit.",)
