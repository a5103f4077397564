"""The cycle model: prices a schedule on its target."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ipusim.dtypes import FLOAT16, Ints, device_bytes
from ipusim.ir.operators import Origin
from ipusim.kernels.vertices import kernel_cycles
from ipusim.profiling.profile import Chip, Operator, Profile, Step
from ipusim.scheduler.costs.descriptions import describe_split
from ipusim.scheduler.costs.memory import MemoryModel
from ipusim.scheduler.costs.timeline import timed
from ipusim.scheduler.loop import depends_on_data, expected_trips
from ipusim.scheduler.schedule import Schedule, Superstep
from ipusim.targets import Target


def price(schedule: Schedule) -> Profile:
    """The profile that a run has or, where control flow depends on data, that an estimate assumes."""
    target, placement = schedule.target, schedule.placement
    places = defaultdict(list)
    for step in schedule.steps:
        for origin in dict(step.shares):
            places[origin].append(step)
    rows = {origin: row for row, origin in enumerate(places)}
    memory = MemoryModel(schedule)
    steps = tuple(
        Step(
            name=step.name,
            shares=tuple((rows[origin], weight) for origin, weight in step.shares),
            trips=1,
            sync_cycles=_sync_cycles(step, target),
            exchange_cycles=_exchange_cycles(step, schedule),
            compute_cycles=_compute_cycles(step, target),
            received_bytes=step.exchange.received_bytes,
            sent_bytes=step.exchange.sent_bytes,
            live_bytes=memory.live_bytes[number].reshape(-1),
            flops=sum(each.kernel.flops(each.work) for each in step.vertices),
            split=describe_split(step.vertices, target.tiles),
            chips=step.place.chips,
            link_bytes=_link_bytes(step, placement.replicas),
        )
        for number, step in enumerate(schedule.steps)
    )
    profile = Profile(
        chip=_chip(schedule),
        operators=tuple(_operator(origin, own) for origin, own in places.items()),
        steps=steps,
        memory=memory.summary(),
        host_cycles=_host_cycles(schedule),
        notes=tuple(_notes(schedule)),
        micro_batches=placement.micro_batches,
    )
    trips = expected_trips(schedule.program, lambda step: steps[step].cycles.total)
    for number, step in enumerate(schedule.steps):
        trips[number] *= 1 if step.place.stage is None else placement.micro_batches
    return timed(profile, schedule, trips, exact=not depends_on_data(schedule.program))


def step_cycles(schedule: Schedule) -> list[int]:
    """The cycles that each step is expected to take in all."""
    target = schedule.target
    once = [
        _sync_cycles(step, target) + int(_exchange_cycles(step, schedule).max() + _compute_cycles(step, target).max())
        for step in schedule.steps
    ]
    trips = expected_trips(schedule.program, once.__getitem__)
    return [cycles * trips[number] for number, cycles in enumerate(once)]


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
        ipus=schedule.placement.chips * schedule.placement.replicas,
        replicas=schedule.placement.replicas,
        link_bytes_per_second=target.link.bytes_per_second,
        clock_hz=target.clock_hz,
        peak_flops_per_second=2 * mode.inputs * mode.outputs / mode.cycles_per_row * tile_cycles_per_second,
        exchange_bytes_per_second=target.exchange.receive_bytes_per_cycle * tile_cycles_per_second,
    )


def _operator(origin: Origin, steps: list[Superstep]) -> Operator:
    """An operator that is one map in place is named so. Backward work keeps its name."""
    in_place = len(steps) == 1 and steps[0].is_in_place and not origin.type.endswith(("Grad", "GradSum", "Recompute"))
    return Operator(origin.name, origin.type + "Inplace" * in_place)


def _sync_cycles(step: Superstep, target: Target) -> int:
    rates = target.link if step.place.uses_link else target.exchange
    return math.ceil(rates.sync_cycles) if step.exchange.needs else 0


def _exchange_cycles(step: Superstep, schedule: Schedule) -> Ints:
    """A tile sends and receives at the same time. Over a link, it is done when the link is."""
    target, exchange, place = schedule.target, step.exchange, step.place
    rates, link = target.exchange, target.link
    busy = np.maximum(
        exchange.sent_bytes / rates.send_bytes_per_cycle, exchange.received_bytes / rates.receive_bytes_per_cycle
    )
    latency_cycles = rates.latency_cycles
    if place.uses_link:
        carried_bytes = max(exchange.sent_bytes.sum(), exchange.received_bytes.sum())
        busy = np.where(busy, np.maximum(busy, carried_bytes / link.bytes_per_second * target.clock_hz), 0)
        # An all-reduce goes round the replicas, whose chips for the same units lie a replica apart.
        hops = schedule.placement.chips if place.sender is None else abs(place.chip - place.sender)
        legs = schedule.placement.replicas - 1 if place.sender is None else 1
        latency_cycles = legs * (link.latency_seconds + (hops - 1) * link.hop_seconds) * target.clock_hz
    return np.ceil(np.where(busy, busy + latency_cycles + rates.setup_cycles, 0)).astype(np.int64)


def _compute_cycles(step: Superstep, target: Target) -> Ints:
    if step.place.only_receives:
        return np.zeros_like(step.exchange.received_bytes)
    busy = kernel_cycles(step.vertices, target)
    return np.ceil(np.where(busy, busy + target.tile.compute_set_cycles, 0)).astype(np.int64)


def _link_bytes(step: Superstep, replicas: int) -> int:
    if not step.place.uses_link:
        return 0
    size_bytes = sum(variable.chip_bytes for variable in step.exchange.needs)
    return size_bytes * (replicas - 1 if step.place.collective else replicas)


def _host_cycles(schedule: Schedule) -> int:
    """One transfer of all inputs, and one of all outputs. Each replica has its own way to the host."""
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
    return math.ceil(seconds * schedule.target.clock_hz)


def _notes(schedule: Schedule) -> Iterator[str]:
    if wide := sorted({v.storage.name for v in schedule.mappings if device_bytes(v.storage) < v.storage.itemsize}):
        yield f"The chip has no 64-bit types: {' and '.join(wide)} values are kept exact and charged as 32-bit."
    if (parts := schedule.placement.micro_batches * schedule.placement.replicas) > 1:
        yield f"The batch runs in {parts:,} parts; an operator that mixes samples sees only those of its own."
