"""What the page's scripts are given, as plain data for JSON."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ipusim.profiling.breakdown import hides_work, operator_costs
from ipusim.profiling.chips import (
    chip_loads,
    describe_busiest_wire,
    describe_changes,
    describe_machine,
    describe_offchip,
    limiting_side,
    link_loads,
)
from ipusim.profiling.comparison import describe_run, operator_changes, total_changes
from ipusim.profiling.findings import Balance, findings
from ipusim.profiling.modules import merged, path_of
from ipusim.profiling.profile import Profile, Step
from ipusim.profiling.words import CAUSE_WORDS, PASS_WORDS, PROGRAM_WORDS, ROLE_WORDS
from ipusim.reports.memory_data import memory_data
from ipusim.reports.mesh_data import mesh_data
from ipusim.reports.tile_arrays import pool_arrays


def page_data(profile: Profile, baseline: Profile | None) -> dict[str, Any]:
    arrays = [array for step in profile.steps for array in (step.exchange_cycles, step.compute_cycles)]
    pool = pool_arrays(arrays, profile.chip.tiles)
    splits = defaultdict[str, set[str]](set)
    for product, split in filter(None, (step.plan for step in profile.steps)):
        splits[product].add(split)
    return {
        "model": profile.model,
        "machine": describe_machine(profile.chip),
        "changes": describe_changes(profile.chip),
        "program": PROGRAM_WORDS.get(profile.program, ""),
        "words": {"passes": PASS_WORDS, "roles": ROLE_WORDS, "causes": CAUSE_WORDS},
        "request": profile.request and asdict(profile.request),
        "hides_work": hides_work(profile),
        "settings": profile.settings,
        "samples": profile.samples,
        "chip": asdict(profile.chip),
        # The page adds up its own tables, from `operators`.
        "summary": {key: value for key, value in profile.summary().items() if key not in ("ops", "modules", "types")},
        "findings": [asdict(finding) for finding in findings(profile)],
        "operators": _operators(profile),
        "steps": [
            {**_step(step, splits), "exchange_array": exchange, "compute_array": compute}
            for step, exchange, compute in zip(profile.steps, pool.positions[::2], pool.positions[1::2], strict=True)
        ],
        "arrays": pool.arrays,
        "tiles_per_bin": pool.tiles_per_bin,
        "events": _events(profile),
        "memory": memory_data(profile),
        "mesh": mesh_data(profile),
        "chips": [load._asdict() for load in chip_loads(profile)],
        "links": [{**load._asdict(), "name": load.name} for load in link_loads(profile)],
        "busiest_wire": describe_busiest_wire(profile),
        "offchip": describe_offchip(profile),
        "limiting_side": limiting_side(profile),
        "comparison": baseline and _comparison(baseline, profile),
    }


def _step(step: Step, splits: Mapping[str, set[str]]) -> dict[str, Any]:
    busy_tiles, mean_cycles = Balance.of(step)
    return {
        "name": step.name,
        "operators": [row for row, _ in step.shares],
        "split": step.split,
        "plan": step.plan and _plan(*step.plan, splits),
        "slowest": {"compute": int(step.compute_cycles.argmax()), "exchange": int(step.exchange_cycles.argmax())},
        "chips": step.chips,
        "trips": step.trips,
        **step.trip_cycles._asdict(),
        "busy_tiles": busy_tiles,
        "mean_cycles": round(mean_cycles),
        "received_bytes": int(step.received_bytes.sum()),
        "link_bytes": step.link_bytes,
        "wire_bytes": 0 if step.mesh_bytes is None else int(step.mesh_bytes.max()),
        "hops": step.hops,
        "joules": step.energy.total,
        "offchip_bytes": step.offchip_bytes,
        "is_background": step.is_background,
    }


def _plan(product: str, split: str, splits: Mapping[str, set[str]]) -> dict[str, Any]:
    """The words for a shell, and whether other products of the node are split otherwise."""
    flag = f"--split {shlex.quote(f'{product}={split}')}"
    return {"flag": flag, "is_shared": len(splits[product]) > 1}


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
        | {"own_cycles": own_cycles, "pass": operator.pass_name, "node": operator.node, "joules": joules}
        | {"path": (path := path_of(operator.node)), "merged_path": merged(path)}
        | {"joined": operator.joined, "flops": 0, "received_bytes": 0, "work_cycles": 0, "longest_step": None}
        for operator, phases, own_cycles, joules in operator_costs(profile)
    ]
    longest = [0] * len(rows)
    for number, step in enumerate(profile.steps):
        cycles = step.trip_cycles.total
        received_bytes = step.link_bytes // profile.chip.copies or int(step.received_bytes.sum())
        # The roofline is that of one chip, so what leaves the chip stays off it.
        work_cycles = 0 if step.link_bytes or step.is_transfer else cycles
        work = {"flops": step.flops, "received_bytes": received_bytes, "work_cycles": work_cycles}
        for key, amount in work.items():
            for (row, _), part in zip(step.shares, step.shared(amount * step.trips), strict=True):
                rows[row][key] += part
        for row, _ in step.shares:
            if cycles * step.trips > longest[row]:
                longest[row], rows[row]["longest_step"] = cycles * step.trips, number
    return rows


def _comparison(before: Profile, after: Profile) -> dict[str, Any]:
    return {
        "before": describe_run(before),
        "after": describe_run(after),
        "fits": [before.memory.fits, after.memory.fits],
        "totals": [total._asdict() for total in total_changes(before, after)],
        "operators": [change._asdict() for change in operator_changes(before, after)],
    }
