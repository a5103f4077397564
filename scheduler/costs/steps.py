"""The cycles of one superstep. Steps that are the same code on the same layouts are priced once."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from ipusim.dtypes import Array, Ints, bytes_of, device_bytes
from ipusim.graph.mappings import tile_counts
from ipusim.kernels.elementwise import Map, transposing_cycles
from ipusim.kernels.host_read import HostRead
from ipusim.kernels.vertices import Cycles, kernel_cycles, phase_cycles
from ipusim.scheduler.costs.flows import Flow, expected_traffic
from ipusim.scheduler.costs.wires import traffic_of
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
    has_sync = (step.exchange.needs or step.exchange.offchip_bytes) and not step.place.is_background
    moving = _exchange_cycles(step, target, placement) + _offchip_cycles(step, target)
    waiting = sum(v.kernel.waiting_cycles(target, v.work) for v in step.vertices if isinstance(v.kernel, HostRead))
    return StepCost(math.ceil(rates.sync_cycles * bool(has_sync) + waiting), moving, _compute_cycles(step, target))


def for_each_step(steps: Iterable[Superstep], figure: Callable[[Superstep], T]) -> list[T]:
    """A figure that follows from a step's code, which is worked out once for each code."""
    found: dict[int, T] = {}
    return [found[step.code] if step.code in found else found.setdefault(step.code, figure(step)) for step in steps]


def exchange_cycles(
    target: Target, received_bytes: Cycles, sent_bytes: Cycles | float, flows: Iterable[Flow]
) -> Cycles:
    """With the sync, on a tile that moves so much within its chip. Only a mesh looks at the `flows`."""
    rates, busy = target.exchange, _busy_cycles(target, received_bytes, sent_bytes)
    if target.mesh_width:
        busy = _over_mesh(target, busy, *expected_traffic(flows, target.mesh_width))
    return np.where(busy, busy + (rates.sync_cycles + rates.latency_cycles + rates.setup_cycles), 0.0)


def _busy_cycles(target: Target, received_bytes: Array, sent_bytes: Array | float) -> Cycles:
    """A tile sends and receives at the same time."""
    rates = target.exchange
    busy: Cycles = np.maximum(sent_bytes / rates.send_bytes_per_cycle, received_bytes / rates.receive_bytes_per_cycle)
    return busy


def _over_mesh(target: Target, busy: Cycles, wire_bytes: Array, hops: Array) -> Cycles:
    rates = target.exchange
    return np.where(busy, np.maximum(busy, wire_bytes / rates.wire_bytes_per_cycle) + hops * rates.hop_cycles, 0.0)


def _exchange_cycles(step: Superstep, target: Target, placement: Placement) -> Ints:
    """Over links or a mesh, a tile is done when the busiest wire is."""
    exchange = step.exchange
    busy = _busy_cycles(target, exchange.received_bytes, exchange.sent_bytes)
    latency_cycles = target.exchange.latency_cycles
    if mesh := exchange.mesh:
        busy = _over_mesh(target, busy, mesh.loads.max(), mesh.hops)
    if step.place.uses_link:
        traffic = traffic_of(target.link, placement.machine, step.place)
        busy = np.where(busy, np.maximum(busy, exchange.wire_bytes * traffic.seconds_per_byte * target.clock_hz), 0)
        latency_cycles = traffic.latency_seconds * target.clock_hz
    return np.ceil(np.where(busy, busy + latency_cycles + target.exchange.setup_cycles, 0)).astype(np.int64)


def _offchip_cycles(step: Superstep, target: Target) -> Ints | int:
    """The tiles share one channel, and none takes more than the exchange can deliver to it."""
    if not (size_bytes := step.exchange.offchip_bytes):
        return 0
    work = np.sum([tile_counts(each.boxes, target.tiles) for each in step.vertices], axis=0)
    own = size_bytes * (work / work.sum()) / target.exchange.receive_bytes_per_cycle
    busy = np.maximum(own, size_bytes / target.offchip.bytes_per_second * target.clock_hz)
    return np.ceil(np.where(work, busy + target.offchip.latency_seconds * target.clock_hz, 0)).astype(np.int64)


def _compute_cycles(step: Superstep, target: Target) -> Ints:
    if step.only_transfers:
        return np.zeros_like(step.exchange.received_bytes)
    is_copy = step.lands_in_place and not step.place.collective
    busy = _local_copy_cycles(step, target) if is_copy else kernel_cycles(step.vertices, target)
    return phase_cycles(target, busy)


def _local_copy_cycles(step: Superstep, target: Target) -> Cycles:
    """A tile copies only what the exchange has not put in place. The exchange does not transpose."""
    kernel, storage = step.vertices[0].kernel, step.vertices[0].outputs[0].storage
    assert isinstance(kernel, Map)
    written_bytes = sum(bytes_of(each.work.elements(target), each.outputs[0].storage) for each in step.vertices)
    copying = kernel.cycles_for(
        target, (storage,), storage, (written_bytes - step.exchange.received_bytes) // device_bytes(storage)
    )
    return copying + sum(transposing_cycles(target, each.work) for each in step.vertices)
