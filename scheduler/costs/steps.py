"""The cycles of one superstep. Steps that are the same code on the same layouts are priced once."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from ipusim.dtypes import Array, Ints, device_bytes
from ipusim.kernels.elementwise import Map
from ipusim.kernels.vertices import Cycles, kernel_cycles
from ipusim.scheduler.schedule import Placement, Superstep
from ipusim.targets.target import Target

T = TypeVar("T")


class StepCost(NamedTuple):
    """The arrays have a figure for each tile."""

    sync_cycles: int
    exchange_cycles: Ints
    compute_cycles: Ints

    @property
    def total(self) -> int:
        """Each phase lasts as long as its slowest tile."""
        return self.sync_cycles + int(self.exchange_cycles.max() + self.compute_cycles.max())


def step_cost(step: Superstep, target: Target, placement: Placement) -> StepCost:
    rates = target.link if step.place.uses_link else target.exchange
    sync_cycles = math.ceil(rates.sync_cycles) if step.exchange.needs else 0
    return StepCost(sync_cycles, _exchange_cycles(step, target, placement), _compute_cycles(step, target))


def for_each_step(steps: Iterable[Superstep], figure: Callable[[Superstep], T]) -> list[T]:
    """A figure that follows from a step's code, which is worked out once for each code."""
    found: dict[int, T] = {}
    return [found[step.code] if step.code in found else found.setdefault(step.code, figure(step)) for step in steps]


def exchange_cycles(target: Target, received_bytes: Cycles, sent_bytes: Cycles | float = 0.0) -> Cycles:
    """With the sync, on a tile that moves so much within its chip."""
    rates, busy = target.exchange, _busy_cycles(target, received_bytes, sent_bytes)
    return np.where(busy, busy + (rates.sync_cycles + rates.latency_cycles + rates.setup_cycles), 0.0)


def _busy_cycles(target: Target, received_bytes: Array, sent_bytes: Array | float) -> Cycles:
    """A tile sends and receives at the same time."""
    rates = target.exchange
    busy: Cycles = np.maximum(sent_bytes / rates.send_bytes_per_cycle, received_bytes / rates.receive_bytes_per_cycle)
    return busy


def _exchange_cycles(step: Superstep, target: Target, placement: Placement) -> Ints:
    """Over a link, a tile is done when the link is."""
    exchange, place, link = step.exchange, step.place, target.link
    busy = _busy_cycles(target, exchange.received_bytes, exchange.sent_bytes)
    latency_cycles = target.exchange.latency_cycles
    if place.uses_link:
        carried_bytes = max(exchange.sent_bytes.sum(), exchange.received_bytes.sum())
        busy = np.where(busy, np.maximum(busy, carried_bytes / link.bytes_per_second * target.clock_hz), 0)
        # An all-reduce goes round the replicas, whose chips for the same nodes lie a replica apart.
        hops = placement.chips if place.sender is None else abs(place.chip - place.sender)
        legs = placement.replicas - 1 if place.sender is None else 1
        latency_cycles = legs * (link.latency_seconds + (hops - 1) * link.hop_seconds) * target.clock_hz
    return np.ceil(np.where(busy, busy + latency_cycles + target.exchange.setup_cycles, 0)).astype(np.int64)


def _compute_cycles(step: Superstep, target: Target) -> Ints:
    if step.place.only_receives:
        return np.zeros_like(step.exchange.received_bytes)
    busy = _local_copy_cycles(step, target) if step.lands_in_place else kernel_cycles(step.vertices, target)
    return np.ceil(np.where(busy, busy + target.tile.compute_set_cycles, 0)).astype(np.int64)


def _local_copy_cycles(step: Superstep, target: Target) -> Cycles:
    """A tile copies only what the exchange has not put in place."""
    kernel, storage = step.vertices[0].kernel, step.vertices[0].outputs[0].storage
    assert isinstance(kernel, Map)
    written_bytes = sum(each.work.elements(target) * device_bytes(each.outputs[0].storage) for each in step.vertices)
    return kernel.cycles_for(
        target, (storage,), storage, (written_bytes - step.exchange.received_bytes) // device_bytes(storage)
    )
