"""A profile as JSON in the Trace Event Format, which Perfetto and chrome://tracing open."""

import heapq
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ipusim.profiling.profile import Event, Profile, check_profile
from ipusim.profiling.words import printable
from ipusim.support.files import write_whole

FORMAT = 1
#: A superstep takes about 1 kB. Later ones are summed up in one slice.
MAX_SUPERSTEPS = 20_000
_MAX_TEXT_CHARACTERS = 200
_TRACKS = ("Micro-batches", "Operators", "Supersteps", "Phases", "I/O tiles")


@dataclass
class _Slice:
    name: str
    start_cycle: int
    stop_cycle: int
    args: dict[str, Any]


def save_trace(profile: Profile, path: str | os.PathLike[str]) -> None:
    """Writes a trace for Perfetto: a process for each chip, with its operators, supersteps, phases and memory."""
    check_profile(profile)
    drawn = heapq.nsmallest(
        MAX_SUPERSTEPS, enumerate(profile.events(with_repeats=False)), key=lambda pair: pair[1].start_cycle
    )
    by_chip: list[list[Event]] = [[] for _ in range(profile.chip.shown_ipus)]
    for _, event in drawn:
        for chip in profile.steps[event.step].chips:
            by_chip[chip].append(event)
    rest = _rest(profile, {position for position, _ in drawn})
    trace = {
        "displayTimeUnit": "ns",
        "otherData": {
            "ipusim_trace_format": FORMAT,
            "model": _text(profile.model),
            "target": _text(profile.chip.name),
            "clock_hz": profile.chip.clock_hz,
            "replicas": profile.chip.replicas,
            "tensor_parallel": profile.chip.tensor_parallel,
            "exact": profile.exact,
            "complete": not rest and not profile.repetition.times,
        },
        "traceEvents": [
            record for chip, events in enumerate(by_chip) for record in _process(profile, chip, events, rest.get(chip))
        ],
    }
    with write_whole(path) as file:
        file.write(json.dumps(trace, separators=(",", ":")).encode())


def _rest(profile: Profile, drawn: set[int]) -> dict[int, _Slice]:
    """For each chip that has events beyond those at the positions `drawn`, one slice that covers them."""
    rest: dict[int, _Slice] = {}
    for position, event in enumerate(profile.events(with_repeats=False)):
        for chip in () if position in drawn else profile.steps[event.step].chips:
            start, stop = event.start_cycle, _stop_cycle(profile, event)
            own = rest.setdefault(chip, _Slice("Later supersteps, not drawn", start, stop, {"supersteps": 0}))
            own.start_cycle, own.stop_cycle = min(own.start_cycle, start), max(own.stop_cycle, stop)
            own.args["supersteps"] += event.trips
    return rest


def _process(profile: Profile, chip: int, events: Sequence[Event], rest: _Slice | None) -> Iterator[dict[str, Any]]:
    def nanoseconds(cycle: int) -> int:
        return round(cycle * 1e9 / profile.chip.clock_hz)

    # Perfetto gives 0 a meaning of its own, and takes a thread's number to be unique among all processes.
    pid = (chip + 1) * (len(_TRACKS) + 1)
    name = f"Chip {chip} ({_text(profile.chip.name)})"
    yield {"ph": "M", "name": "process_name", "pid": pid, "tid": pid, "args": {"name": name}}
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "tid": pid, "args": {"sort_index": chip}}
    background = [event for event in events if profile.steps[event.step].is_background]
    events = [event for event in events if not profile.steps[event.step].is_background]
    tracks = (
        _joined(_micro_batches(profile, events)),
        _joined(_operators(profile, events)),
        [*_supersteps(profile, chip, events), *([rest] if rest else [])],
        list(_phases(profile, events)),
        list(_supersteps(profile, chip, background)),
    )
    for tid, (track, slices) in enumerate(zip(_TRACKS, tracks, strict=True), pid + 1):
        place = {"pid": pid, "tid": tid}
        if slices:
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": track}}
            yield {"ph": "M", "name": "thread_sort_index", **place, "args": {"sort_index": tid}}
        for each in slices:
            # The ends are rounded, and not the length, so that neighbours cannot come to overlap.
            start, stop = nanoseconds(each.start_cycle), nanoseconds(each.stop_cycle)
            times = {"ts": _microseconds(start), "dur": _microseconds(stop - start)}
            args = {"cycles": each.stop_cycle - each.start_cycle, **each.args}
            yield {"ph": "X", "name": _text(each.name), "cat": track.lower(), **place, **times, "args": args}
    code = profile.memory.code_bytes.reshape(-1, profile.chip.tiles)[chip]
    for event in events:
        step = profile.steps[event.step]
        live = code + step.live_bytes.reshape(len(step.chips), -1)[step.chips.index(chip)]
        args = {"fullest tile": int(live.max()), "average tile": round(live.mean())}
        time = _microseconds(nanoseconds(event.start_cycle))
        yield {"ph": "C", "name": "Memory bytes", "pid": pid, "tid": pid, "ts": time, "args": args}


