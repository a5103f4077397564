"""Programs that overwrite what they read, in which a pass must leave the order of reads and writes alone."""

from dataclasses import replace

import numpy as np

import ipusim
from ipusim import expr, ops
from ipusim.graph.tile_graph import Place
from ipusim.scheduler.chips.pipeline import staged
from support.running import run_by_the_rules

X = np.arange(1, 7, dtype=np.float32)


def test_a_map_is_not_fused_past_a_write_to_its_operand():
    graph = ipusim.Graph(tiles=2, spread=True, fuse=True)
    x = graph.input("x", 6)
    doubled = ops.map(lambda x: x * 2, x)
    ops.map(lambda x: -x, x, out=x)
    graph.output("y", ops.map(lambda doubled: doubled + 1, doubled))
    graph.output("negated", x)
    np.testing.assert_array_equal(run_by_the_rules(graph, {"x": X})[0]["y"], 2 * X + 1)


def test_a_loops_last_step_does_not_take_over_what_the_next_trip_reads():
    graph = ipusim.Graph(tiles=2, spread=True, in_place=True)
    x = graph.input("x", 6)
    with graph.record() as body:
        doubled = ops.map(lambda x: x * 2, x)
    graph.add(ipusim.Repeat(3, body))
    graph.output("y", doubled)
    np.testing.assert_array_equal(run_by_the_rules(graph, {"x": X})[0]["y"], 2 * X)


def test_a_map_does_not_take_over_an_operand_that_it_also_reads_in_another_order():
    """The host would copy the operand first and so get the right values, but a tile has no room for that copy."""

    def live_bytes(function):
        graph = ipusim.Graph(tiles=1, in_place=True)
        graph.output("y", function(graph.input("x", 64)))
        return int(ipusim.estimate(graph).steps[0].live_bytes[0])

    assert live_bytes(lambda x: ops.scale(x, 2)) == 256
    assert live_bytes(lambda x: ops.add(x, x[::-1])) == 2 * 256


def test_another_chip_reads_the_present_value_of_a_variable_that_persists():
    def build(graph):
        count = graph.variable(6, initial=X)
        with graph.scope("step"):
            ops.map(lambda count: count + 1, count, out=count)
        with graph.scope("read"):
            graph.output("y", ops.map(lambda count: count * 10, count))

    session = ipusim.Session(build, tiles=2, ipus=2, pins={"step": 0, "read": 1})
    for runs in (1, 2):
        np.testing.assert_array_equal(session.run()["y"], 10 * (X + runs))


def test_a_stage_overwrites_a_variable_only_after_the_stages_that_read_it():
    graph = ipusim.Graph(tiles=1)
    x = graph.input("x", 6)
    value = ops.map(expr.sin, x)
    graph.output("before", ops.map(expr.exp, value))
    ops.map(expr.cos, x, out=value)
    graph.output("after", value)
    tasks = [replace(task, place=Place(chip)) for task, chip in zip(graph.tile_graph().tasks, (0, 1, 0), strict=True)]
    assert [(task.place.chip, task.place.stage) for task in staged(tasks, (), 2, ())] == [(0, 0), (1, 1), (0, 2)]
