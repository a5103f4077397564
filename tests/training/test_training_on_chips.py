import numpy as np
import pytest

import ipusim
from support.chips import check_timeline, feeds_for, residual_network, text_model
from support.running import assert_same_bits


def trained(model, batches, optimizer, **options):
    with ipusim.TrainingSession(model, optimizer, tiles=3, spread=True, **options) as session:
        results = [session.step(*batch) for batch in batches]
        check_timeline(session.profile)
        return results, session.weights(), session.profile


def batches(count=4, size=12):
    """Some labels are ignored, so the parts of a batch differ in weight."""
    labels = np.random.default_rng(0).choice([-100, 0, 1, 2, 3, 4], (count, size))
    return [(feeds_for(size, seed=number), labels[number]) for number in range(count)]


@pytest.mark.parametrize(
    "deployment",
    [
        {"replicas": 2},
        {"ipus": 3},
        {"ipus": 3, "micro_batches": 6, "recompute": True},
        {"ipus": 2, "micro_batches": 2, "replicas": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "method",
    [
        {"optimizer": ipusim.SGD(0.1, momentum=0.9)},
        {"optimizer": ipusim.AdamW(0.01), "accumulate": 2, "loss_scale": "dynamic"},
    ],
    ids=["sgd", "adamw"],
)
def test_any_deployment_trains_to_the_weights_of_one_chip_with_the_whole_batch(deployment, method):
    model = residual_network()
    results, weights, _ = trained(model, batches(), **method, **deployment)
    expected_results, expected, _ = trained(model, batches(), **method)
    assert [each.loss for each in results] == pytest.approx([each.loss for each in expected_results], rel=1e-5)
    assert [each.updated for each in results] == [each.updated for each in expected_results]
    for name, value in expected.items():
        np.testing.assert_allclose(weights[name], value, atol=1e-5)


def test_an_all_reduce_carries_what_a_ring_would():
    _, weights, profile = trained(residual_network(), batches(1), ipusim.SGD(), replicas=4)
    gradient_bytes = sum(value.nbytes for value in weights.values())
    assert profile.summary()["link_bytes"] == 2 * 3 * (gradient_bytes + 8)  # and the loss, with its count


def test_an_overflow_in_one_replica_skips_the_update_in_all():
    data = batches(2)
    data[0][0]["x"][-1] = np.nan
    results, weights, _ = trained(residual_network(), data, ipusim.SGD(0.1), ipus=2, replicas=2)
    assert [each.skipped for each in results] == [True, False]
    for name, value in trained(residual_network(), data[1:], ipusim.SGD(0.1))[1].items():
        np.testing.assert_allclose(weights[name], value, atol=1e-6)


def test_running_statistics_see_each_micro_batch_in_turn():
    vectors = {name: np.full(4, value, np.float32) for name, value in {"s": 1, "b": 0, "mean": 0, "var": 1}.items()}
    model = text_model(
        "g (float[n, 4] x) => (float[n, 4] y) { q = MatMul(x, fixed)"
        " h, m, v = BatchNormalization<training_mode = 1>(q, s, b, mean, var)"
        " p = MatMul(h, w) t = Tanh(p) y = MatMul(t, w) }",
        fixed=np.eye(4, dtype=np.float32),
        w=np.eye(4, dtype=np.float32),
        **vectors,
    )
    x, expected = np.random.default_rng(0).standard_normal((12, 4), np.float32), 0
    _, weights, _ = trained(model, [({"x": x}, x)], ipusim.SGD(), loss="mse", ipus=3, micro_batches=3, pins={"h": 1})
    for part in np.split(x, 3):
        expected = 0.9 * expected + 0.1 * part.mean(axis=0)
    np.testing.assert_allclose(weights["mean"], expected, atol=1e-6)


def test_replicas_that_round_stochastically_resume_with_the_same_bits(tmp_path):
    options = {"tiles": 2, "replicas": 2, "precision": "float16", "stochastic_rounding": True}
    first, resumed = (ipusim.TrainingSession(residual_network(2), ipusim.SGD(0.1), **options) for _ in range(2))
    one, two = batches(2)
    first.step(*one)
    first.save_checkpoint(tmp_path / "checkpoint")
    resumed.load_checkpoint(tmp_path / "checkpoint")
    assert resumed.step(*two) == first.step(*two)
    assert_same_bits(resumed.weights(), first.weights())
