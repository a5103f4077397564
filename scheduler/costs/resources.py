"""What each step occupies: the tiles of its chips, their I/O tiles and memory channel, and wires between chips."""

from collections import defaultdict

from ipusim.graph.tile_graph import Place
from ipusim.scheduler.costs.wires import Wire, traffic_of
from ipusim.scheduler.schedule import Schedule, Superstep


def occupied(schedule: Schedule) -> list[tuple[int, ...]]:
    """For each step, the numbers of its resources. The chips come first, and then each one's way off the chip.

    A resource has a number only if some steps could contend for it while their chips are free.
    """
    chips, io_tiles, wires = schedule.placement.chips, schedule.placement.io.tiles, _shared_wires(schedule)

    def of(step: Superstep) -> tuple[int, ...]:
        own, exchange = step.place.chips, step.exchange
        found = [*([] if step.place.is_background else own), *wires.get(_ends(step.place), ())]
        if io_tiles:
            moved_bytes = (exchange.received_bytes + exchange.sent_bytes).reshape(len(own), -1)[:, -io_tiles:]
            found += [chips + chip for chip in own] if exchange.offchip_bytes or moved_bytes.any() else []
        return tuple(found)

    return list(map(of, schedule.steps))


def _ends(place: Place) -> object:
    """Equal for the steps that use the same wires."""
    return place.chips, place.collective and place.collective.group


def _shared_wires(schedule: Schedule) -> dict[object, list[int]]:
    """Wires that the same steps use are one resource."""
    places = {_ends(step.place): step.place for step in schedule.steps if step.place.uses_link}
    users: dict[Wire, list[object]] = defaultdict(list)
    for ends, place in places.items():
        for wire in traffic_of(schedule.target.link, schedule.placement.machine, place).crossings:
            users[wire].append(ends)
    kinds = dict.fromkeys(map(tuple, users.values()))
    contended = (kind for kind in kinds if not set.intersection(*(set(places[ends].chips) for ends in kind)))
    found = defaultdict(list)
    for number, kind in enumerate(contended, 2 * schedule.placement.chips):
        for ends in kind:
            found[ends].append(number)
    return found
