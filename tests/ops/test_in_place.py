"""Copies, lookups and updates that cost what they touch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim import ops
from support.effort import examples
from support.running import run_by_the_rules


@settings(max_examples=examples(40))
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.sampled_from(["none", "linear", "blocked", "random"]),
    st.data(),
)
def test_rows_are_written_and_read_under_any_mapping(shape, mapping, data):
    axis, tiles = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.sampled_from([1, 3, 8]))
    random, graph = np.random.default_rng(0), ipusim.Graph(tiles=tiles, spread=True)
    first = random.standard_normal(shape, np.float32)
    x = graph.variable(shape, initial=first)
    if mapping == "linear":
        graph.map_linearly(x)
    elif mapping == "blocked":
        graph.map_blocked(x, [min(tiles, size) if n == axis else 1 for n, size in enumerate(shape)])
    elif mapping == "random":
        graph.set_tile_mapping(x, random.integers(tiles, size=shape))
    places = {name: random.integers(-shape[axis], shape[axis], 3) for name in ("written", "read")}
    feeds = places | {"rows": random.standard_normal(first.take(places["written"], axis).shape, np.float32)}
    inputs = {name: graph.input(name, value.shape, value.dtype) for name, value in feeds.items()}
    ops.scatter_into(x, inputs["written"], inputs["rows"], axis)
    graph.output("x", x)
    graph.output("y", ops.gather(x, inputs["read"], axis))

    outputs, _ = run_by_the_rules(graph, feeds)

    np.moveaxis(first, axis, 0)[places["written"]] = np.moveaxis(feeds["rows"], axis, 0)
    np.testing.assert_array_equal(outputs["x"], first)
    np.testing.assert_array_equal(outputs["y"], first.take(places["read"], axis))


@pytest.mark.parametrize("grid", [None, (8, 8), (64, 1)])
def test_a_row_of_a_longer_table_costs_no_more(grid):
    def profile(rows):
        graph = ipusim.Graph(tiles=64)
        table, at = graph.variable((rows, 256), initial=0), graph.input("at", 1, "int32")
        if grid:
            graph.map_blocked(table, grid)
        ops.scatter_into(table, at, graph.input("row", (1, 256)))
        graph.output("y", ops.gather(table, at))
        return ipusim.estimate(graph)

    short, long = profile(1024), profile(32_768)
    assert long.cycles.total <= short.cycles.total
    assert long.summary()["exchange_bytes"] < 32_768 * 256 * 4 / 100


@pytest.mark.parametrize("rows", [4, 0])
def test_a_lookup_finds_the_padding_of_a_table(rows):
    graph, values = ipusim.Graph(tiles=2), np.ones((4, 8), np.float32)
    x = graph.input("x", (4, 8))
    graph.map_blocked(x, (2, 1))
    graph.output("y", ops.gather(x[:rows].pad([(0, 2), (0, 0)], 7), graph.input("at", 1, "int64")))
    assert (run_by_the_rules(graph, {"x": values, "at": np.array([-1])})[0]["y"] == 7).all()


def test_only_a_whole_variable_is_updated():
    graph = ipusim.Graph(tiles=2)
    at, row = graph.input("at", 1, "int32"), graph.input("row", (1, 4))
    for x in (graph.constant(np.ones((3, 4), np.float32)), graph.variable((6, 4))[::2]):
        with pytest.raises(ipusim.Error, match="only a whole variable"):
            ops.scatter_into(x, at, row)
    with pytest.raises(ipusim.Error, match="updates like what they read"):
        ops.scatter_into(graph.variable((3, 5)), at, row)


def copied(build):
    graph = ipusim.Graph(tiles=2)
    x, y = graph.input("x", 4096), graph.variable(4096)
    graph.set_tile_mapping(x, 0)
    graph.set_tile_mapping(y, 1)
    build(graph, x, y)
    graph.output("y", y)
    return ipusim.estimate(graph).steps[-1]


def test_a_copy_between_tiles_lands_in_place():
    copy = copied(lambda graph, x, y: graph.add(ipusim.Copy(x, y)))
    negation = copied(lambda _, x, y: ops.map(lambda x: -x, x, out=y))
    assert (copy.cycles.compute, copy.cycles.exchange) == (0, negation.cycles.exchange)
    assert (copy.live_bytes[1], negation.live_bytes[1]) == (4096 * 4, 2 * 4096 * 4)


def test_a_copy_within_one_variable_needs_a_buffer():
    graph = ipusim.Graph(tiles=2)
    x = graph.input("x", 4096)
    graph.map_blocked(x, 2)
    graph.add(ipusim.Copy(x[::-1], x))
    graph.output("x", x)
    (step,) = ipusim.estimate(graph).steps
    assert step.live_bytes.tolist() == [4096 * 4] * 2
