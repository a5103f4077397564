"""Sessions in several threads."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import threadpoolctl

import ipusim
from support.running import assert_same_bits
from support.training import EVERY_KIND_OF_STATE, batch, dropout_net

MODEL = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    g (float[n, 8] x) => (float[n, n] y) { t = Transpose(x) a = MatMul(x, t) b = Softmax(a) y = MatMul(b, a) }
""")
SMALL = {"tiles": 4, "spread": True}


@pytest.fixture(autouse=True)
def _frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def in_threads(function, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))


def feeds(number, rows=5):
    return {"x": np.random.default_rng(number).standard_normal((rows, 8), np.float32)}


def test_threads_that_share_a_session_get_their_own_outputs_and_profiles():
    def use(session, number):
        inputs = feeds(number, 2 + number % 3)
        outputs = session.run(inputs)
        others = (session.estimate, session.remedies, session.numerics, session.load, lambda _: session.close())
        cycles = session.profile.cycles
        others[number % 5](inputs)
        return outputs["y"].tobytes(), cycles

    shared, alone = ipusim.Session(MODEL, **SMALL), ipusim.Session(MODEL, **SMALL)
    assert in_threads(lambda number: use(shared, number), range(20)) == [use(alone, number) for number in range(20)]


def test_a_prepared_model_can_be_shared():
    prepared = ipusim.backend.prepare(MODEL, **SMALL)

    def run(number):
        return prepared.run(feeds(number))[0].tobytes()

    expected = list(map(run, range(40)))
    assert in_threads(run, range(40)) == expected


def test_a_thread_keeps_its_profile_and_one_that_has_not_run_gets_the_latest():
    session = ipusim.Session(MODEL, **SMALL)
    session.run(feeds(0, 2))
    in_threads(session.run, [feeds(0, 3)])
    assert session.profile.samples == 2
    assert in_threads(lambda _: session.profile.samples, [0]) == [3]


def test_threads_that_train_together_take_whole_steps(tmp_path):
    shared, alone = (ipusim.TrainingSession(dropout_net(), **EVERY_KIND_OF_STATE) for _ in range(2))

    def step(number):
        result = shared.step(*batch(0))
        (shared.weights, lambda: shared.save_checkpoint(tmp_path / "state"), shared.close)[number % 3]()
        return result

    expected = [alone.step(*batch(0)) for _ in range(12)]
    assert sorted(in_threads(step, range(12)), key=repr) == sorted(expected, key=repr)
    assert_same_bits(shared.weights(), alone.weights())


@pytest.mark.parametrize("gradients", [[], ["x"]])
def test_sessions_in_different_threads_can_share_a_graph(gradients):
    def built():
        graph = ipusim.Graph(**SMALL)
        x = graph.input("x", (5, 8))
        graph.output("y", ipusim.ops.softmax(ipusim.ops.matmul(x, x.transpose()), 1))
        return graph

    def run(graph):
        session = ipusim.Session(graph, gradients=gradients)
        return [y.tobytes() for y in session.run(feeds(0)).values()], session.profile.summary()

    assert in_threads(run, [built()] * 8) == [run(built())] * 8


def blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


def test_blas_has_one_thread_until_the_last_of_overlapping_runs_ends():
    second_runs, first_ended, seen = threading.Event(), threading.Event(), []

    def first_progress(task, *_):
        if task == "Running" and not started:
            started.append(pool.submit(ipusim.Session(MODEL, progress=second_progress, **SMALL).run, feeds(0)))
            assert second_runs.wait(60)

    def second_progress(task, *_):
        if task == "Running":
            second_runs.set()
            assert first_ended.wait(60)
            seen.append(blas_threads())

    started = []
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        ipusim.Session(MODEL, progress=first_progress, **SMALL).run(feeds(0))
        first_ended.set()
        started[0].result()
        assert 1 in seen[0]
        assert blas_threads() == {2}


def test_a_new_session_can_be_copied():
    session = ipusim.Session(MODEL, **SMALL)
    assert_same_bits(copy.deepcopy(session).run(feeds(0)), session.run(feeds(0)))