def _micro_batches(profile: Profile, events: Sequence[Event]) -> Iterator[_Slice]:
    for event in events:
        if event.micro_batch is not None and profile.micro_batches > 1:
            yield _Slice(f"Micro-batch {event.micro_batch}", event.start_cycle, _stop_cycle(profile, event), {})


def _operators(profile: Profile, events: Sequence[Event]) -> Iterator[_Slice]:
    """The operators of a fused step divide its time."""
    for event in events:
        step, clock = profile.steps[event.step], event.start_cycle
        phases = (step.shared(cycles * event.trips) for cycles in step.trip_cycles)
        for (row, _), cycles in zip(step.shares, map(sum, zip(*phases, strict=True)), strict=True):
            operator = profile.operators[row]
            args = {"operator": row, "type": _text(operator.type), **_part(event)}
            yield _Slice(operator.name, clock, clock + cycles, args)
            clock += cycles


def _supersteps(profile: Profile, chip: int, events: Sequence[Event]) -> Iterator[_Slice]:
    for event in events:
        step = profile.steps[event.step]
        compute, received, sent = (
            figures.reshape(len(step.chips), -1)[step.chips.index(chip)]
            for figures in (step.compute_cycles, step.received_bytes, step.sent_bytes)
        )
        args = {
            "step": event.step,
            "operator": _text(profile.operators[step.operator].name),
            "trips": event.trips,
            "flops": step.flops * event.trips,
            "received_bytes": int(received.sum()) * event.trips,
            "sent_bytes": int(sent.sum()) * event.trips,
            **_part(event),
        }
        if compute.any():
            args |= {"busy_tiles": int((compute > 0).sum()), "balance": round(compute.mean() / compute.max(), 4)}
        if step.split:
            args["split"] = _text(step.split)
        if step.link_bytes:
            args["link_bytes"] = step.link_bytes * event.trips
        if step.group:
            args["group"] = _text(step.group)
        if step.offchip_bytes:
            args["offchip_bytes"] = step.offchip_bytes * event.trips
        if len(step.chips) == 2:
            args["from_chip"], args["to_chip"] = step.chips
        yield _Slice(step.name, event.start_cycle, _stop_cycle(profile, event), args)


def _phases(profile: Profile, events: Sequence[Event]) -> Iterator[_Slice]:
    for event in events:
        step, clock = profile.steps[event.step], event.start_cycle
        compute, exchange, sync = step.trip_cycles
        for name, cycles in (
            ("sync", sync),
            ("link" if step.link_bytes else "off-chip" if step.offchip_bytes else "exchange", exchange),
            ("compute", compute),
        ):
            if cycles:
                yield _Slice(name, clock, clock + cycles * event.trips, {"step": event.step})
                clock += cycles * event.trips


def _joined(slices: Iterator[_Slice]) -> list[_Slice]:
    """Makes one slice of neighbours that say the same."""
    joined: list[_Slice] = []
    for each in slices:
        last = joined[-1] if joined else None
        if last and (last.name, last.args, last.stop_cycle) == (each.name, each.args, each.start_cycle):
            last.stop_cycle = each.stop_cycle
        else:
            joined.append(each)
    return joined


def _part(event: Event) -> dict[str, Any]:
    return {} if event.micro_batch is None else {"micro_batch": event.micro_batch}


def _stop_cycle(profile: Profile, event: Event) -> int:
    return event.start_cycle + event.trips * profile.steps[event.step].trip_cycles.total


def _microseconds(nanoseconds: int) -> float:
    """A number that gives `nanoseconds` again, whether a reader rounds its product with 1,000 or truncates it."""
    value = nanoseconds / 1000
    return value if int(value * 1000) == nanoseconds else math.nextafter(value, math.inf)


def _text(text: str) -> str:
    half = _MAX_TEXT_CHARACTERS // 2
    return printable(text if len(text) <= _MAX_TEXT_CHARACTERS else f"{text[:half]}...{text[-half:]}")
