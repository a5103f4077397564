import numpy as np
import pytest

import ipusim
from ipusim.profiling.findings import findings
from ipusim.profiling.profile import Chip, LiveTensor, Memory, Operator, Profile, Step
from support.pipelines import two_chip_profile

# 10 FLOPs and 1 byte for each tile and cycle.
CHIP = Chip("chip", 4, 1, 1e9, peak_flops_per_second=40e9, exchange_bytes_per_second=4e9)


def profile_of(*steps, capacity_bytes=1000, host_cycles=0):
    """A step is each tile's compute cycles, and optionally its exchange cycles, sync cycles and FLOPs."""

    def step(row, compute, exchange=0, sync=0, flops=0):
        ones = np.ones(4, np.int64)
        moved = ones * exchange // 4
        return Step("work", ((row, 1.0),), 2, sync, ones * exchange, np.array(compute), moved, moved, ones, flops)

    peaks = np.array([100, 900, 100, 100])
    held = (LiveTensor("w", "resident", 600), LiveTensor("t", "temporary", 300))
    return Profile(
        CHIP,
        tuple(Operator(f"node{row}", "Op") for row in range(len(steps))),
        tuple(step(row, *each) for row, each in enumerate(steps)),
        Memory(capacity_bytes, peaks, 0 * peaks, 0 * peaks, 1, 0, held),
        host_cycles,
    )


EVEN = [100] * 4
EVERYTHING = profile_of(
    (EVEN, 400, 50),
    (EVEN, 99),
    ([800, 0, 0, 0],),
    ([500, 100, 100, 100],),
    ([1500] * 4, 0, 0, 40_000),
    host_cycles=5000,
)


def test_each_cause_is_found_with_its_cycles_and_operators_and_they_are_ranked():
    assert [(each.kind, each.cycles, each.operators) for each in findings(EVERYTHING)] == [
        ("host", 5000, ()),
        ("arithmetic", 2 * 1000, (4,)),
        ("idle-tiles", 2 * (800 - 200), (2,)),
        ("exchange-bound", 2 * 400, (0,)),
        ("unbalanced-tiles", 2 * (500 - 200), (3,)),
        ("memory", 0, (0,)),
    ]
    assert "75% is the fixed cost" in findings(EVERYTHING)[3].evidence


def test_a_type_that_computes_far_below_the_peak_is_named():
    found = findings(profile_of((EVEN, 0, 0, 100), (EVEN, 0, 0, 600)))[0]
    assert (found.kind, found.cycles, found.title.split()[0]) == ("slow-type", 400, "Op")
    assert findings(profile_of((EVEN, 0, 0, 500)))[0].kind == "memory"


def test_sync_is_a_finding_only_where_it_matters():
    assert [(each.kind, each.cycles) for each in findings(profile_of((EVEN, 0, 50, 500)))] == [
        ("sync", 100),
        ("memory", 0),
    ]
    assert [each.kind for each in findings(profile_of((EVEN, 0, 1, 500)))] == ["memory"]
    assert [each.kind for each in findings(profile_of(([0] * 4,)))] == ["memory"]


def test_a_tile_that_overflows_comes_first():
    slightly, far = (findings(profile_of((EVEN, 400), capacity_bytes=limit))[0] for limit in (800, 500))
    assert (slightly.kind, slightly.size_bytes, far.size_bytes) == ("does-not-fit", 100, 400)
    assert "w (600 B), t (300 B)" in far.evidence


def test_a_pipeline_has_findings_about_its_chips_and_links():
    found = {each.kind: each for each in findings(two_chip_profile())}
    stakes = [found[kind].cycles for kind in ("unbalanced-chips", "link-bound", "bubbles")]
    assert stakes == [3600 - (3600 + 1800) // 2, 3 * 200, 400]
    assert found["unbalanced-chips"].title.startswith("Chip 0 ")
    assert "tile 0 of chip 1" in found["memory"].title
    assert "unbalanced-chips" not in {each.kind for each in findings(two_chip_profile(micro_batches=1))}


@pytest.mark.parametrize(("change", "samples"), [({"dims": {"batch": 64}}, 64), ({"precision": "float16"}, 1)])
def test_a_larger_batch_or_half_precision_helps_exchange_bound_operators(change, samples):
    before = ipusim.estimate("example:mlp", tiles=256)
    assert "exchange-bound" in [each.kind for each in findings(before)]
    assert ipusim.estimate("example:mlp", tiles=256, **change).cycles.exchange / samples < before.cycles.exchange
