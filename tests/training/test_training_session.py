import signal

import numpy as np
import pytest

import ipusim
from ipusim import SGD, Adam, TrainingSession
from support.running import assert_same_bits


class Interrupter:
    """A progress callback that presses Ctrl-C before the last superstep, when most weights have been updated."""

    is_armed = False

    def __call__(self, task, done, total):
        if self.is_armed and task == "Running" and done >= total - 1:
            self.is_armed = False
            signal.default_int_handler(signal.SIGINT, None)


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_closing_errors_and_interruptions_lose_nothing(mlp, batch, backend):
    options = {"tiles": 5, "spread": True, "accumulate": 2, "precision": "float16", "loss_scale": "dynamic"}
    calm, interrupter = TrainingSession(mlp, Adam(0.01), **options), Interrupter()
    with TrainingSession(mlp, Adam(0.01), backend=backend, progress=interrupter, **options) as session:
        for step, size in enumerate([6, 6, 6, 2, 6, 6, 6, 6]):
            inputs, labels = batch(size)
            with pytest.raises(ipusim.Error, match=r"a label .*5"):
                session.step(inputs, np.full(size, 5))
            if step % 2:
                interrupter.is_armed = True
                with pytest.raises(KeyboardInterrupt):
                    session.step(inputs, labels)
            if step == 5:
                session.estimate(batch(9)[0])
                session.close()
            assert session.step(inputs, labels) == calm.step(inputs, labels)
    assert_same_bits(session.weights(), calm.weights())


def test_neither_a_new_learning_rate_nor_a_recurring_short_batch_compiles_again(mlp, batch):
    tasks = []
    session = TrainingSession(mlp, SGD(), tiles=3, progress=lambda task, *_: tasks.append(task))
    session.step(*batch(6))
    session.step(*batch(2))
    tasks.clear()
    session.step(*batch(2), learning_rate=0.5)
    assert set(tasks) == {"Running"}
    session.step(*batch(6))
    assert set(tasks) == {"Running", "Loading weights"}


def test_a_batch_that_does_not_fit_is_refused_and_training_goes_on(mlp, batch):
    session = TrainingSession(mlp, Adam(), tiles=1)
    session.step(*batch())
    before = session.weights()
    with pytest.raises(ipusim.DoesNotFitError):
        session.step(*batch(5000))
    assert not session.profile.memory.fits
    assert_same_bits(session.weights(), before)
    assert session.step(*batch()).updated


