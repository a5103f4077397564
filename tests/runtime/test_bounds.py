import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipusim
from ipusim.runtime.bounds import choose_bounds, cut
from support.running import schedule_of


def fullest(held, bounds):
    return max((held[start:stop] + 1).sum() for start, stop in itertools.pairwise(bounds))


@given(st.integers(1, 6), st.integers(1, 4), st.data())
def test_groups_are_balanced_and_chips_stay_whole_wherever_any_cut_allows_both(chips, per_chip, data):
    tiles = chips * per_chip
    held = np.array(data.draw(st.lists(st.sampled_from([0, 70, 100, 130, 900]), min_size=tiles, max_size=tiles)))
    groups = data.draw(st.integers(1, tiles))
    bounds, share = cut(held, groups, chips), (held + 1).sum() / groups
    assert (bounds[0], bounds[-1], len(bounds)) == (0, tiles, groups + 1)
    assert min(np.diff(bounds)) > 0
    assert fullest(held, bounds) <= max(1.4 * share, share + held.max() + 1)
    whole = ((0, *inner, tiles) for inner in itertools.combinations(range(per_chip, tiles, per_chip), groups - 1))
    if any(fullest(held, each) < 1.399 * share for each in whole):
        assert not any(bound % per_chip for bound in bounds)


@pytest.mark.parametrize(
    ("chips", "groups", "expected"),
    [
        ([16, 16, 34, 34], 4, (0, 100, 200, 300, 400)),
        ([50, 50], 4, (0, 50, 100, 150, 200)),
        ([75, 25], 4, (0, 33, 67, 100, 200)),
        ([10, 10, 20, 40], 2, (0, 300, 400)),
    ],
)
def test_a_chip_is_cut_only_to_share_out_its_data(chips, groups, expected):
    assert cut(np.repeat(chips, 100) * 1000, groups, len(chips)) == expected


@pytest.mark.parametrize(("small_bytes", "expected"), [(1 << 30, (0, 4, 8)), (1000, (0, 2, 8))])
def test_chips_are_dealt_out_evenly_unless_a_group_would_hold_much(monkeypatch, small_bytes, expected):
    monkeypatch.setattr("ipusim.runtime.bounds._SMALL_BYTES", small_bytes)
    graph = ipusim.Graph(tiles=8)
    weights = graph.constant(np.ones((4, 100), np.float32))
    graph.set_tile_mapping(weights, [[0], [1], [2], [3]])
    graph.output("weights", weights)
    assert choose_bounds(replace(schedule_of(graph), chips=2), 2) == expected


def test_inputs_count_as_weights_do():
    graph = ipusim.Graph(tiles=8)
    weights, x = graph.constant(np.ones((2, 64), np.float32)), graph.input("x", (2, 64))
    graph.set_tile_mapping(weights, [[0], [1]])
    graph.set_tile_mapping(x, [[2], [3]])
    graph.output("weights", weights)
    graph.output("x", x)
    assert choose_bounds(schedule_of(graph), 4) == (0, 1, 2, 3, 8)
