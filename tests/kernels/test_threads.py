import threading

import numpy as np
import pytest

import ipusim
from ipusim import expr, ops
from ipusim.kernels.threads import chunks, share, using_threads
from support.running import assert_same_bits, run_in_groups


@pytest.mark.parametrize("limit", [0, 1, 4, 7, 35, 36, 1000])
def test_chunks_cover_an_array_once(limit):
    visits = np.zeros((3, 5, 7), int)
    for chunk in chunks(visits.shape, limit):
        assert 1 <= visits[chunk].size <= max(limit, 1)
        visits[chunk] += 1
    assert (visits == 1).all()


def test_an_error_in_another_thread_reaches_the_caller():
    together = threading.Barrier(3, timeout=30)

    def work(_):
        together.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    caller, before = threading.current_thread(), threading.active_count()
    with pytest.raises(MemoryError), using_threads(3, lambda: None):
        share(work, range(3))
    assert threading.active_count() <= before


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
