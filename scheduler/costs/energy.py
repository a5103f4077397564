"""The energy of one superstep, from what it computes and moves."""

import math

from ipusim.dtypes import Ints, bytes_of
from ipusim.kernels.matrix import flop_picojoules
from ipusim.profiling.profile import Energy
from ipusim.scheduler.costs.wires import traffic_of
from ipusim.scheduler.schedule import Placement, Superstep
from ipusim.targets.target import Target

_PICO = 1e-12


def step_energy(step: Superstep, compute_cycles: Ints, target: Target, placement: Placement) -> Energy:
    """For one trip, on all the chips that run it."""
    rates, exchange, busy_cycles = target.energy, step.exchange, int(compute_cycles.sum())
    joules = _PICO * placement.replicas * placement.tensor_parallel
    # A lookup or an update has a whole table for an operand, and touches only what it has the cycles for.
    touched_bytes = min(_operand_bytes(step), busy_cycles * target.matrix.load_bytes_per_cycle)
    received_bytes = int(exchange.received_bytes.sum())
    moved_bytes = received_bytes + int(exchange.sent_bytes.sum()) + exchange.offchip_bytes
    crossings = traffic_of(target.link, placement.machine, step.place).crossings if step.place.uses_link else {}
    if exchange.mesh:
        exchanging = int(exchange.mesh.loads.sum()) * rates.hop_byte_picojoules
    else:
        exchanging = received_bytes * rates.exchange_byte_picojoules * (not step.place.uses_link)
    return Energy(
        # A product too thin for the matrix unit costs what its workers' cycles do, as all other vertices.
        arithmetic=joules * max(_product_picojoules(step, target), busy_cycles * rates.cycle_picojoules),
        memory=joules * (touched_bytes + moved_bytes) * rates.memory_byte_picojoules,
        exchange=joules * exchanging,
        links=_PICO * exchange.wire_bytes * sum(crossings.values()) * rates.link_byte_picojoules,
        offchip=joules * exchange.offchip_bytes * rates.offchip_byte_picojoules,
    )


def _product_picojoules(step: Superstep, target: Target) -> float:
    return math.fsum(
        each.kernel.flops(each.work) * flop_picojoules(target, each.inputs[0].storage, each.outputs[0].storage)
        for each in step.vertices
        if each.kernel.axis_names
    )


def _operand_bytes(step: Superstep) -> int:
    """Each tile reads its operands once and writes its results once. A FLOP's energy includes any further passes."""
    return sum(
        bytes_of(int(boxes.volumes.sum()), view.storage)
        for each in step.vertices
        for view, boxes in (*each.reads(each.boxes), *each.writes())
    )
