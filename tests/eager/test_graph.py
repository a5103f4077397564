"""The public tile graph: mappings, compute sets, programs and their errors."""

import numpy as np
import pytest

import ipusim
from ipusim import Copy, Execute, If, Repeat, RepeatWhile, Sequence, expr, ops
from support.running import run_by_the_rules, run_function


@pytest.fixture
def graph():
    return ipusim.Graph(tiles=4)


def test_a_linear_mapping_keeps_128_bytes_on_a_tile_unless_spread():
    assert ipusim.Graph().variable(32).tile_mapping().max() == 0
    assert ipusim.Graph().variable(128, "float16").tile_mapping().max() == 1
    assert ipusim.Graph(spread=True).variable(32).tile_mapping().tolist() == list(range(32))


@pytest.mark.parametrize("shape", [(10_007,), (4096, 4096), (4, 25_088, 8), (3, 1_000_003), (1000, 7), (2000, 70)])
def test_a_linear_mapping_is_in_order_and_balanced(shape):
    graph = ipusim.Graph()
    x = graph.variable(shape)
    graph.map_linearly(x)
    owners = x.tile_mapping().ravel()
    assert (np.diff(owners) >= 0).all()
    assert owners[-1] < 1472
    assert np.bincount(owners).max() <= 2 * max(x.size / 1472, 32)


def test_later_pieces_of_a_mapping_override_earlier_ones(graph):
    x = graph.variable((2, 4))
    graph.set_tile_mapping(x, 0)
    graph.set_tile_mapping(x[:, 1::2], 3)
    graph.set_tile_mapping(x.transpose()[3], [1, 2])
    assert x.tile_mapping().tolist() == [[0, 3, 0, 1], [0, 3, 0, 2]]


def test_an_elementwise_result_and_an_unmapped_operand_follow_the_mapped_one(graph):
    x, y = graph.input("x", (4, 64)), graph.input("y", (4, 64))
    graph.map_blocked(x, (1, 4))
    graph.output("z", z := ops.add(y, x))
    np.testing.assert_array_equal(z.tile_mapping(), x.tile_mapping())
    assert ipusim.estimate(graph).summary()["exchange_bytes"] == 0


def test_a_broadcast_is_sent_once_and_received_by_all(graph):
    x, row = graph.input("x", (4, 8)), graph.input("row", 8)
    graph.map_blocked(x, (4, 1))
    graph.set_tile_mapping(row, 1)
    graph.output("y", ops.add(x, row))
    (step,) = ipusim.estimate(graph).steps
    assert step.sent_bytes.tolist() == [0, 32, 0, 0]
    assert step.received_bytes.tolist() == [32, 0, 32, 32]


def test_a_compute_set_reads_before_it_writes(graph):
    a, b = graph.input("a", 6), graph.input("b", 6)
    graph.set_tile_mapping(b, [0, 1, 2, 3, 0, 0])
    swap = graph.compute_set("swap")
    swap.map(lambda x: x, a, out=b)
    swap.map(lambda x: x, b[::-1], out=a)
    graph.add(Execute(swap))
    graph.output("both", ops.concatenate([a, b]))
    feeds = {"a": np.arange(6, dtype=np.float32), "b": np.arange(6, 12, dtype=np.float32)}
    assert run_by_the_rules(graph, feeds)[0]["both"].tolist() == [11, 10, 9, 8, 7, 6, 0, 1, 2, 3, 4, 5]
    assert feeds["a"].tolist() == [0, 1, 2, 3, 4, 5]


def test_variables_start_at_zero_and_those_with_an_initial_value_persist(graph):
    fresh, kept = graph.variable(3, "int32"), graph.variable(3, "int32", initial=[1, 2, 3])
    with graph.record() as body:
        ops.map(lambda x: x + 1, fresh[1:], out=fresh[1:])
        ops.add(kept, fresh, out=kept)
    graph.add(Repeat(2, Sequence(Repeat(2, body), Repeat(0, body))))
    graph.output("kept", kept)
    session = ipusim.Session(graph)
    first = session.run()["kept"]
    assert (first.tolist(), session.run()["kept"].tolist()) == ([1, 12, 13], [1, 22, 23])
    assert session.profile.summary()["supersteps"] == 8
    assert len(session.profile.steps) == 2


