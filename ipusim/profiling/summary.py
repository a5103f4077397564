"""A profile's figures as plain data, which `--json` prints."""

from dataclasses import asdict
from typing import Any

from ipusim.profiling.breakdown import cycles_by_pass, memory_by_role, operator_costs, request_cycles, totals_by
from ipusim.profiling.energy import energy_by_cause, total_joules
from ipusim.profiling.mesh import mesh_summary
from ipusim.profiling.modules import module_totals
from ipusim.profiling.profile import Profile


def summary(profile: Profile) -> dict[str, Any]:
    chip, cycles, memory = profile.chip, profile.cycles, profile.memory
    on_chip_bytes = sum(int(s.received_bytes.sum()) * s.trips for s in profile.steps if not s.link_bytes)
    link_bytes = sum(step.link_bytes * step.trips for step in profile.steps)
    seconds, busy = cycles.total / chip.clock_hz, profile.busy_cycles()
    with_host = profile.cycles_with_host / chip.clock_hz
    costs, joules = operator_costs(profile), total_joules(profile)
    return {
        "program": profile.program or None,
        "target": {"name": chip.name, "tiles": chip.tiles, "ipus": chip.ipus, "clock_hz": chip.clock_hz},
        "target_base": chip.base or None,
        "target_changes": [asdict(change) for change in chip.changes],
        "cycles": {"total": cycles.total, **cycles._asdict(), "host": profile.host_cycles},
        "cycles_by_pass": cycles_by_pass(costs),
        "request": _request(profile),
        "exact": profile.exact,
        "seconds": seconds,
        "latency_seconds": profile.latency_cycles / chip.clock_hz,
        "samples_per_second": profile.samples / seconds if profile.samples and seconds else None,
        "samples_per_second_with_host": profile.samples / with_host if profile.samples and with_host else None,
        "flops": chip.copies * sum(step.flops * step.trips for step in profile.steps),
        "exchange_bytes": chip.copies * on_chip_bytes + link_bytes,
        "link_bytes": link_bytes,
        "offchip_bytes": chip.copies * sum(step.offchip_bytes * step.trips for step in profile.steps),
        "mesh": mesh_summary(profile),
        "energy_joules": joules,
        "energy_by_cause": energy_by_cause(profile),
        "joules_per_sample": joules / profile.samples if joules is not None and profile.samples else None,
        "average_watts": joules / seconds if joules is not None and seconds else None,
        "supersteps": sum(step.trips for step in profile.steps),
        "memory": {
            "fits": memory.fits,
            "tile_capacity": memory.capacity_bytes,
            "max_tile_bytes": memory.max_tile_bytes,
            "total_bytes": chip.copies * int(memory.peak_bytes.sum()),
            "offchip_bytes": chip.copies * sum(memory.offchip_bytes),
        },
        "memory_by_role": {role: share._asdict() for role, share in memory_by_role(profile).items()},
        "replicas": chip.replicas,
        "tensor_parallel": chip.tensor_parallel,
        "micro_batches": profile.micro_batches,
        "bubble_share": 1 - sum(busy) / (len(busy) * cycles.total) if cycles.total else 0.0,
        "chips": [
            {"busy_cycles": own, "max_tile_bytes": int(peaks.max()), "resident_bytes": int(resident.sum())}
            for own, peaks, resident in zip(
                busy,
                memory.peak_bytes.reshape(len(busy), -1),
                memory.resident_bytes.reshape(len(busy), -1),
                strict=True,
            )
            for _ in range(chip.tensor_parallel)
        ],
        "ops": [
            {"name": operator.name, "type": operator.type, "cycles": phases.total, "own_cycles": own_cycles}
            | {"pass": operator.pass_name or None, "node": operator.node, "energy_joules": own_joules}
            | ({"joined": list(operator.joined)} if operator.joined else {})
            for operator, phases, own_cycles, own_joules in costs
        ],
        "modules": [{"name": "/".join(path), **total.summary()} for path, total in module_totals(costs).items()],
        "types": [{"type": name, **total.summary()} for name, total in totals_by(costs, lambda op: [op.type]).items()],
        "notes": list(profile.notes),
    } | ({} if profile.suggestions is None else {"suggestions": [each.summary() for each in profile.suggestions]})


def _request(profile: Profile) -> dict[str, Any] | None:
    if not (request := profile.request):
        return None
    sizes = {"prompt_tokens": request.prompt_tokens, "chunks": request.chunks, "decode_steps": request.decode_steps}
    return sizes | {"cycles": request_cycles(request)}
