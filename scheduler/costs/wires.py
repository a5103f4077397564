"""The links' topology: which wires a step's transfers cross, in all replicas at once."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ipusim.graph.tile_graph import Place
from ipusim.layout.memo import memo
from ipusim.layout.shares import Group
from ipusim.scheduler.schedule import Chips
from ipusim.targets.target import Link


class Wire(NamedTuple):
    """One direction of a link. A gateway's wire is named after the first of the chips that share it."""

    sender: int
    receiver: int
    is_gateway: bool = False

    def bytes_per_second(self, link: Link) -> float:
        return link.gateway_bytes_per_second if self.is_gateway else link.bytes_per_second


class Traffic(NamedTuple):
    #: How many of the transfers, which are all of one size, cross each wire.
    crossings: Mapping[Wire, int]
    #: On the wire that is the busiest for its rate, for each byte of one transfer.
    seconds_per_byte: float
    latency_seconds: float


def traffic_of(link: Link, chips: Chips, place: Place) -> Traffic:
    return _traffic(link, chips, place.chips, place.collective.group if place.collective else None)


@memo
def _traffic(link: Link, chips: Chips, ends: tuple[int, ...], group: Group | None) -> Traffic:
    """A collective goes one way round a ring of its group's chips, in as many legs as there are others."""
    crossings, latency_seconds = Counter[Wire](), 0.0
    for members in chips.groups(group) if group else ([member] for member in chips.members):
        stops = [chips.number(end, member) for member in members for end in ends]
        routes = [list(route(link, *leg)) for leg in itertools.pairwise(stops + stops[:1] if group else stops)]
        crossings.update(wire for wires in routes for wire in wires)
        latencies = [_latency_seconds(link, wires) for wires in routes]
        latency_seconds = max(latency_seconds, sum(latencies) - (min(latencies) if group else 0))
    slowest = max(count / wire.bytes_per_second(link) for wire, count in crossings.items())
    return Traffic(crossings, slowest, latency_seconds)


def route(link: Link, source: int, destination: int) -> Iterator[Wire]:
    """From rack to rack first; then along the line or the ladder's rail; and last across the rung."""
    while racks := destination // link.rack_chips - source // link.rack_chips:
        step, first = link.rack_chips * (1 if racks > 0 else -1), source - source % link.rack_chips % link.gateway_chips
        yield Wire(first, first + step, is_gateway=True)
        source += step
    width, offset = 2 if link.topology == "ladder" else 1, source - source % link.rack_chips
    while source != destination:
        rungs = (destination - offset) // width - (source - offset) // width
        step = width * (1 if rungs > 0 else -1) if rungs else destination - source
        yield Wire(source, source + step)
        source += step


def _latency_seconds(link: Link, wires: list[Wire]) -> float:
    gateways = sum(wire.is_gateway for wire in wires)
    return link.latency_seconds + (len(wires) - 1) * link.hop_seconds + gateways * link.gateway_seconds
