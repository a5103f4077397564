"""The sharded and the offloaded optimiser, the sliced loss, and weights that span chips."""

import numpy as np
import pytest

import ipusim
from support.chips import text_model
from support.running import assert_same_bits
from support.systems import language_model, tokens, weights_for


def trained(model, batches, optimizer, **options):
    with ipusim.TrainingSession(model, optimizer, allow_oom=True, **options) as session:
        losses = [session.step(*each).loss for each in batches]
        return losses, session.weights(), session.profile


def assert_trains_alike(found, expected, tolerance=1e-5):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    for name, value in expected[1].items():
        np.testing.assert_allclose(found[1][name], value, atol=tolerance, strict=True)


@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "float16"}, {"precision": "float16", "optimizer_precision": "float16", "accumulate": 2}],
    ids=str,
)
def test_a_sharded_optimiser_gives_the_bits_of_a_whole_one(mlp, batch, replicas, options):
    """Three replicas divide none of the axes."""
    batches, options = [batch() for _ in range(4)], {"replicas": replicas, "tiles": 3, "spread": True, **options}
    whole = trained(mlp, batches, ipusim.AdamW(0.01), **options)
    shared = trained(mlp, batches, ipusim.AdamW(0.01), shard_optimizer=True, offload="optimizer", **options)
    assert shared[0] == whole[0]
    assert_same_bits(shared[1], whole[1])


def test_each_replica_holds_and_moves_a_share_of_the_state():
    def summary(**options):
        session = ipusim.TrainingSession("example:mlp", ipusim.Adam(), replicas=4, tiles=64, **options)
        return session.estimate().summary(), sum(weight.nbytes for weight in session.weights().values())

    (whole, size_bytes), (shared, _) = summary(), summary(shard_optimizer=True)
    assert whole["chips"][0]["resident_bytes"] == pytest.approx(3 * size_bytes, rel=0.01)
    assert shared["chips"][0]["resident_bytes"] == pytest.approx(1.5 * size_bytes, rel=0.01)
    assert shared["link_bytes"] == pytest.approx(whole["link_bytes"], rel=0.01)
    away, _ = summary(shard_optimizer=True, offload="optimizer")
    assert away["chips"][0]["resident_bytes"] == pytest.approx(size_bytes, rel=0.01)
    assert away["offchip_bytes"] == 2 * away["memory"]["offchip_bytes"] == pytest.approx(4 * size_bytes, rel=0.01)


def test_an_overflow_in_one_replicas_share_skips_the_update_in_all(mlp, batch):
    feeds, labels = batch()
    feeds["x"][0, 6] = np.inf
    with ipusim.TrainingSession(mlp, ipusim.SGD(0.1), replicas=2, shard_optimizer=True, trainable=["w1"]) as session:
        before = session.weights()
        assert session.step(feeds, labels).skipped
        assert_same_bits(session.weights(), before)


def wide_head():
    return text_model(
        "g (float[n, 8] x) => (float[n, 600] y) { a = MatMul(x, v) h = Tanh(a) p = MatMul(h, w) y = Add(p, b) }",
        **weights_for(v=(8, 8), w=(8, 600), b=(600,)),
    )


@pytest.mark.parametrize("loss", ["cross_entropy", "mse", "output"])
@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2}, {"ipus": 2, "micro_batches": 2, "recompute": True}], ids=str
)
def test_a_large_output_layer_runs_in_slices_with_its_loss(loss, options):
    random = np.random.default_rng(0)
    labels = {"cross_entropy": random.integers(600, size=96), "mse": random.random((96, 600)), "output": None}[loss]
    batches = [({"x": random.standard_normal((96, 8), np.float32)}, labels) for _ in range(2)]
    tight = ipusim.load_target(tiles=4, overrides={"tile_memory_bytes": 100_000})
    sliced = trained(wide_head(), batches, ipusim.SGD(0.1), loss=loss, target=tight, **options)
    whole = trained(wide_head(), batches, ipusim.SGD(0.1), loss=loss, tiles=64, **options)
    assert_trains_alike(sliced, whole)
    logits_bytes = 96 * 600 * 4 // options.get("micro_batches", 1)
    assert max(life.size_bytes for life in whole[2].memory.lifetimes if life.kind == "temporary") >= logits_bytes
    assert max(life.size_bytes for life in sliced[2].memory.lifetimes if life.kind == "temporary") <= logits_bytes / 4
    assert sliced[2].memory.fits or loss == "mse"  # Its labels are as large as the logits.


def large_table():
    return text_model(
        "g (int64[n] i) => (float[n, 3] y) { e = Gather(table, i) y = MatMul(e, w) }",
        **weights_for(table=(1000, 48), w=(48, 3)),
    )


@pytest.mark.parametrize(
    "optimizer", [ipusim.Adam(0.01), ipusim.LAMB(0.01), ipusim.LARS()], ids=lambda each: type(each).__name__
)
def test_a_table_that_trains_spans_chips(optimizer, tmp_path):
    random = np.random.default_rng(0)
    batches = [({"i": random.integers(1000, size=6)}, random.integers(3, size=6)) for _ in range(3)]
    target = ipusim.load_target(tiles=4, overrides={"tile_memory_bytes": 110_000})
    with ipusim.TrainingSession(large_table(), optimizer, target=target) as alone:
        assert not alone.estimate(batches[0][0]).memory.fits
    expected = trained(large_table(), batches, optimizer, tiles=4)
    with ipusim.TrainingSession(large_table(), optimizer, target=target, ipus=4) as session:
        losses = [session.step(*each).loss for each in batches[:2]]
        session.save_checkpoint(tmp_path / "saved")
        assert min(chip["resident_bytes"] for chip in session.profile.summary()["chips"]) > 50_000
    with ipusim.TrainingSession(large_table(), optimizer, target=target, ipus=5) as session:
        session.load_checkpoint(tmp_path / "saved")
        assert_trains_alike(([*losses, session.step(*batches[2]).loss], session.weights()), expected)


def test_a_tied_table_in_pieces_has_the_gradient_of_the_whole():
    target, feeds = ipusim.load_target(tiles=2, overrides={"tile_memory_bytes": 8000}), tokens(2)[0]
    with ipusim.Session(language_model(), target=target, ipus=2, gradients=["table"], allow_oom=True) as session:
        found = session.run(feeds)["table.grad"]
        assert any("(piece 2 of" in operator.name for operator in session.profile.operators)
    expected = ipusim.Session(language_model(), tiles=1, gradients=["table"]).run(feeds)["table.grad"]
    np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)
