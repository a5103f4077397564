"""The rules of the machine, on real Ray actors and on in-process groups of one tile."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import ipusim
from ipusim.runtime.ray.backend import RayBackend
from ipusim.runtime.ray.connection import connect
from support.chips import feeds_for, residual_network, text_model
from support.irregular import Countdown
from support.models import onnxruntime_outputs
from support.nodes import Constant, model_of, one_node
from support.running import assert_same_bits, graph_of, run_by_the_rules, run_in_groups
from support.sized import masked, rows, speech
from support.systems import language_model, tokens

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="module")
def ray():
    """One private Ray for all the sessions of this file."""
    with connect():
        import ray

        yield ray


def network():
    """Convolution halos and strides, pooling, a lookup, attention heads, a prime-sized axis and a log-sum-exp."""
    random = np.random.default_rng(0)
    feeds = {"image": random.standard_normal((2, 3, 13, 17), np.float32), "ids": random.integers(0, 31, (2, 12))}
    shapes = {"filters": (12, 3, 3, 3), "table": (31, 12), "dense": (144, 37)}
    constants = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    constants |= {"heads": np.array([2, 12, 3, 4]), "last": np.array([-1])}
    node = helper.make_node
    nodes = [
        node("Conv", ["image", "filters"], ["features"], strides=[2, 2], pads=[1, 1, 1, 1]),
        node("MaxPool", ["features"], ["pooled"], kernel_shape=[3, 3], strides=[2, 2]),
        node("Reshape", ["pooled", "heads"], ["split"]),
        node("Transpose", ["split"], ["queries"], perm=[0, 2, 1, 3]),
        node("Gather", ["table", "ids"], ["words"]),
        node("Reshape", ["words", "heads"], ["word_heads"]),
        node("Transpose", ["word_heads"], ["keys"], perm=[0, 2, 3, 1]),
        node("MatMul", ["queries", "keys"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "queries"], ["mixed"]),
        node("Flatten", ["mixed"], ["flat"]),
        node("MatMul", ["flat", "dense"], ["logits"]),
        node("Atan", ["logits"], ["bent"]),
        node("ReduceLogSumExp", ["bent", "last"], ["y"]),
    ]
    return model_of(nodes, feeds, ["y", "bent"], constants), feeds


def per_tile(profile):
    fields = ("compute_cycles", "exchange_cycles", "received_bytes", "sent_bytes", "live_bytes")
    return [[getattr(step, name).tolist() for name in fields] for step in profile.steps]


@pytest.mark.parametrize(("tiles", "actors", "precision"), [(4, 2, "float32"), (4, 4, "float32"), (1472, 2, "float16")])
def test_actors_give_the_local_bits_and_profile(ray, tiles, actors, precision):
    model, feeds = network()
    options = {"tiles": tiles, "spread": True, "precision": precision}
    local = ipusim.Session(model, **options)
    with ipusim.Session(model, backend="ray", actors=actors, **options) as remote:
        for values in (feeds, feeds | {"image": -feeds["image"]}):
            assert_same_bits(remote.run(values), local.run(values))
        assert remote.profile.summary() == local.profile.summary() == ipusim.estimate(model, **options).summary()
        assert per_tile(remote.profile) == per_tile(local.profile)


@pytest.mark.parametrize("actors", [2, pytest.param(4, marks=pytest.mark.thorough)])
def test_actors_count_the_cycles_of_uneven_vertices_on_workers(ray, actors):
    case = Countdown(tiles=4, seed=1, is_placed=True)
    with ipusim.Session(case.graph, backend="ray", actors=actors) as remote:
        with pytest.raises(ipusim.Error, match="cycles that the vertex count_down returns must be from 0"):
            remote.run({"left": np.where(case.left == case.left.max(), 2**30, case.left).astype(np.int32)})
        case.check(remote.run({"left": case.left}), remote.profile)


def test_actors_train_a_replicated_pipeline_to_the_local_bits(ray):
    options = {"tiles": 2, "spread": True, "ipus": 2, "micro_batches": 3, "replicas": 2, "recompute": True}
    model, batch = residual_network(), (feeds_for(6), np.arange(6) % 5)
    local = ipusim.TrainingSession(model, ipusim.Adam(), **options)
    with ipusim.TrainingSession(model, ipusim.Adam(), backend="ray", actors=3, **options) as remote:
        assert [remote.step(*batch) for _ in range(2)] == [local.step(*batch) for _ in range(2)]
        assert_same_bits(remote.weights(), local.weights())
        assert remote.profile.summary() == local.profile.summary()


@pytest.mark.parametrize(
    "system",
    [
        {"tensor_parallel": 2, "replicas": 2, "shard_optimizer": True, "offload": ["optimizer"], "io_tiles": 1},
        pytest.param(
            {"tensor_parallel": 3, "ipus": 2, "micro_batches": 2, "offload": ["weights"]}, marks=pytest.mark.thorough
        ),
    ],
    ids=["sharded", "streamed"],
)
def test_actors_train_a_whole_system_to_the_local_bits(ray, system):
    options = {"tiles": 3, "spread": True, "precision": "float16", "stochastic_rounding": True, **system}
    model, batch = language_model(dropout=True), tokens(2)
    local = ipusim.TrainingSession(model, ipusim.LAMB(), **options)
    with ipusim.TrainingSession(model, ipusim.LAMB(), backend="ray", actors=3, **options) as remote:
        assert [remote.step(*batch) for _ in range(2)] == [local.step(*batch) for _ in range(2)]
        assert_same_bits(remote.weights(), local.weights())
        assert remote.profile.summary() == local.profile.summary()


def test_actors_carry_state_from_run_to_run_with_the_local_bits(ray):
    text = "g (float[n, 8] x, float[n, 8] h) => (float[n, 8] y, float[n, 8] next) { next = Add(h, x) y = Tanh(next) }"
    options = {"state": {"next": "h"}, "tiles": 3, "spread": True, "ipus": 2, "micro_batches": 2, "replicas": 2}
    local, x = ipusim.Session(text_model(text), **options), np.arange(32, dtype=np.float32).reshape(4, 8) / 64
    with ipusim.Session(text_model(text), backend="ray", actors=2, **options) as session:
        for feeds in ({"x": x}, {"x": x}, {"x": x, "h": -x}, {"x": x}):
            assert_same_bits(session.run(feeds), local.run(feeds))
    assert_same_bits(session.state(), local.state())


def test_actors_stop_at_a_size_that_is_new_and_train_to_the_local_bits(ray):
    options = {"loss": "mse", "trainable": ["w", "v"], "tiles": 3, "spread": True, "ipus": 2}
    local = ipusim.TrainingSession(masked(), ipusim.Adam(0.1), **options)
    with ipusim.TrainingSession(masked(), ipusim.Adam(0.1), backend="ray", actors=3, **options) as session:
        for feeds in map(rows, (0, 1, 2)):
            labels = np.ones((np.sum(feeds["x"] @ local.weights()["w"][:, 0] > 0), 4), np.float32)
            assert session.step(feeds, labels) == local.step(feeds, labels)
        assert_same_bits(session.weights(), local.weights())
    local = ipusim.Session(speech(), tiles=3, spread=True)
    with ipusim.Session(speech(), backend="ray", actors=3, tiles=3, spread=True) as session:
        for feeds in map(rows, (0, 1, 0)):
            assert_same_bits(session.run(feeds), local.run(feeds))


@pytest.mark.parametrize("tiles", [4, 37])
def test_each_tile_is_delivered_what_the_profile_counts(tiles):
    model, feeds = network()
    outputs, profile = run_by_the_rules(graph_of(model, feeds, tiles=tiles, spread=True), feeds)
    assert profile.summary()["exchange_bytes"] > 0
    np.testing.assert_allclose(outputs["bent"], onnxruntime_outputs(model, feeds)["bent"], atol=1e-5)


def test_nans_of_either_sign_give_the_same_bits_in_any_grouping():
    signs = np.random.default_rng(0).choice([-1, 1], (2, 67))
    model, feeds = one_node("Add", *np.copysign(np.nan, signs).astype(np.float32))
    (y,) = run_by_the_rules(graph_of(model, feeds, tiles=7, spread=True), feeds)[0].values()
    assert y.tobytes() == np.full(67, np.nan, np.float32).tobytes()


def test_a_tile_that_is_denied_its_messages_cannot_compute(monkeypatch):
    model, feeds = network()
    monkeypatch.setattr("ipusim.runtime.group.TileGroup.send", lambda *_: {})
    with pytest.raises(KeyError):
        run_in_groups(graph_of(model, feeds, tiles=4, spread=True), feeds, 4)


def test_log_sum_exp_over_a_sharded_axis_exchanges_its_max_and_its_sum():
    model, feeds = one_node("ReduceLogSumExp", np.linspace(0, 9, 4096, dtype=np.float32), Constant([0]))
    _, profile = run_by_the_rules(graph_of(model, feeds, tiles=4), feeds)
    exchanges = [(step.name, step.received_bytes.tolist()) for step in profile.steps if step.received_bytes.any()]
    assert exchanges == [
        ("max across tiles", [12, 0, 0, 0]),
        ("sum on each tile", [0, 4, 4, 4]),
        ("sum across tiles", [12, 0, 0, 0]),
    ]


def test_actors_keep_their_own_share_of_the_weights_between_runs(ray, monkeypatch):
    weights = np.ones((256, 256), np.float32)
    model, feeds = one_node("MatMul", np.ones((8, 256), np.float32), Constant(weights))
    with ipusim.Session(model, tiles=8, backend="ray", actors=2) as session:
        session.run(feeds)
        monkeypatch.delattr(RayBackend, "store")
        assert (session.run(feeds)["y"] == 256).all()
        assert (
            ray.get([actor.held_bytes.remote() for actor in session._runner._engine._backend.actors])
            == [weights.nbytes // 2] * 2
        )


def test_a_failure_on_the_actors_is_an_error_and_the_session_goes_on(ray):
    model, feeds = network()
    with ipusim.Session(model, tiles=4, spread=True, backend="ray") as session:
        expected = session.run(feeds)
        bad = feeds["ids"].copy()
        bad[1, -1] = 31
        with pytest.raises(ipusim.Error, match="Gather node words: index 31 is outside"):
            session.run(feeds | {"ids": bad})
        assert_same_bits(session.run(feeds), expected)
        ray.kill(session._runner._engine._backend.actors[1])
        assert_same_bits(session.run(feeds), expected)


@pytest.mark.parametrize(
    "name",
    [
        "tile_graph",
        pytest.param("heat_equation", marks=pytest.mark.thorough),
        "custom_vertex",
        "custom_operator",
        "sparse_product",
    ],
)
def test_an_example_prints_the_same_on_both_backends(ray, name, monkeypatch, capsys):
    printed = []
    for backend in ("local", "ray"):
        monkeypatch.setattr(sys, "argv", [name, backend])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != ""