def test_a_value_that_a_loop_reads_is_live_throughout_the_loop(graph):
    x, total = graph.input("x", 32), graph.variable(32)
    with graph.record() as body:
        ops.add(total, x, out=total)
        ops.add(total, ops.scale(total, 1), out=total)
    graph.add(Repeat(3, body))
    graph.output("total", total)
    outputs, profile = run_by_the_rules(graph, {"x": np.ones(32, np.float32)})
    assert outputs["total"][0] == 14
    assert [int(step.live_bytes[0]) for step in profile.steps] == [256, 384, 384]


@pytest.mark.parametrize(("start", "steps"), [(1, 0), (6, 8), (27, 111)])
def test_control_flow_follows_the_data_and_the_run_counts_real_trips(graph, start, steps):
    n, count = graph.input("n", (), "int64"), graph.variable((), "int64")
    graph.set_tile_mapping(n, 3)
    going = ops.map(lambda n: n != 1, n)
    with graph.record() as halve:
        ops.map(lambda n: n / 2, n, out=n)
    with graph.record() as triple, graph.scope("triple"):
        ops.map(lambda n: n * 3, n, out=n)
        ops.map(lambda n: n + 1, n, out=n)
    with graph.record() as body:
        graph.add(If(ops.map(lambda n: n % 2 == 0, n), halve, triple))
        ops.map(lambda count: count + 1, count, out=count)
        ops.map(lambda n: n != 1, n, out=going)
    graph.add(RepeatWhile(going, body, trips=5))
    graph.output("count", count)

    outputs, profile = run_by_the_rules(graph, {"n": np.array(start)})

    assert outputs["count"] == steps == profile.steps[-1].trips
    assert profile.exact
    estimate = ipusim.estimate(graph)
    assert estimate.summary()["exact"] is False
    # An integer division makes halving the costlier branch.
    assert [step.trips for step in estimate.steps] == [1, 1, 5, 5, 5, 0, 0, 5, 5, 5]


def test_a_loop_that_never_ends_is_stopped(graph):
    graph.add(RepeatWhile(graph.constant(True), Sequence(), limit=50))
    with pytest.raises(ipusim.Error, match="has not ended after its limit of 50 trips"):
        ipusim.Session(graph).run()


