"""The profile of a run or an estimate: cycles and bytes for each step and tile."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ipusim.dtypes import Ints


@dataclass(frozen=True)
class Chip:
    name: str
    tiles: int
    ipus: int
    clock_hz: float


@dataclass(frozen=True)
class Operator:
    name: str
    type: str


class Phases(NamedTuple):
    """Cycles, by the phase of the superstep."""

    compute: int
    exchange: int
    sync: int

    @property
    def total(self) -> int:
        return self.compute + self.exchange + self.sync


@dataclass(frozen=True, eq=False)
class Step:
    """A superstep, which runs `trips` times. The other figures are for one trip, and the arrays have one for each tile.

    `shares` divides its cycles among positions in `Profile.operators`, by weight. A fused step has several.
    """

    name: str
    shares: tuple[tuple[int, float], ...]
    trips: int
    sync_cycles: int
    exchange_cycles: Ints
    compute_cycles: Ints
    received_bytes: Ints
    sent_bytes: Ints
    live_bytes: Ints
    flops: int

    @property
    def operator(self) -> int:
        """The operator that the step finishes."""
        return self.shares[-1][0]

    @cached_property
    def cycles(self) -> Phases:
        """Over all trips. Each phase lasts as long as its slowest tile."""
        one_trip = int(self.compute_cycles.max()), int(self.exchange_cycles.max()), self.sync_cycles
        return Phases(*(cycles * self.trips for cycles in one_trip))


@dataclass(frozen=True)
class LiveTensor:
    """A tile's share of something. `kind` is "resident", "input", "temporary", "exchange" or "code"."""

    name: str
    kind: str
    size_bytes: int


@dataclass(frozen=True, eq=False)
class Memory:
    """The arrays have a figure for each tile. `fullest_step` is None if the peak is while the host writes or reads."""

    capacity_bytes: int
    peak_bytes: Ints
    resident_bytes: Ints
    code_bytes: Ints
    fullest_tile: int
    fullest_step: int | None
    #: What the fullest tile holds at its peak, largest first.
    fullest_tensors: tuple[LiveTensor, ...]

    @property
    def max_tile_bytes(self) -> int:
        return int(self.peak_bytes[self.fullest_tile])

    @property
    def fits(self) -> bool:
        return self.max_tile_bytes <= self.capacity_bytes


@dataclass(frozen=True, eq=False)
class Profile:
    chip: Chip
    operators: tuple[Operator, ...]
    steps: tuple[Step, ...]
    memory: Memory
    host_cycles: int
    notes: tuple[str, ...] = ()
    exact: bool = True

    @property
    def cycles(self) -> Phases:
        return Phases(*(sum(step.cycles[phase] for step in self.steps) for phase in range(3)))

    def with_trips(self, trips: Mapping[int, int], *, exact: bool) -> Profile:
        """The same steps, run so many times each."""
        steps = tuple(replace(step, trips=trips.get(number, 0)) for number, step in enumerate(self.steps))
        return replace(self, steps=steps, exact=exact)

    def operator_cycles(self) -> list[Phases]:
        """The cycles of each of `operators`."""
        rows = [[0, 0, 0] for _ in self.operators]
        for step in self.steps:
            whole = sum(weight for _, weight in step.shares)
            for phase, cycles in enumerate(step.cycles):
                parts = [int(cycles * weight / whole) for _, weight in step.shares[:-1]]
                for (row, _), part in zip(step.shares, [*parts, cycles - sum(parts)], strict=True):
                    rows[row][phase] += part
        return [Phases(*row) for row in rows]

    def summary(self) -> dict[str, Any]:
        """The figures that `--json` prints."""
        chip, cycles, memory = self.chip, self.cycles, self.memory
        return {
            "target": {"name": chip.name, "tiles": chip.tiles, "ipus": chip.ipus, "clock_hz": chip.clock_hz},
            "cycles": {"total": cycles.total, **cycles._asdict(), "host": self.host_cycles},
            "exact": self.exact,
            "seconds": cycles.total / chip.clock_hz,
            "flops": sum(step.flops * step.trips for step in self.steps),
            "exchange_bytes": sum(int(step.received_bytes.sum()) * step.trips for step in self.steps),
            "supersteps": sum(step.trips for step in self.steps),
            "memory": {
                "fits": memory.fits,
                "tile_capacity": memory.capacity_bytes,
                "max_tile_bytes": memory.max_tile_bytes,
                "total_bytes": int(memory.peak_bytes.sum()),
            },
            "ops": [
                {"name": operator.name, "type": operator.type, "cycles": phases.total}
                for operator, phases in zip(self.operators, self.operator_cycles(), strict=True)
            ],
            "notes": list(self.notes),
        }
