import dataclasses
from pathlib import Path

import msgpack
import numpy as np
import pytest

import ipusim
from ipusim.profiling import terminal

VERSION_1 = Path(__file__).parent.parent / "data" / "logsumexp_v1.profile"


def test_a_profile_comes_back_whole(tmp_path):
    profile = ipusim.estimate("example:mlp", tiles=7)
    ipusim.save_profile(profile, tmp_path / "p")
    np.testing.assert_equal(dataclasses.asdict(ipusim.load_profile(tmp_path / "p")), dataclasses.asdict(profile))


def test_a_file_of_version_1_opens():
    profile = ipusim.load_profile(VERSION_1)
    assert profile.summary()["ops"][0]["type"] == "ReduceLogSumExp"
    assert profile.steps[1].received_bytes.tolist() == [12, 0, 0, 0]


def test_a_newer_or_foreign_file_is_named(tmp_path):
    (tmp_path / "newer").write_bytes(msgpack.packb({"format": "ipusim profile", "version": 99}))
    with pytest.raises(ipusim.Error, match="version 99"):
        ipusim.load_profile(tmp_path / "newer")
    with pytest.raises(ipusim.Error, match="not an ipusim profile"):
        ipusim.load_profile(__file__)


def test_a_damaged_file_is_an_error_or_a_profile_that_can_be_shown(tmp_path):
    data, random, refused = VERSION_1.read_bytes(), np.random.default_rng(0), 0
    for position in random.integers(len(data), size=150):
        for damaged in (data[:position], data[:position] + random.bytes(1) + data[position + 1 :]):
            (tmp_path / "p").write_bytes(damaged)
            try:
                terminal.summary(ipusim.load_profile(tmp_path / "p"))
            except ipusim.Error:
                refused += 1
    assert refused >= 150
