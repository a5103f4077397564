"""A brute-force router. It finds each transfer's way by search, and adds up what all wires carry at each moment."""

import itertools
from collections import Counter, defaultdict

import numpy as np


def neighbours(link, chip):
    """The wires that leave a chip, each with the chip that it leads to, in the order in which a route prefers them."""
    rack, place = divmod(chip, link.rack_chips)
    shared = chip - place % link.gateway_chips
    for step in (link.rack_chips, -link.rack_chips):
        if chip + step >= 0:
            yield ("gateway", shared, shared + step), chip + step
    others = (place + 1, place - 1) if link.topology == "line" else (place + 2, place - 2, place ^ 1)
    for other in (rack * link.rack_chips + other for other in others if 0 <= other < link.rack_chips):
        yield ("link", chip, other), other


def way(link, source, destination):
    ways, pending = {source: []}, [source]
    for chip in pending:
        if chip == destination:
            return ways[chip]
        for wire, other in neighbours(link, chip):
            if other not in ways:
                ways[other] = [*ways[chip], wire]
                pending.append(other)
    raise AssertionError("there is no way")


def transfers(chip, step):
    """Pairs of chips, counted through the whole machine."""
    numbers = np.arange(chip.ipus).reshape(chip.replicas, chip.shown_ipus, chip.tensor_parallel)
    if not step.group:
        return list(zip(*(numbers[:, end].reshape(-1).tolist() for end in step.chips), strict=True))
    rings = numbers[:, step.chips[0]].T if step.group == "replicas" else numbers[:, step.chips[0]]
    return [pair for ring in rings.tolist() for pair in itertools.pairwise([*ring, ring[0]])]


def loads(chip, link, step):
    """The bytes of one trip, for each wire and each chip's memory channel."""
    found = Counter({("channel", step.chips[0]): step.offchip_bytes})
    for source, destination in transfers(chip, step) if step.link_bytes else ():
        found.update(dict.fromkeys(way(link, source, destination), step.link_bytes / chip.copies))
    return +found


def check_rates(profile, target):
    """Nothing is ever over its rate, and the profile's wires carry at least what the tiles are delivered."""
    rates = {"link": target.link.bytes_per_second, "gateway": target.link.gateway_bytes_per_second}
    rates["channel"] = target.offchip.bytes_per_second
    by_step = [loads(profile.chip, target.link, step) for step in profile.steps]
    changes, totals = defaultdict(Counter), Counter()
    for event in profile.events():
        phases = profile.steps[event.step].trip_cycles
        start = event.start_cycle + event.trips * phases.sync
        for wire, size_bytes in by_step[event.step].items():
            rate = size_bytes / phases.exchange * target.clock_hz
            changes[wire].update({start: rate, start + event.trips * phases.exchange: -rate})
            totals[wire] += size_bytes * event.trips
    for wire, own in changes.items():
        assert max(itertools.accumulate(own[cycle] for cycle in sorted(own))) <= rates[wire[0]] * (1 + 1e-9), wire
    listed = Counter()
    for wire in profile.wires:
        listed[wire.sender, wire.receiver] += wire.size_bytes
    routed = Counter()
    for (_, *ends), size_bytes in totals.items():
        routed[tuple(ends)] += size_bytes * (len(ends) == 2)
    assert set(listed) == set(+routed)
    has_rings = any(step.group for step in profile.steps)  # A ring's legs are priced as its longest.
    assert all(
        size >= routed[ends] * (1 - 1e-9) if has_rings else size == routed[ends] for ends, size in listed.items()
    )
