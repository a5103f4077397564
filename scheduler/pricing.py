"""The cycle model: prices a schedule on its target."""

import math
from collections.abc import Mapping

import numpy as np

from ipusim.dtypes import Ints, device_bytes
from ipusim.kernels.vertices import Cycles, Kernel, Work
from ipusim.layout.memo import memo
from ipusim.profiling.profile import Chip, Operator, Profile, Step
from ipusim.scheduler.memory import live_bytes, memory_use
from ipusim.scheduler.schedule import Exchange, Schedule, Superstep
from ipusim.targets import Target


def price(schedule: Schedule, trips: Mapping[int, int]) -> Profile:
    """The profile of a run in which each step runs so many times."""
    target = schedule.target
    origins = {origin: row for row, origin in enumerate(dict.fromkeys(step.origin for step in schedule.steps))}
    live = list(live_bytes(schedule))
    steps = tuple(
        Step(
            name=step.name,
            operator=origins[step.origin],
            trips=trips.get(number, 0),
            sync_cycles=math.ceil(target.exchange.sync_cycles) if step.exchange.needs else 0,
            exchange_cycles=_exchange_cycles(step.exchange, target),
            compute_cycles=_compute_cycles(step, target),
            received_bytes=step.exchange.received_bytes,
            sent_bytes=step.exchange.sent_bytes,
            live_bytes=live[number + 1],
            flops=sum(each.kernel.flops(each.work) for each in step.vertices),
        )
        for number, step in enumerate(schedule.steps)
    )
    return Profile(
        chip=Chip(target.name, target.tiles, 1, target.clock_hz),
        operators=tuple(Operator(origin.name, origin.type) for origin in origins),
        steps=steps,
        memory=memory_use(schedule, live),
        host_cycles=_host_cycles(schedule),
        notes=_notes(schedule),
    )


def _exchange_cycles(exchange: Exchange, target: Target) -> Ints:
    """A tile sends and receives at the same time."""
    rates = target.exchange
    busy = np.maximum(
        exchange.sent_bytes / rates.send_bytes_per_cycle, exchange.received_bytes / rates.receive_bytes_per_cycle
    )
    return np.ceil(np.where(busy, busy + rates.latency_cycles, 0)).astype(np.int64)


@memo
def _kernel_cycles(kernel: Kernel, target: Target, work: Work) -> Cycles:
    return kernel.cycles(target, work)


def _compute_cycles(step: Superstep, target: Target) -> Ints:
    busy = sum(_kernel_cycles(each.kernel, target, each.work) for each in step.vertices)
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
