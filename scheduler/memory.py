"""The memory model: the bytes on each tile at each step."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ipusim.dtypes import Array, Ints, device_bytes
from ipusim.layout.boxes import Boxes
from ipusim.layout.memo import memo
from ipusim.layout.views import Variable
from ipusim.profiling.profile import Lifetime, LiveTensor, Memory
from ipusim.scheduler.schedule import Schedule

_count = memo(Boxes.count)


def _tile_bytes(schedule: Schedule, variable: Variable) -> Ints:
    return _count(schedule.mappings[variable], schedule.target.tiles) * device_bytes(variable.storage)


def _resident_bytes(schedule: Schedule) -> Ints:
    return sum((_tile_bytes(schedule, v) for v in schedule.resident), np.zeros(schedule.target.tiles, np.int64))


def code_bytes(schedule: Schedule) -> Ints:
    """An estimate of each tile's code and vertex state.

    Steps that use the same kind of vertex share its code, and an operator's repeated steps are a loop over one.
    """
    sizes, tiles = schedule.target.code, schedule.target.tiles
    total = np.full(tiles, sizes.base_bytes)
    users: dict[object, Array] = defaultdict(lambda: np.zeros(tiles, bool))
    distinct = {(step.origin, step.name, step.vertices[0].kernel): step for step in schedule.steps}
    for step in distinct.values():
        total += sizes.exchange_bytes * (step.exchange.received_bytes + step.exchange.sent_bytes > 0)
        for each in step.vertices:
            is_busy = _count(each.boxes, tiles) > 0
            total += sizes.vertex_bytes * is_busy
            users[each.kernel.code, each.outputs[0].storage] |= is_busy
    total += sizes.kernel_bytes * sum(users.values())
    return total.round().astype(np.int64)


def live_bytes(schedule: Schedule) -> Iterator[Ints]:
    """For the host's writing, each step and the host's reading: live variables, and what the exchange delivers."""
    starting, ending = defaultdict(list), defaultdict(list)
    for variable, (first, last) in schedule.lifetimes.items():
        starting[first].append(variable)
        ending[last].append(variable)
    live = _resident_bytes(schedule)
    for step in range(-1, len(schedule.steps) + 1):
        for variable in starting[step]:
            live += _tile_bytes(schedule, variable)
        yield live + (schedule.steps[step].exchange.received_bytes if 0 <= step < len(schedule.steps) else 0)
        for variable in ending[step]:
            live -= _tile_bytes(schedule, variable)


def memory_use(schedule: Schedule, live: list[Ints]) -> Memory:
    """Sums up `live_bytes`."""
    peak_bytes = np.zeros(schedule.target.tiles, np.int64)
    for moment in live:
        np.maximum(peak_bytes, moment, out=peak_bytes)
    code = code_bytes(schedule)
    tile = int((peak_bytes + code).argmax())
    # A step says more about the cause than the host's writing does, so it wins a tie.
    step = next((step for step, moment in enumerate(live[1:]) if moment[tile] == peak_bytes[tile]), -1)
    is_step = 0 <= step < len(schedule.steps)
    temporary = [variable for variable, (first, last) in schedule.lifetimes.items() if first <= step <= last]
    inputs, sizes = set(schedule.inputs.values()), Counter[tuple[str, str]]()
    for kind, variables in (("resident", schedule.resident), ("temporary", temporary)):
        for variable in variables:
            sizes[variable.name, "input" if variable in inputs else kind] += int(_tile_bytes(schedule, variable)[tile])
    held = [LiveTensor(name, kind, size) for (name, kind), size in sizes.items()]
    held.append(LiveTensor("code and vertex state", "code", int(code[tile])))
    if is_step:
        held.append(LiveTensor("received data", "exchange", int(schedule.steps[step].exchange.received_bytes[tile])))
    return Memory(
        capacity_bytes=schedule.target.tile_memory_bytes,
        peak_bytes=peak_bytes + code,
        code_bytes=code,
        resident_bytes=_resident_bytes(schedule),
        fullest_tile=tile,
        fullest_step=step if is_step else None,
        fullest_tensors=tuple(sorted((item for item in held if item.size_bytes), key=lambda item: -item.size_bytes)),
        lifetimes=tuple(_lifetimes(schedule, tile)),
    )


def _lifetimes(schedule: Schedule, tile: int) -> Iterator[Lifetime]:
    inputs = set(schedule.inputs.values())
    for variable in schedule.mappings:
        kind = "resident" if variable not in schedule.lifetimes else "input" if variable in inputs else "temporary"
        first, last = schedule.lifetimes.get(variable, (-1, len(schedule.steps)))
        sizes = _tile_bytes(schedule, variable)
        yield Lifetime(variable.name, kind, 0, first, last, int(sizes.sum()), int(sizes[tile]))
