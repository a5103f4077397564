import dataclasses
import json
from pathlib import Path

import msgpack
import numpy as np
import pytest

import ipusim
from ipusim.profiling import terminal
from ipusim.profiling.listing import schedule_lines
from ipusim.reports.page_data import page_data

VERSION_1 = Path(__file__).parent.parent / "data" / "logsumexp_v1.profile"
VERSION_2 = VERSION_1.with_name("mlp_v2.profile")
VERSION_3 = VERSION_1.with_name("log_softmax_v3.profile")
VERSION_4 = VERSION_1.with_name("mesh_v4.profile")


def test_a_profile_comes_back_whole(tmp_path):
    profile = ipusim.estimate("example:mlp", tiles=7)
    ipusim.save_profile(profile, tmp_path / "p")
    np.testing.assert_equal(dataclasses.asdict(ipusim.load_profile(tmp_path / "p")), dataclasses.asdict(profile))


def test_a_file_of_version_1_opens():
    profile = ipusim.load_profile(VERSION_1)
    assert profile.summary()["ops"][0]["type"] == "ReduceLogSumExp"
    assert profile.steps[1].received_bytes.tolist() == [12, 0, 0, 0]


def test_a_file_of_version_2_opens_and_gives_the_summary_that_was_saved_with_it():
    profile = ipusim.load_profile(VERSION_2)
    saved = json.loads(VERSION_2.with_suffix(".json").read_text())
    saved["memory"]["offchip_bytes"] = 0  # Its summary has gained that key.
    summary = profile.summary()
    summary["ops"] = [{key: op[key] for key in saved["ops"][0]} for op in summary["ops"]]  # And its operators some.
    assert {key: summary[key] for key in saved} == saved
    assert (summary["program"], summary["cycles_by_pass"], summary["memory_by_role"]) == (None, {}, {})
    assert (profile.model, dict(profile.settings)["batch"], len(profile.memory.peak_bytes)) == ("mlp", "8", 2 * 4)
    assert {step.chips for step in profile.steps} == {(0,), (0, 1), (1,)}
    assert {event.micro_batch for event in profile.events()} == {0, 1}
    assert "on 4 tiles" in profile.steps[0].split
    assert ("fc1.bias", "resident") in [(life.name, life.kind) for life in profile.memory.lifetimes]


def test_a_file_of_version_3_opens_with_what_was_joined():
    (operator,) = ipusim.load_profile(VERSION_3).operators
    assert (operator.name, operator.type, operator.joined) == ("y", "LogSoftmax", ("shares", "y"))
    summary = ipusim.load_profile(VERSION_3).summary()
    assert summary["energy_joules"] is summary["ops"][0]["energy_joules"] is summary["mesh"] is None


def test_a_file_of_version_4_opens_with_its_mesh_and_energy():
    summary = ipusim.load_profile(VERSION_4).summary()
    assert (summary["mesh"]["width"], summary["mesh"]["max_hops"]) == (3, 3)
    assert summary["energy_joules"] > summary["energy_by_cause"]["idle"] > 0


def test_the_manual_names_every_field():
    manual = (Path(__file__).parents[2] / "docs" / "exports.md").read_text(encoding="utf-8")
    kinds = [kind for kind in vars(ipusim.profiling.profile).values() if dataclasses.is_dataclass(kind)]
    assert len(kinds) >= 8
    assert [field.name for kind in kinds for field in dataclasses.fields(kind) if f"`{field.name}`" not in manual] == []


def test_a_newer_or_foreign_file_is_named(tmp_path):
    (tmp_path / "newer").write_bytes(msgpack.packb({"format": "ipusim profile", "version": 99}))
    with pytest.raises(ipusim.Error, match="version 99"):
        ipusim.load_profile(tmp_path / "newer")
    with pytest.raises(ipusim.Error, match="not an ipusim profile"):
        ipusim.load_profile(__file__)


@pytest.mark.parametrize("file", [VERSION_1, VERSION_2, VERSION_4], ids=lambda file: file.stem)
def test_a_damaged_file_is_an_error_or_a_profile_that_can_be_shown(tmp_path, file):
    data, random, refused = file.read_bytes(), np.random.default_rng(0), 0
    for position in random.integers(len(data), size=150):
        for damaged in (data[:position], data[:position] + random.bytes(1) + data[position + 1 :]):
            (tmp_path / "p").write_bytes(damaged)
            try:
                profile = ipusim.load_profile(tmp_path / "p")
                terminal.summary(profile)
                assert list(schedule_lines(profile))
                json.dumps(page_data(profile, profile), allow_nan=False)
            except ipusim.Error:
                refused += 1
    assert refused >= 150