@pytest.mark.parametrize(
    ("optimizer", "options", "bytes_each"),
    [
        (SGD(), {}, 4),
        (SGD(momentum=0.9), {}, 8),
        (Adam(), {}, 12),
        (Adam(), {"accumulate": 2}, 16),
        (Adam(), {"precision": "float16"}, 14),
    ],
)
def test_state_counts_towards_memory_on_the_tiles_of_its_weights(optimizer, options, bytes_each):
    session = TrainingSession("example:mlp", optimizer, tiles=64, **options)
    elements = sum(weight.size for weight in session.weights().values())
    assert 0 <= session.estimate().memory.resident_bytes.sum() - elements * bytes_each < 200
    compiled = session._runner.compile({})
    for name in session.trainable:
        alike = [compiled.schedule.mappings[v] for key, (v,) in compiled.state.items() if key.startswith(name)]
        assert alike == alike[:1] * -(-bytes_each // 4)


def test_the_estimate_is_the_profile_of_a_step_that_updates(mlp, batch):
    session = TrainingSession(mlp, Adam(), tiles=4, accumulate=2, dims={"n": 6})
    estimate = session.estimate().summary()
    rows = {row["name"]: row for row in estimate["ops"]}
    for name, kind in {"loss": "Loss", "loss.grad": "LossGrad", "a.grad": "GemmGrad", "w1.update": "Adam"}.items():
        assert rows[name]["type"] == kind
        assert rows[name]["cycles"] > 0
    session.step(*batch())
    assert session.profile.cycles.total < estimate["cycles"]["total"]
    session.step(*batch())
    assert session.profile.summary() == estimate | {"exact": True}


def test_only_parameters_train_by_default(make_model, normal):
    graph = """g (float[n, 2, 4, 4] x) => (float[n, 2, 8, 1] y) {
        centred = Sub(x, input_mean)
        normed = BatchNormalization(centred, scale, shift, m, v)
        again = local.Norm(normed, scale, shift, inner_m, inner_v)
        large = Resize(again, , scales)
        clipped = Clip(large, low, high)
        masked = Add(clipped, causal)
        placed = Add(masked, positions)
        halved = Mul(placed, half)
        turned = Transpose(w)
        product = MatMul(halved, turned)
        y = Add(product, b) }
    <domain: "local", opset_import: ["": 18]> Norm (x, s, b, m, v) => (y) { y = BatchNormalization(x, s, b, m, v) }"""
    arrays = {name: abs(normal(2)) for name in ("scale", "shift", "m", "v", "inner_m", "inner_v", "unused")}
    arrays |= {"low": normal(), "high": normal(), "half": normal(1), "scales": np.float32([1, 1, 2, 2])}
    arrays |= {"causal": np.triu(np.full((8, 8), -np.inf, np.float32), 1), "input_mean": normal(2, 1, 1)}
    model = make_model(graph, **arrays, positions=normal(8, 8), w=normal(1, 8), b=normal(1))
    assert TrainingSession(model, SGD()).trainable == ("scale", "shift", "positions", "w", "b")


def test_weights_are_chosen_by_name(mlp, initial, batch):
    assert TrainingSession(mlp, SGD(), frozen=["w*"]).trainable == ("b1",)
    session = TrainingSession(mlp, SGD(0.1), trainable=["?1"], frozen=["b1"], tiles=2)
    assert_same_bits(session.weights(), {"w1": initial["w1"]})
    session.step(*batch())
    assert list(session.weights()) == ["w1"]
    assert not np.array_equal(session.weights()["w1"], initial["w1"])


def test_a_weight_that_the_loss_does_not_reach_stays_as_it_is(make_model, normal):
    graph = "g (float[2, 3] x) => (float[2, 3] y, float[2, 3] z) { y = MatMul(x, w) z = MatMul(x, v) }"
    w, v = normal(3, 3), normal(3, 3)
    session = TrainingSession(make_model(graph, w=w, v=v), ipusim.AdamW(0.1), output="z", tiles=2)
    session.step({"x": normal(2, 3)}, [0, 1])
    assert np.array_equal(session.weights()["w"], w)
    assert not np.array_equal(session.weights()["v"], v)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, "must be an ipusim.SGD"),
        ({"loss": "hinge"}, "must be one of cross_entropy"),
        ({"output": "h"}, "no output called h"),
        ({"trainable": ["w3"]}, "no float initializer matches 'w3'"),
        ({"frozen": ["*"]}, "no weight to train"),
        ({"accumulate": 0}, "accumulate must be"),
        ({"loss_scale": 0}, "loss scale must be"),
        ({"gradients": ["x"]}, "no option called gradients"),
    ],
)
def test_bad_options_are_refused(mlp, options, message):
    with pytest.raises(ipusim.Error, match=message):
        TrainingSession(mlp, **{"optimizer": SGD()} | options)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "no labels were given"),
        ([0.0, 1.0], r"float64\[2\], but the loss cross_entropy takes integers of shape \[2\]"),
        ([0], r"int64\[1\], but"),
        ([0, -1], "a label .*-1"),
    ],
)
def test_bad_labels_are_refused(mlp, batch, labels, message):
    with pytest.raises(ipusim.Error, match=message):
        TrainingSession(mlp, SGD(), tiles=2).step(batch(2)[0], labels)


def test_dropout_goes_on_drawing_new_masks_after_the_session_is_closed(make_model, normal):
    graph = "g (float[8, 8] x) => (float[8, 8] y) { h = MatMul(x, w) y = Dropout(h, ratio, on) }"
    model, inputs = make_model(graph, w=normal(8, 8), ratio=np.float32(0.5), on=True), {"x": normal(8, 8)}
    calm, session = (TrainingSession(model, SGD(0.0), loss="output", tiles=2) for _ in range(2))
    losses = [calm.step(inputs).loss for _ in range(3)]
    assert len(set(losses)) == 3
    for loss in losses:
        with session:
            assert session.step(inputs).loss == loss
