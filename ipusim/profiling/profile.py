"""The profile of a run or an estimate: cycles and bytes for each step and tile."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from ipusim.dtypes import Ints
from ipusim.errors import Error

#: The passes of a program and the roles of memory, in the order in which they are listed.
PASSES = ("forward", "recompute", "backward", "optimizer")
ROLES = ("weights", "optimizer", "cache", "activations", "gradients", "buffers", "code")


@dataclass(frozen=True)
class TargetChange:
    """A value of the target, by its dotted key, that is not the built-in target's."""

    key: str
    base_value: int | float | str
    value: int | float | str


@dataclass(frozen=True)
class Chip:
    """`tiles` and the rates are those of one chip; a rate of 0 is unknown. `ipus` counts the chips of all replicas.

    Replicas do the same work, as the chips of tensor parallelism do, so steps and memory describe the first.
    """

    name: str
    tiles: int
    ipus: int
    clock_hz: float
    replicas: int = 1
    #: Of the matrix units, at the precision of most of the program's products.
    peak_flops_per_second: float = 0.0
    #: What all tiles together can receive.
    exchange_bytes_per_second: float = 0.0
    link_bytes_per_second: float = 0.0
    tensor_parallel: int = 1
    #: So many of `tiles`, the last, only transfer data.
    io_tiles: int = 0
    #: The size and the rate of its off-chip memory.
    offchip_bytes: int = 0
    offchip_bytes_per_second: float = 0.0
    #: A built-in target, and how this one differs from that.
    base: str = ""
    changes: tuple[TargetChange, ...] = ()
    #: The tiles in a row of its mesh, and the rate of a wire. Both are 0 for a crossbar.
    mesh_width: int = 0
    wire_bytes_per_cycle: float = 0.0
    #: What all tiles together can send.
    sending_bytes_per_second: float = 0.0
    #: What it draws whatever it does. None if the profile is too old to say anything of energy.
    idle_watts: float | None = None

    @property
    def mesh_shape(self) -> tuple[int, int, int]:
        """Directions (east, west, south, north), rows and columns. A wire is listed at its western or northern end."""
        return 4, self.mesh_width and -(-self.tiles // self.mesh_width), self.mesh_width

    @property
    def replica_ipus(self) -> int:
        return self.ipus // self.replicas

    @property
    def copies(self) -> int:
        """How many chips do the work of each that a profile shows."""
        return self.replicas * self.tensor_parallel

    @property
    def shown_ipus(self) -> int:
        return self.ipus // self.copies


@dataclass(frozen=True)
class Operator:
    name: str
    type: str
    #: For an idiom, the nodes that are joined in it. It has the name of the last.
    joined: tuple[str, ...] = ()
    #: One of `PASSES`, or empty if the profile is too old to say.
    pass_name: str = ""
    #: If it is further work for a node, as a gradient or the update of a weight is: that node's name.
    owner: str = ""

    @property
    def node(self) -> str:
        return self.owner or self.name


class Phases(NamedTuple):
    """Cycles, by the phase of the superstep."""

    compute: int
    exchange: int
    sync: int

    @property
    def total(self) -> int:
        return self.compute + self.exchange + self.sync


@dataclass(frozen=True)
class Energy:
    """Joules, by what they are spent on. Idling belongs to no step."""

    arithmetic: float = 0.0
    memory: float = 0.0
    exchange: float = 0.0
    links: float = 0.0
    offchip: float = 0.0

    @property
    def total(self) -> float:
        return self.arithmetic + self.memory + self.exchange + self.links + self.offchip


@dataclass(frozen=True, eq=False)
class Step:
    """A superstep, which runs `trips` times. The other figures are for one trip.

    The arrays have a figure for each tile of each of `chips`. A copy between chips has two: the sender, then the
    receiver. `shares` divides the cycles among positions in `Profile.operators`, by weight. A fused step has several.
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
    #: How the work is divided among the tiles, in words.
    split: str = ""
    chips: tuple[int, ...] = (0,)
    #: What crosses IPU-Links, in all replicas together. With one chip in `chips`, it is a collective.
    link_bytes: int = 0
    #: Of the trips, those that other chips' work hides. The rest lie on the critical path.
    hidden_trips: int = 0
    #: The chips of a collective: "replicas" or "tensor_parallel".
    group: str = ""
    #: What its chip moves to or from off-chip memory.
    offchip_bytes: int = 0
    #: Whether the I/O tiles run it, while the others go on.
    is_background: bool = False
    #: For a step of a matmul or a convolution: that product's name and its split, as `--split` takes them.
    plan: tuple[str, str] | None = None
    #: Where cycles depend on data, `compute_cycles` has each tile's mean over the trips. The slowest tile may be
    #: another in each trip, and this is the mean of its cycles.
    slowest_cycles: int = 0
    #: What each wire of a mesh carries, flat in the order of `Chip.mesh_shape`; and the longest route.
    mesh_bytes: Ints | None = None
    hops: int = 0
    #: Of all the chips that run it, in all replicas together.
    energy: Energy = Energy()

    @property
    def operator(self) -> int:
        """The operator that the step finishes."""
        return self.shares[-1][0]

    @property
    def is_transfer(self) -> bool:
        """Whether it only moves data to or from off-chip memory."""
        return self.offchip_bytes > 0 and not self.trip_cycles.compute

    @cached_property
    def trip_cycles(self) -> Phases:
        """Each phase lasts as long as its slowest tile."""
        compute_cycles = max(int(self.compute_cycles.max()), self.slowest_cycles)
        return Phases(compute_cycles, int(self.exchange_cycles.max()), self.sync_cycles)

    @property
    def cycles(self) -> Phases:
        """Over the trips on the critical path: on one chip, all."""
        return Phases(*(cycles * (self.trips - self.hidden_trips) for cycles in self.trip_cycles))

    def shared(self, amount: int) -> list[int]:
        """Divides an amount among `shares`."""
        if len(self.shares) == 1:
            return [amount]
        whole = sum(weight for _, weight in self.shares)
        parts = [int(amount * weight / whole) for _, weight in self.shares[:-1]]
        return [*parts, amount - sum(parts)]


@dataclass(frozen=True)
class Span:
    """The steps from `first_step` up to `stop_step`, run back to back for one micro-batch or for the whole batch."""

    first_step: int
    stop_step: int
    start_cycle: int
    micro_batch: int | None = None


@dataclass(frozen=True)
class Repetition:
    """The spans from `first_span` up to `stop_span` run so many more `times` than they are listed.

    Each time they start `cycles` later, for micro-batches that are `micro_batches` further on.
    """

    first_span: int = 0
    stop_span: int = 0
    times: int = 0
    cycles: int = 0
    micro_batches: int = 0

    def spans(self, listed: tuple[Span, ...]) -> Iterator[Span]:
        """Those that are left out."""
        for time in range(1, self.times + 1):
            for span in listed[self.first_span : self.stop_span]:
                start_cycle, part = span.start_cycle + time * self.cycles, span.micro_batch or 0
                yield Span(span.first_step, span.stop_step, start_cycle, part + time * self.micro_batches)


@dataclass(frozen=True)
class WireLoad:
    """One direction of a link, and what it carries in a run. Its ends count through the chips of all replicas."""

    sender: int
    receiver: int
    bytes_per_second: float
    size_bytes: int

    @property
    def seconds(self) -> float:
        return self.size_bytes / self.bytes_per_second


class Event(NamedTuple):
    """A step on the timeline. The trips of a loop are drawn as one event, so many times as long."""

    step: int
    start_cycle: int
    trips: int
    micro_batch: int | None


@dataclass(frozen=True)
class Lifetime:
    """A variable's stay in memory. Steps -1 and `len(steps)` are the host's writing and reading.

    `kind` is "resident", "input" or "temporary". In a pipeline, up to `copies` micro-batches hold one each.
    """

    name: str
    kind: str
    chip: int
    first_step: int
    last_step: int
    size_bytes: int
    #: Its share of the profile's fullest tile.
    fullest_tile_bytes: int
    copies: int = 1
    role: str = ""


@dataclass(frozen=True)
class LiveTensor:
    """A tile's share of something. `kind` is "resident", "input", "temporary", "exchange" or "code"."""

    name: str
    kind: str
    size_bytes: int
    role: str = ""


@dataclass(frozen=True, eq=False)
class RoleMemory:
    """What one of `ROLES` takes."""

    role: str
    #: On each tile, what never leaves it.
    resident_bytes: Ints
    #: On each chip's tiles together, at the moment when that chip holds most.
    chip_bytes: tuple[int, ...]
    #: On the fullest tile in each step; 0 in those of other chips.
    step_bytes: tuple[int, ...]
    offchip_bytes: int


@dataclass(frozen=True, eq=False)
class Memory:
    """The arrays have a figure for each tile of a replica, one chip after another.

    `fullest_step` is None if the peak is while the host writes or reads.
    """

    capacity_bytes: int
    peak_bytes: Ints
    resident_bytes: Ints
    code_bytes: Ints
    fullest_tile: int
    fullest_step: int | None
    #: What the fullest tile holds at its peak, largest first.
    fullest_tensors: tuple[LiveTensor, ...]
    lifetimes: tuple[Lifetime, ...] = ()
    #: What each chip keeps in off-chip memory.
    offchip_bytes: tuple[int, ...] = ()
    roles: tuple[RoleMemory, ...] = ()

    @property
    def max_tile_bytes(self) -> int:
        return int(self.peak_bytes[self.fullest_tile])

    @property
    def fits(self) -> bool:
        return self.max_tile_bytes <= self.capacity_bytes


@dataclass(frozen=True)
class Suggestion:
    """A change with which the program was estimated again, and fits. The figures are those of that estimate."""

    #: The keywords of a session that change, as JSON, and the same as flags of the command line.
    keywords: str
    flags: str
    cycles: int
    #: 0 if the inputs share no first axis.
    samples: int
    latency_cycles: int
    max_tile_bytes: int
    total_ipus: int
    #: Its throughput over that of the profile which holds it.
    speedup: float
    #: Whether it computes otherwise, as another precision does.
    changes_results: bool = False

    def __str__(self) -> str:
        return f"{self.flags} (fullest tile {self.max_tile_bytes:,} bytes, {self.cycles:,} cycles)"

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = json.loads(self.keywords)
        return options

    def summary(self) -> dict[str, Any]:
        return {"options": self.options} | {name: value for name, value in vars(self).items() if name != "keywords"}


@dataclass(frozen=True)
class Request:
    """How a decoder's two programs make up a request: a prompt in `chunks`, and then a step for each further token."""

    prompt_tokens: int
    chunks: int
    #: Those that fill the context.
    decode_steps: int
    #: Of one run of each program.
    prefill_cycles: int
    decode_cycles: int


@dataclass(frozen=True, eq=False)
class Profile:
    chip: Chip
    operators: tuple[Operator, ...]
    steps: tuple[Step, ...]
    memory: Memory
    host_cycles: int
    notes: tuple[str, ...] = ()
    exact: bool = True
    model: str = ""
    #: The options that differ from the defaults, and the sizes of symbolic dimensions, as pairs of text.
    settings: tuple[tuple[str, str], ...] = ()
    #: The samples in a run; 0 if the inputs share no first axis.
    samples: int = 0
    micro_batches: int = 1
    #: When each step runs. If there are none, the steps run in order.
    spans: tuple[Span, ...] = ()
    repetition: Repetition = Repetition()
    wires: tuple[WireLoad, ...] = ()
    #: With I/O tiles, those of the host's cycles for which compute still stops. Without, it stops for all.
    host_wait_cycles: int | None = None
    #: None if nobody asked for a search.
    suggestions: tuple[Suggestion, ...] | None = None
    #: "inference", "gradients", "training", "prefill", "decode" or "tile graph"; empty if it is too old to say.
    program: str = ""
    request: Request | None = None

    def __repr__(self) -> str:
        verdict = "fits" if self.memory.fits else "does not fit"
        return f"<Profile: {self.cycles.total:,} cycles in {len(self.steps):,} steps on {self.chip.name}; {verdict}>"

    def _repr_html_(self) -> str:
        """Jupyter shows this."""
        from ipusim.reports.page import render_frame

        return render_frame(self)

    @property
    def cycles(self) -> Phases:
        return Phases(*map(sum, zip((0, 0, 0), *(step.cycles for step in self.steps), strict=True)))

    @property
    def cycles_with_host(self) -> int:
        """From one run to the next."""
        waiting = self.host_cycles if self.host_wait_cycles is None else self.host_wait_cycles
        return max(self.cycles.total + waiting, self.host_cycles)

    @property
    def latency_cycles(self) -> int:
        """The longest that a micro-batch takes from its first step to its last. With one, it is the total."""
        starts: dict[int, int] = {}
        ends: dict[int, int] = {}

        @cache
        def cycles(first: int, stop: int) -> int:
            return sum(step.trips // self.micro_batches * step.trip_cycles.total for step in self.steps[first:stop])

        for span in self.spans:
            if (part := span.micro_batch) is not None:
                starts[part] = min(span.start_cycle, starts.get(part, span.start_cycle))
                ends[part] = max(span.start_cycle + cycles(span.first_step, span.stop_step), ends.get(part, 0))
        return max((ends[part] - starts[part] for part in starts), default=self.cycles.total)

    def busy_cycles(self) -> list[int]:
        """For each chip that is shown, the cycles in which it takes part in a step or waits for its I/O tiles."""
        busy = [0] * self.chip.shown_ipus
        for step in self.steps:
            for chip in step.chips:
                busy[chip] += step.cycles.total if step.is_background else step.trips * step.trip_cycles.total
        total = self.cycles.total
        return [min(own, total) for own in busy]

    def events(self, *, with_repeats: bool = True) -> Iterator[Event]:
        """The steps that run, each after those that it waits for. The repeats are a long pipeline's middle."""
        spans, stop = self.spans or (Span(0, len(self.steps), 0),), self.repetition.stop_span
        for span in itertools.chain(spans[:stop], self.repetition.spans(spans) if with_repeats else (), spans[stop:]):
            clock = span.start_cycle
            for number in range(span.first_step, span.stop_step):
                step = self.steps[number]
                if trips := trips_for(span.micro_batch, self.micro_batches, step.trips):
                    yield Event(number, clock, trips, span.micro_batch)
                    clock += trips * step.trip_cycles.total

    def with_trips(self, trips: Mapping[int, int], *, exact: bool) -> Profile:
        """The same steps, run so many times each."""
        counted = ((step, trips.get(number, 0)) for number, step in enumerate(self.steps))
        steps = tuple(step if count == step.trips else replace(step, trips=count) for step, count in counted)
        return replace(self, steps=steps, exact=exact)

    def operator_cycles(self, *, with_hidden: bool = False) -> list[Phases]:
        """The cycles of each of `operators`: on the critical path, or with those that other work hides."""
        rows = [[0, 0, 0] for _ in self.operators]
        for step in self.steps:
            trips = step.trips if with_hidden else step.trips - step.hidden_trips
            for phase, cycles in enumerate(step.trip_cycles):
                for (row, _), part in zip(step.shares, step.shared(cycles * trips), strict=True):
                    rows[row][phase] += part
        return [Phases(*row) for row in rows]

    def summary(self) -> dict[str, Any]:
        """The figures that `--json` prints."""
        from ipusim.profiling.summary import summary

        return summary(self)


def check_profile(profile: object) -> None:
    if not isinstance(profile, Profile):
        raise Error(f"expected a profile, not a {type(profile).__name__}; ipusim.load_profile reads one from a file")


def trips_for(micro_batch: int | None, micro_batches: int, trips: int) -> int:
    """A micro-batch's even share of a step's trips."""
    return trips if micro_batch is None else trips // micro_batches + (micro_batch < trips % micro_batches)
