import numpy as np
import pytest

import ipusim
from ipusim import ops


def test_the_hosts_arrays_are_never_written_to():
    graph = ipusim.Graph(tiles=3)
    whole, part = graph.input("whole", 40_000), graph.input("part", 40_000)
    ops.scale(whole, 2, out=whole)
    ops.scale(part[:5], 2, out=part[:5])
    graph.output("y", ops.add(whole, part))
    session, ones = ipusim.Session(graph), np.ones(40_000, np.float32)
    ones.flags.writeable = False
    for _ in range(2):
        np.testing.assert_array_equal(session.run({"whole": ones, "part": ones})["y"], 3 + (np.arange(40_000) < 5))


def test_the_one_element_of_an_input_that_is_not_overwritten_keeps_its_value():
    graph = ipusim.Graph(tiles=1)
    x = graph.input("x", 5)
    ops.scale(x[1:], 2, out=x[1:])
    graph.output("y", x)
    assert ipusim.Session(graph).run({"x": np.float32([7.25, 1, 2, 3, 4])})["y"].tolist() == [7.25, 2, 4, 6, 8]


def test_a_map_reads_all_of_a_long_operand_before_it_overwrites_it_in_another_order():
    """It is longer than the chunks that a kernel works in, and it is in the group's own memory."""
    graph, values = ipusim.Graph(tiles=8), np.arange(300_000, dtype=np.float32)
    x = ops.scale(graph.input("x", values.shape), 2)
    ops.map(lambda x: x + 1, x[::-1], out=x)
    graph.output("y", x)
    np.testing.assert_array_equal(ipusim.Session(graph).run({"x": values})["y"], 2 * values[::-1] + 1)


def test_an_output_that_starts_at_zero_does_so_in_every_run():
    graph = ipusim.Graph(tiles=1)
    total = graph.variable(2)
    ops.add(total, graph.input("x", 2), out=total)
    graph.output("total", total)
    session = ipusim.Session(graph)
    assert [session.run({"x": np.float32([1, 2])})["total"].tolist() for _ in range(2)] == [[1, 2], [1, 2]]


def test_a_run_that_fails_uses_up_none_of_stochastic_roundings_draws():
    def build(graph):
        rounded = ops.cast(graph.input("x", 200), "float16")
        graph.output("y", ops.gather(rounded, graph.input("places", 200, "int32")))

    calm, disturbed = (ipusim.Session(build, tiles=1, stochastic_rounding=True) for _ in range(2))
    # Halfway between two float16 numbers.
    feeds = {"x": np.full(200, 1 + 2**-11, np.float32), "places": np.arange(200, dtype=np.int32)}
    with pytest.raises(ipusim.Error, match="outside"):
        disturbed.run(feeds | {"places": feeds["places"] + 1})
    expected = calm.run(feeds)["y"]
    assert set(expected.tolist()) == {1, 1 + 2**-10}
    np.testing.assert_array_equal(disturbed.run(feeds)["y"], expected)
