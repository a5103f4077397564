"""`optimizer_precision="float16"`, against NumPy that rounds at the same places."""

import numpy as np
import pytest

import ipusim
from ipusim import LAMB, LARS, SGD, Adam, TrainingSession
from support.chips import text_model
from support.running import assert_same_bits

HALF = {"precision": "float16", "optimizer_precision": "float16"}
RANDOM = np.random.default_rng(0)


def half(x):
    return np.asarray(x, np.float32).astype(np.float16).astype(np.float32)


W = half(RANDOM.standard_normal(64))
# The loss is the mean of x * w, so a part's gradient is its x over 64, exactly.
SCALING = text_model("g (float[n, 64] x) => (float[n, 64] y) { y = Mul(x, w) }", w=W)


@pytest.mark.parametrize("tiles", [1, 5])
@pytest.mark.parametrize("optimizer", [SGD(0.25, momentum=0.9), Adam(0.01)], ids=str)
def test_sums_momentum_and_weights_are_rounded_and_the_second_moment_is_not(optimizer, tiles):
    options = {"loss": "output", "micro_batches": 4, "tiles": tiles, "spread": True, "trainable": ["w"], **HALF}
    session = TrainingSession(SCALING, optimizer, **options)
    w, first, second = W, np.float32(0), np.float32(0)
    for count in range(1, 6):
        x, total = half(RANDOM.standard_normal((4, 64)) + 3), 0
        session.step({"x": x})
        for part in x:
            total = half(total + half(part / 64))
        g = total / 4
        if isinstance(optimizer, SGD):
            first = half(first * np.float32(0.9) + g)
            w = half(w - np.float32(0.25) * first)
        else:
            first, second = half(first * np.float32(0.9) + g * np.float32(0.1)), second * 0.999 + g * 0.001 * g
            w = half(w - 0.01 * first / (1 - 0.9**count) / (np.sqrt(second / (1 - 0.999**count)) + 1e-8))
    np.testing.assert_array_equal(session.weights()["w"], w)


@pytest.mark.parametrize(
    ("optimizer", "full", "halved"), [(SGD(momentum=0.9), 10, 4), (Adam(), 14, 8), (LARS(), 10, 4)]
)
def test_each_weight_takes_fewer_bytes(optimizer, full, halved):
    model = text_model("g (float[4, 256] x) => (float[4, 256] y) { y = MatMul(x, w) }", w=np.ones((256, 256), "f"))
    for precision, size_bytes in (("float32", full), ("float16", halved)):
        session = TrainingSession(model, optimizer, precision="float16", optimizer_precision=precision, tiles=4)
        assert session.estimate().memory.resident_bytes.sum() // 256**2 == size_bytes


@pytest.mark.parametrize(
    "options", [{"accumulate": 2}, {"accumulate": 2, "micro_batches": 2, "replicas": 2, "ipus": 2}], ids=str
)
def test_sums_of_many_terms_stay_in_range_and_weigh_each_batch_by_its_size(mlp, batch, initial, options):
    """Sums of the scaled gradients of all terms would overflow."""
    batches, found = [batch(400), batch(1200)], []
    for precision in ("float32", "float16"):
        session = TrainingSession(mlp, SGD(1.0), optimizer_precision=precision, loss_scale=2**14, tiles=3, **options)
        assert [session.step(*each).updated for each in batches] == [False, True]
        found.append(session.weights())
    for name, value in found[0].items():
        np.testing.assert_allclose(found[1][name], value, atol=2e-3 * np.abs(value - initial[name]).max())


def test_a_checkpoint_resumes_with_the_same_bits_and_only_with_the_same_settings(mlp, batch, tmp_path):
    options, data = {"tiles": 3, "accumulate": 2, "clip_norm": 0.5, **HALF}, [batch(), batch(4), batch(), batch()]
    first, second = (TrainingSession(mlp, LAMB(0.01), **options) for _ in range(2))
    for each in data[:3]:
        first.step(*each)
    first.save_checkpoint(tmp_path / "state")
    second.load_checkpoint(tmp_path / "state")
    assert first.step(*data[3]) == second.step(*data[3])
    assert_same_bits(second.weights(), first.weights())
    for change, words in (
        ({"clip_norm": None}, "clipping norm"),
        ({"optimizer_precision": None}, "optimiser precision"),
    ):
        with pytest.raises(ipusim.Error, match=words):
            TrainingSession(mlp, LAMB(0.01), **options | change).load_checkpoint(tmp_path / "state")


@pytest.mark.parametrize("option", [{"clip_norm": 1.0}, {"optimizer_precision": "float16"}], ids=str)
def test_an_option_of_training_is_refused_elsewhere(mlp, option):
    with pytest.raises(ipusim.Error, match="is for training"):
        ipusim.Session(mlp, **option)


def test_a_momentum_beyond_half_precision_saturates():
    session = TrainingSession(
        SCALING, SGD(1e-6, momentum=0.9), loss="output", optimizer_precision="float16", trainable=["w"]
    )
    for _ in range(8):
        assert session.step({"x": np.full((1, 64), 64 * 17_000, np.float32)}).updated
    assert np.isfinite(session.weights()["w"]).all()


def test_gradients_whose_squares_overflow_are_still_clipped():
    session = TrainingSession(SCALING, SGD(1.0), loss="output", clip_norm=8.0, trainable=["w"])
    session.step({"x": np.full((1, 64), 1e25, np.float32)})
    np.testing.assert_allclose(session.weights()["w"], W - 1, atol=1e-5)
