import dataclasses
import json
from collections import Counter, defaultdict

import pytest

import ipusim
from ipusim.profiling.profile import Operator
from ipusim.reports import perfetto
from support.pipelines import two_chip_profile

REQUIRED = {"M": {"args"}, "X": {"ts", "dur", "cat"}, "C": {"ts", "args"}}


def traced(profile, folder):
    """Checks a trace against the format's rules. Gives it, and its slices by the names of process and thread."""
    ipusim.save_trace(profile, folder / "trace.json")
    trace = json.loads((folder / "trace.json").read_bytes().decode("ascii"), parse_constant=pytest.fail)
    names, tracks = {}, defaultdict(list)
    for event in trace["traceEvents"]:
        assert event.keys() >= {"name", "pid", "tid"} | REQUIRED[event["ph"]]
        assert isinstance(event["name"], str)
        assert all(type(event[key]) is int and event[key] > 0 for key in ("pid", "tid"))
        if event["name"] in ("process_name", "thread_name") and event["ph"] == "M":
            assert event["tid"] not in names
            names[event["tid"]] = event["args"]["name"]
        elif event["ph"] == "X":
            assert event["dur"] >= 0
            tracks[names[event["pid"]][:6], names[event["tid"]]].append(event)
        elif event["ph"] == "C":
            assert all(type(value) in (int, float) for value in event["args"].values())
            tracks[names[event["pid"]][:6], "memory"].append(event)
    for events in tracks.values():
        for whole in (round, int):
            end = 0
            for event in events:
                assert whole(event["ts"] * 1000) >= end
                end = whole(event["ts"] * 1000) + whole(event.get("dur", 0) * 1000)
    return trace, tracks


def timed(events):
    return [(event["name"], round(event["ts"] * 1000), round(event["dur"] * 1000)) for event in events]


def test_a_models_trace_adds_up_to_its_summary(tmp_path):
    profile = ipusim.estimate("example:mlp", tiles=64)
    summary = profile.summary()
    trace, tracks = traced(profile, tmp_path)
    assert trace["otherData"]["complete"]
    assert {track for _, track in tracks} == {"Operators", "Supersteps", "Phases", "memory"}
    cycles = Counter()
    for event in tracks["Chip 0", "Phases"] + tracks["Chip 0", "Operators"]:
        cycles[event["name"]] += event["args"]["cycles"]
    phases = {phase: summary["cycles"][phase] for phase in ("compute", "exchange", "sync")}
    assert cycles == phases | {row["name"]: row["cycles"] for row in summary["ops"]}
    steps = tracks["Chip 0", "Supersteps"]
    assert len(steps) == summary["supersteps"]
    assert steps[-1]["ts"] + steps[-1]["dur"] == pytest.approx(summary["seconds"] * 1e6, abs=1e-3)
    assert sum(step["args"]["flops"] for step in steps) == summary["flops"]
    assert sum(step["args"]["received_bytes"] for step in steps) == summary["exchange_bytes"]
    fullest = max(event["args"]["fullest tile"] for event in tracks["Chip 0", "memory"])
    assert fullest == summary["memory"]["max_tile_bytes"]


def test_a_scheduled_pipeline_keeps_each_chip_as_busy_as_its_summary_says(tmp_path):
    profile = ipusim.estimate("example:mlp", tiles=16, dims={"batch": 32}, ipus=3, micro_batches=4, replicas=2)
    _, tracks = traced(profile, tmp_path)
    busy = [sum(step["args"]["cycles"] for step in own) for (_, name), own in tracks.items() if name == "Supersteps"]
    assert busy == [chip["busy_cycles"] for chip in profile.summary()["chips"]]


