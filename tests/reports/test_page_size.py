import numpy as np

import ipusim
from ipusim.reports import tile_arrays
from ipusim.reports.tile_arrays import pool_arrays


def test_the_page_of_resnet_50_is_under_10_mb_and_the_same_each_time(tmp_path):
    profile = ipusim.estimate("example:resnet50")
    ipusim.save_profile(profile, tmp_path / "p")
    ipusim.save_report(profile, tmp_path / "first.html")
    ipusim.save_report(ipusim.load_profile(tmp_path / "p"), tmp_path / "second.html")
    assert (tmp_path / "first.html").stat().st_size < 10**7
    assert (tmp_path / "first.html").read_bytes() == (tmp_path / "second.html").read_bytes()


def test_equal_arrays_are_kept_once():
    pool = pool_arrays([np.array(each) for each in ([1, 2], [3, 4, 5, 6], [1, 2])], tiles=2)
    assert pool == ([[1, 2], [3, 4, 5, 6]], [0, 1, 0], 1)


def test_too_many_figures_are_binned_within_each_chip_and_keep_their_largest(monkeypatch):
    monkeypatch.setattr(tile_arrays, "_MAX_FIGURES", 6)
    pool = pool_arrays([np.array([1, 9, 2, 3, 4]), np.array([0, 0, 0, 0, 7, 8, 0, 0, 0, 0])], tiles=5)
    assert pool == ([[9, 4], [0, 7, 8, 0]], [0, 1], 3)


def test_a_profile_prints_as_one_line():
    profile = ipusim.estimate("example:mlp", tiles=2)
    assert repr(profile).endswith(
        f"{profile.cycles.total:,} cycles in {len(profile.steps)} steps on gc200; does not fit>"
    )
