import threading
from unittest import mock

import pytest

import ipusim
from ipusim import expr, ops
from ipusim.jit import routines
from support.running import assert_same_bits, run_in_groups


def large_steps(graph):
    x = ops.conv(graph.input("x", (3, 8, 50, 50)), graph.input("w", (48, 8, 3, 3))).reshape(-1, 96)
    y = ops.softmax(ops.map(expr.erf, ops.matmul(x, graph.input("v", (96, 130)))), 1)
    graph.output("y", y.transpose())
    graph.output("sums", ops.reduce(y, "sum", 0))


@pytest.mark.parametrize("options", [{}, {"precision": "float16", "stochastic_rounding": True}])
def test_threads_and_reused_buffers_change_no_bit(options):
    large_steps(graph := ipusim.Graph(tiles=48, **options))
    one, many = ipusim.Session(graph, threads=1), ipusim.Session(graph, threads=5)
    inputs = one.random_inputs()
    first = one.run(inputs)
    assert_same_bits(many.run(inputs), first)
    assert_same_bits(run_in_groups(graph, inputs, 5)[0], first)
    kept = {name: value.copy() for name, value in (first | inputs).items()}
    one.run({name: -value for name, value in inputs.items()})
    assert_same_bits(first | inputs, kept)


@pytest.mark.parametrize("keywords", [{"threads": 0}, {"threads": 1.5}, {"threads": 2, "backend": "ray"}])
def test_a_bad_count_of_threads_is_refused(keywords):
    with pytest.raises(ipusim.Error, match="threads"):
        ipusim.Session("example:logsumexp", **keywords)


def test_a_long_call_is_cut_up_without_changing_a_bit():
    large_steps(graph := ipusim.Graph(tiles=48))
    inputs = ipusim.Session(graph).random_inputs()
    expected = ipusim.Session(graph, threads=1).run(inputs)
    with mock.patch.object(routines, "_UNBROKEN_CYCLES", 100_000):
        assert_same_bits(ipusim.Session(graph, threads=3).run(inputs), expected)


def test_no_helper_outlives_a_run_that_is_interrupted():
    def interrupt(task, done, total):
        if task == "Running" and threading.active_count() == before + 2:
            raise KeyboardInterrupt

    large_steps(graph := ipusim.Graph(tiles=48))
    session, before = ipusim.Session(graph, threads=3, progress=interrupt), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        session.run(session.random_inputs())
    assert threading.active_count() == before
