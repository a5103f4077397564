"""A long pipeline's timeline passes over the ticks that repeat, and is still the one that every tick would give."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim.scheduler.costs import timeline
from support.chips import residual_network
from support.effort import examples


def estimate(count, **options):
    return ipusim.estimate(residual_network(), dims={"batch": 2 * count}, tiles=3, micro_batches=count, **options)


@settings(max_examples=examples(15))
@given(
    count=st.integers(70, 120),
    ipus=st.integers(1, 4),
    gradients=st.sampled_from([(), ("w0", "head")]),
    pins=st.dictionaries(st.sampled_from(["p0", "t1", "m2", "p4", "y"]), st.integers(0, 3), max_size=2),
    system=st.sampled_from([{}, {"tensor_parallel": 2}, {"offload": "weights", "io_tiles": 1}]),
)
def test_leaving_out_the_repeats_changes_no_figure_and_no_event(count, ipus, gradients, pins, system):
    options = {"ipus": ipus, "gradients": gradients, "pins": {node: chip % ipus for node, chip in pins.items()}}
    options |= system
    whole = estimate(count, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "MAX_WRITTEN_OUT", 0)
        short = estimate(count, **options)
    assert len(short.spans) < len(whole.spans)
    assert list(short.events()) == list(whole.events())
    assert short.summary() | {"notes": []} == whole.summary() | {"notes": []}


def test_the_profile_of_16384_micro_batches_on_1024_chips_is_small_and_can_be_saved(tmp_path):
    options = {"dims": {"batch": 16_384 * 256}, "tiles": 3, "ipus": 4, "replicas": 256, "gradients": ["w0"]}
    profile = ipusim.estimate(residual_network(), micro_batches=16_384, **options)
    assert (profile.chip.ipus, profile.samples) == (1024, 16_384 * 256)
    assert len(profile.spans) < 2000
    assert any("leave out" in note for note in profile.notes)
    ipusim.save_profile(profile, tmp_path / "p")
    assert ipusim.load_profile(tmp_path / "p").repetition == profile.repetition
    ipusim.save_trace(profile, tmp_path / "trace.json")
    assert (tmp_path / "trace.json").stat().st_size < 10**7
