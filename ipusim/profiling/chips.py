"""What each chip of a profile does and holds, and what passes between them."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ipusim.profiling.profile import Chip, Profile
from ipusim.profiling.words import counted, metric, share, size


class ChipLoad(NamedTuple):
    #: Positions in `Profile.operators`, in the order in which they first run.
    operators: tuple[int, ...]
    busy_cycles: int
    max_tile_bytes: int
    resident_bytes: int
    #: An operator of its first and of its last node in the forward pass, which are what pins place; or none.
    ends: tuple[int, ...]
    #: Of its resident bytes. None if the profile is too old to say.
    weight_bytes: int | None


class LinkLoad(NamedTuple):
    """Traffic from one chip to another, in all copies of the program. With no receiver, it is within a group."""

    sender: int
    receiver: int | None
    size_bytes: int
    cycles: int
    group: str = ""

    @property
    def name(self) -> str:
        others = "its tensor-parallel peers" if self.group == "tensor_parallel" else "its replicas"
        return f"chip {self.sender} to {others if self.receiver is None else f'chip {self.receiver}'}"


def chip_loads(profile: Profile) -> list[ChipLoad]:
    """For each chip that the profile shows."""
    count, memory = profile.chip.shown_ipus, profile.memory
    rows: list[dict[int, None]] = [{} for _ in range(count)]
    for step in profile.steps:
        if not step.link_bytes and not step.is_transfer:
            for chip in step.chips:
                rows[chip].update(dict.fromkeys(row for row, _ in step.shares))
    peaks = memory.peak_bytes.reshape(count, -1).max(axis=1).tolist()
    resident = memory.resident_bytes.reshape(count, -1).sum(axis=1).tolist()
    ends = (_ends(profile, own) for own in rows)
    held = (each.resident_bytes for each in memory.roles if each.role == "weights")
    weights = next(held, 0 * memory.resident_bytes).reshape(count, -1).sum(axis=1).tolist()
    known = weights if memory.roles else [None] * count
    return list(map(ChipLoad, map(tuple, rows), profile.busy_cycles(), peaks, resident, ends, known))


def _ends(profile: Profile, rows: Iterable[int]) -> tuple[int, ...]:
    nodes: dict[str, int] = {}
    for row in rows:
        if (operator := profile.operators[row]).pass_name in ("forward", ""):
            nodes.setdefault(operator.node, row)
    firsts = list(nodes.values())
    return (*firsts[:1], *firsts[-1:])


def link_loads(profile: Profile) -> list[LinkLoad]:
    sizes, cycles = Counter[tuple[tuple[int, ...], str]](), Counter[tuple[tuple[int, ...], str]]()
    for step in profile.steps:
        if step.link_bytes:
            sizes[step.chips, step.group] += step.link_bytes * step.trips
            cycles[step.chips, step.group] += step.trip_cycles.total * step.trips
    return [
        LinkLoad(ends[0], ends[1] if ends[1:] else None, sizes[ends, group], cycles[ends, group], group)
        for ends, group in sorted(sizes)
    ]


def describe_busiest_wire(profile: Profile) -> str:
    """Empty if nothing crosses a wire. Its ends count through the chips of all copies of the program."""
    if not (wire := max(profile.wires, key=lambda wire: wire.seconds, default=None)):
        return ""
    busy = share(wire.seconds, profile.cycles.total / profile.chip.clock_hz)
    return (
        f"from IPU {wire.sender} to IPU {wire.receiver}; it carries {size(wire.size_bytes)} "
        f"at {metric(wire.bytes_per_second, 'B/s')}, which takes {busy} of the time"
    )


def describe_offchip(profile: Profile) -> str:
    """Empty if nothing is there."""
    chip, moved = profile.chip, Counter[int]()
    if not any(profile.memory.offchip_bytes):
        return ""
    for step in profile.steps:
        moved[step.chips[0]] += step.offchip_bytes * step.trips
    busy = share(max(moved.values(), default=0) / chip.offchip_bytes_per_second, profile.cycles.total / chip.clock_hz)
    return (
        f"holds {size(chip.copies * sum(profile.memory.offchip_bytes))} of {size(chip.ipus * chip.offchip_bytes)}; "
        f"a run moves {size(chip.copies * moved.total())}, which takes the busiest channel {busy} of the time"
    )


def limiting_side(profile: Profile) -> str:
    return "host" if profile.host_cycles > profile.cycles.total else "IPU"


def describe_machine(chip: Chip) -> str:
    tiles = f"{counted(chip.tiles, 'tile')} at {metric(chip.clock_hz, 'Hz')}"
    tiles += f" ({chip.io_tiles:,} for I/O)" * bool(chip.io_tiles)
    if chip.ipus == 1:
        return f"{chip.name}, {tiles}"
    groups = f", in tensor-parallel groups of {chip.tensor_parallel}" * (chip.tensor_parallel > 1)
    replicas = f", as {chip.replicas} replicas" if chip.replicas > 1 else ""
    return f"{chip.ipus} × {chip.name}, each with {tiles}{groups}{replicas}"


def describe_changes(chip: Chip) -> str:
    """Empty for a built-in target, also with another number of tiles, which `describe_machine` says."""

    def text(value: float | str) -> str:
        return value if isinstance(value, str) else f"{value:,.12g}"

    changes = [
        f"{each.key} = {text(each.value)} (not {text(each.base_value)})" for each in chip.changes if each.key != "tiles"
    ]
    return f"{chip.base} with {'; '.join(changes)}" if changes else ""


def name_tile(chip: Chip, tile: int) -> str:
    """`tile` counts through a replica's chips."""
    return f"tile {tile}" if chip.shown_ipus == 1 else f"tile {tile % chip.tiles} of chip {tile // chip.tiles}"