def test_a_loop_may_take_exactly_its_limit_of_trips(graph):
    left = graph.input("left", (), "int32")
    going = ops.map(lambda left: left > 0, left)
    with graph.record() as body:
        ops.map(lambda left: left - 1, left, out=left)
        ops.map(lambda left: left > 0, left, out=going)
    graph.add(RepeatWhile(going, body, limit=3))
    graph.output("end", left)
    session = ipusim.Session(graph)
    assert session.run({"left": np.int32(3)})["end"] == 0
    with pytest.raises(ipusim.Error, match="limit of 3 trips"):
        session.run({"left": np.int32(4)})


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_users_vertex_sees_its_own_rows_and_is_charged_its_estimate(graph, vectorized):
    x, out = graph.input("x", (7, 2, 3)), graph.variable((7, 2))
    compute_set = graph.compute_set("range")
    vertex = ipusim.Vertex(lambda rows: np.ptp(rows, axis=-1), lambda shape: 1000 * shape[1], vectorized)
    compute_set.add_vertices(vertex, x, out=out)
    graph.add(Execute(compute_set))
    graph.output("out", out)
    values = np.random.default_rng(0).random((7, 2, 3), np.float32)

    outputs, profile = run_by_the_rules(graph, {"x": values})

    np.testing.assert_array_equal(outputs["out"], np.ptp(values, axis=-1))
    assert (profile.steps[0].compute_cycles // 1000).tolist() == [6, 6, 6, 3]
    assert profile.summary()["exchange_bytes"] == 0


def test_a_users_gradient_is_used_even_if_the_function_returns_its_argument():
    reverse = ops.with_gradient(lambda dy, y, x: [ops.scale(dy, -1)])(lambda x: x)
    assert run_function(lambda x: ops.gradients(reverse(x), [x])[0], np.ones(2), tiles=2).tolist() == [-1, -1]


def _vertex(graph, function, out):
    compute_set = graph.compute_set()
    compute_set.add_vertices(ipusim.Vertex(function, 1), graph.constant(np.ones((4, 4), np.float32)), out=out)
    graph.add(Execute(compute_set))


def _columns(graph, x):
    graph.map_blocked(x, (1, 4))
    return x


MISTAKES = {
    "mapping uses tile 4": lambda g, x: g.set_tile_mapping(x, 4),
    "mapping uses tile 15": lambda g, x: g.map_blocked(x, (4, 4)),
    "12 of the 16 elements of x are mapped to no tile": lambda g, x: (g.set_tile_mapping(x[0], 1), ops.atan(x)),
    "already in use": lambda g, x: (ops.atan(x), g.set_tile_mapping(x, 1)),
    "cannot write to the constant": lambda g, x: Copy(x, g.constant(np.ones((4, 4), np.float32))),
    "cannot write to padding": lambda g, x: Copy(x, x[1:].pad([(1, 0), (0, 0)])),
    "more than once": lambda g, x: g.add(Copy(x, x[0].broadcast_to((4, 4)))),
    "shapes and types must be the same": lambda g, x: Copy(x, x[0]),
    "belongs to another graph": lambda g, x: ops.add(x, ipusim.Graph().variable(4)),
    "is read but never written": lambda g, x: g.output("y", ops.atan(g.variable(3))),
    "do not broadcast": lambda g, x: ops.add(x, x[0, :3]),
    r"axis 2 is out of range for rank 2: it must be in \[-2, 1\]": lambda g, x: ops.reduce(x, "sum", 2),
    "belongs to another graph$": lambda g, x: g.add(Execute(ipusim.Graph().compute_set())),
    "300 is not a number of type int8": lambda g, x: g.full(2, 300, "int8"),
    "not True": lambda g, x: x[True],
    "cannot reshape": lambda g, x: x.reshape(5, -1),
    "index 4 is out of range": lambda g, x: x[4],
    "neither true nor false": lambda g, x: ops.map(lambda v: v if v > 0 else -v, x),
    "exp does not take int32": lambda g, x: ops.map(expr.exp, ops.cast(x, "int32")),
    "cannot store bool": lambda g, x: ops.map(lambda v: v > 0, x, out=x),
    "must be an operand of the map": lambda g, x: ops.map(lambda v: v + x, x),
    "cannot hold complex64": lambda g, x: g.variable(2, "complex64"),
    "wrap it in Execute": lambda g, x: g.add(g.compute_set()),
    "must be a bool tensor of one element": lambda g, x: If(x, Sequence()),
    "whole number of trips": lambda g, x: Repeat(-1, Sequence()),
    "does one contain itself": lambda g, x: g.add(g.program),
    "inner sizes must agree": lambda g, x: ops.matmul(x, x[:3]),
    "not a ndarray; Graph.constant": lambda g, x: ops.matmul(x, np.ones((4, 4), np.float32)),
    "not a list; Graph.constant": lambda g, x: ops.gather(x, [0]),
    "a pair for each of 2 axes": lambda g, x: ops.conv(x[None, None], x[None, None], padding=(1, 1)),
    "takes a pair of widths": lambda g, x: x.pad((1, 1)),
    "takes a list of tensors": lambda g, x: ops.gradients(ops.atan(x), x),
    "Execute takes a compute set, not a Sequence": lambda g, x: Execute(Sequence()),
    "must be mapped to one tile": lambda g, x: _vertex(g, np.sort, _columns(g, x)),
    r"returned float32\[\], but its output is float32\[4\]": lambda g, x: _vertex(g, np.sum, x),
    "raised ZeroDivisionError": lambda g, x: _vertex(g, lambda _: 1 / 0, x),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(graph, message):
    def attempt():
        MISTAKES[message](graph, graph.input("x", (4, 4)))
        ipusim.Session(graph).run({"x": np.ones((4, 4), np.float32)})

    with pytest.raises(ipusim.Error, match=message):
        attempt()
