"""What the page's scripts are given, as plain data for JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ipusim.profiling.chips import (
    chip_loads,
    describe_busiest_wire,
    describe_machine,
    describe_offchip,
    limiting_side,
    link_loads,
    name_tile,
)
from ipusim.profiling.comparison import describe_run, operator_changes, total_changes
from ipusim.profiling.findings import Balance, findings
from ipusim.profiling.fit import peak_moment
from ipusim.profiling.profile import Profile, Step
from ipusim.reports.tables import shared
from ipusim.reports.tile_arrays import pool_arrays


def page_data(profile: Profile, baseline: Profile | None) -> dict[str, Any]:
    arrays = [array for step in profile.steps for array in (step.exchange_cycles, step.compute_cycles)]
    pool = pool_arrays(arrays, profile.chip.tiles)
    return {
        "model": profile.model,
        "machine": describe_machine(profile.chip),
        "settings": profile.settings,
        "samples": profile.samples,
        "chip": asdict(profile.chip),
        "summary": profile.summary(),
        "findings": [asdict(finding) for finding in findings(profile)],
        "operators": _operators(profile),
        "steps": [
            {**_step(step), "exchange_array": exchange, "compute_array": compute}
            for step, exchange, compute in zip(profile.steps, pool.positions[::2], pool.positions[1::2], strict=True)
        ],
        "arrays": pool.arrays,
        "tiles_per_bin": pool.tiles_per_bin,
        "events": _events(profile),
        "memory": _memory(profile),
        "chips": [load._asdict() for load in chip_loads(profile)],
        "links": [{**load._asdict(), "name": load.name} for load in link_loads(profile)],
        "busiest_wire": describe_busiest_wire(profile),
        "offchip": describe_offchip(profile),
        "limiting_side": limiting_side(profile),
        "comparison": baseline and _comparison(baseline, profile),
    }


def _step(step: Step) -> dict[str, Any]:
    busy_tiles, mean_cycles = Balance.of(step)
    return {
        "name": step.name,
        "operators": [row for row, _ in step.shares],
        "split": step.split,
        "chips": step.chips,
        "trips": step.trips,
        **step.trip_cycles._asdict(),
        "busy_tiles": busy_tiles,
        "mean_cycles": round(mean_cycles),
        "received_bytes": int(step.received_bytes.sum()),
        "link_bytes": step.link_bytes,
        "offchip_bytes": step.offchip_bytes,
        "is_background": step.is_background,
    }


def _events(profile: Profile) -> dict[str, list[int]]:
    """Columns. An event starts `wait` cycles after the one before it ends: mostly 0, which compresses well."""
    columns: dict[str, list[int]] = {"step": [], "wait": [], "trips": [], "micro_batch": []}
    end = 0
    for step, start, trips, micro_batch in profile.events(with_repeats=False):
        row = step, start - end, trips, -1 if micro_batch is None else micro_batch
        for column, value in zip(columns.values(), row, strict=True):
            column.append(value)
        end = start + trips * profile.steps[step].trip_cycles.total
    return columns


def _operators(profile: Profile) -> list[dict[str, Any]]:
    """`cycles` are those on the critical path. The other figures are for all that one replica does."""
    rows: list[dict[str, Any]] = [
        {"name": operator.name, "type": operator.type, "cycles": phases.total, **phases._asdict()}
        | {"joined": operator.joined, "flops": 0, "received_bytes": 0, "work_cycles": 0, "longest_step": None}
        for operator, phases in zip(profile.operators, profile.operator_cycles(), strict=True)
    ]
    longest = [0] * len(rows)
    for number, step in enumerate(profile.steps):
        cycles = step.trip_cycles.total
        received_bytes = step.link_bytes // profile.chip.copies or int(step.received_bytes.sum())
        # The roofline is that of one chip, so what leaves the chip stays off it.
        work_cycles = 0 if step.link_bytes or step.is_transfer else cycles
        work = {"flops": step.flops, "received_bytes": received_bytes, "work_cycles": work_cycles}
        for key, amount in work.items():
            for (row, _), part in zip(step.shares, shared(step, amount * step.trips), strict=True):
                rows[row][key] += part
        for row, _ in step.shares:
            if cycles * step.trips > longest[row]:
                longest[row], rows[row]["longest_step"] = cycles * step.trips, number
    return rows


def _memory(profile: Profile) -> dict[str, Any]:
    memory = profile.memory
    return {
        "peak_bytes": memory.peak_bytes.tolist(),
        "resident_bytes": memory.resident_bytes.tolist(),
        "code_bytes": memory.code_bytes.tolist(),
        "fullest_tile": memory.fullest_tile,
        "fullest_name": name_tile(profile.chip, memory.fullest_tile),
        "fullest_step": memory.fullest_step,
        "peak_moment": peak_moment(profile),
        "fullest_tensors": [asdict(item) for item in memory.fullest_tensors],
        "lifetimes": [
            (life.name, life.kind, life.first_step, life.last_step, life.fullest_tile_bytes * life.copies)
            for life in memory.lifetimes
            if life.fullest_tile_bytes
        ],
        "liveness": list(_liveness(profile)),
    }


def _liveness(profile: Profile) -> Iterator[dict[str, int]]:
    """The fullest tile at each step of its chip."""
    chip, tile = divmod(profile.memory.fullest_tile, profile.chip.tiles)
    code_bytes = int(profile.memory.code_bytes[profile.memory.fullest_tile])
    for number, step in enumerate(profile.steps):
        if chip in step.chips:
            position = step.chips.index(chip) * profile.chip.tiles + tile
            yield {
                "step": number,
                "held_bytes": int(step.live_bytes[position]) + code_bytes,
                "received_bytes": int(step.received_bytes[position]) * (len(step.chips) == 1),
            }


def _comparison(before: Profile, after: Profile) -> dict[str, Any]:
    return {
        "before": describe_run(before),
        "after": describe_run(after),
        "fits": [before.memory.fits, after.memory.fits],
        "totals": [total._asdict() for total in total_changes(before, after)],
        "operators": [change._asdict() for change in operator_changes(before, after)],
    }