def test_io_tiles_have_a_track_of_their_own(tmp_path):
    profile = ipusim.estimate("example:mlp", tiles=8, io_tiles=2, offload="weights", tensor_parallel=2)
    ipusim.save_trace(profile, tmp_path / "trace.json")
    slices = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert {each["name"] for each in slices if each["cat"] == "i/o tiles"} == {"fetch"}
    assert 2 * sum(each["args"].get("offchip_bytes", 0) for each in slices) == profile.summary()["offchip_bytes"]
    assert {each["args"].get("group") for each in slices} == {None, "tensor_parallel"}
    traced(profile, tmp_path)


def test_chips_overlap_and_a_copy_shows_on_both(tmp_path):
    _, tracks = traced(two_chip_profile(2), tmp_path)
    first, second = tracks["Chip 0", "Supersteps"], tracks["Chip 1", "Supersteps"]
    assert timed(first) == [("matmul", 0, 1000), ("copy", 1000, 200), ("matmul", 1200, 1000), ("copy", 2200, 200)]
    assert timed(second) == [("copy", 1000, 200), ("map", 1200, 400), ("copy", 2200, 200), ("map", 2400, 400)]
    assert first[0]["args"].items() >= {"split": "rows 2", "busy_tiles": 2, "balance": 0.75}.items()
    assert first[3]["args"].items() >= {"sent_bytes": 16, "received_bytes": 0, "to_chip": 1, "micro_batch": 1}.items()
    assert second[0]["args"].items() >= {"sent_bytes": 0, "received_bytes": 16, "from_chip": 0}.items()
    assert timed(tracks["Chip 1", "Micro-batches"]) == [("Micro-batch 0", 1000, 600), ("Micro-batch 1", 2200, 600)]
    assert timed(tracks["Chip 1", "Operators"])[1:3] == [("bias", 1200, 300), ("relu", 1500, 100)]
    assert timed(tracks["Chip 1", "Phases"])[:3] == [("sync", 1000, 50), ("link", 1050, 150), ("compute", 1200, 400)]
    assert [event["args"]["fullest tile"] for event in tracks["Chip 1", "memory"]] == [7, 70, 7, 70]


@pytest.mark.parametrize("clock_hz", [1e-3, 1.33e9, 1.85e9, 7e11, 1e15])
def test_slices_do_not_overlap_at_any_clock(tmp_path, clock_hz):
    _, tracks = traced(two_chip_profile(1 if clock_hz < 1 else 60, clock_hz), tmp_path)
    assert tracks["Chip 0", "Supersteps"][0]["dur"] == pytest.approx(1000 / clock_hz * 1e6, abs=1e-3)


def test_a_loop_is_one_slice_and_a_step_that_never_runs_is_none(tmp_path):
    profile = dataclasses.replace(two_chip_profile(1), spans=()).with_trips({0: 10**6, 2: 1}, exact=True)
    _, tracks = traced(profile, tmp_path)
    assert timed(tracks["Chip 0", "Supersteps"]) == [("matmul", 0, 10**9)]
    assert timed(tracks["Chip 1", "Supersteps"]) == [("map", 10**9, 400)]


def test_a_long_trace_is_cut_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_SUPERSTEPS", 10)
    trace, tracks = traced(two_chip_profile(1000), tmp_path)
    assert not trace["otherData"]["complete"]
    assert len(trace["traceEvents"]) < 120
    for chip, end in (("Chip 0", 1_200_000), ("Chip 1", 1_200_400)):
        *drawn, rest = tracks[chip, "Supersteps"]
        assert len(drawn) + rest["args"]["supersteps"] == 2000
        assert sum(timed([rest])[0][1:]) == end


def test_odd_names_stay_text_of_bounded_length(tmp_path):
    names = '"\\</script>é', "\x00\ud800", "x" * 10**6
    profile = dataclasses.replace(two_chip_profile(1), operators=tuple(Operator(name, name) for name in names))
    _, tracks = traced(profile, tmp_path)
    assert [event["name"] for event in tracks["Chip 1", "Operators"]][:2] == [names[0], r"\x00\ud800"]
    assert (tmp_path / "trace.json").stat().st_size < 10_000
