"""Training against a float64 implementation in NumPy, from the algorithms in PyTorch's manual and the papers."""

import numpy as np
import pytest

import ipusim
from ipusim import LAMB, LARS, SGD, Adam, AdamW, TrainingSession

MACHINES = [{"tiles": 1}, {"tiles": 3, "spread": True}, {"tiles": 37, "spread": True, "fuse": False, "in_place": False}]
OPTIMIZERS = [
    SGD(0.1),
    SGD(0.1, momentum=0.9, weight_decay=0.05),
    SGD(0.1, momentum=0.8, weight_decay=0.05, nesterov=True),
    Adam(0.01),
    Adam(0.01, betas=(0.0, 0.9), epsilon=1e-3, weight_decay=0.1),
    AdamW(0.01, weight_decay=0.3),
    LAMB(0.02, weight_decay=0.1),
    LARS(0.5, weight_decay=0.05, trust_coefficient=0.05),
]


def loss_and_slope(loss, y, labels):
    if loss == "cross_entropy":
        counts = labels != -100
        shares = np.exp(y) / np.exp(y).sum(-1, keepdims=True)
        hot = labels[..., None] == np.arange(y.shape[-1])
        return -np.log(shares[hot]).mean(), (shares - hot) * counts[..., None] / counts.sum()
    if loss == "binary_cross_entropy":
        p = 1 / (1 + np.exp(-y))
        return -(labels * np.log(p) + (1 - labels) * np.log(1 - p)).mean(), (p - labels) / y.size
    if loss == "mse":
        return ((y - labels) ** 2).mean(), 2 * (y - labels) / y.size
    if loss == "l1":
        return abs(y - labels).mean(), np.sign(y - labels) / y.size
    return y.mean(), np.full(y.shape, 1 / y.size)


class Reference:
    def __init__(self, weights, optimizer, loss="cross_entropy", clip_norm=np.inf):
        self.clip_norm = clip_norm
        self.weights = {name: value.astype(np.float64) for name, value in weights.items()}
        self.optimizer, self.loss, self.count, self.first, self.second = optimizer, loss, 0, {}, {}

    def step(self, inputs, labels, rate=None):
        x, w = inputs["x"], self.weights
        h = np.tanh(x @ w["w1"] + w["b1"])
        loss, dy = loss_and_slope(self.loss, h @ w["w2"], labels)
        da = dy @ w["w2"].T * (1 - h * h)
        self.count += 1
        gradients = {"w1": x.T @ da, "b1": da.sum(0), "w2": h.T @ dy}
        norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
        for name, unclipped in gradients.items():
            gradient = unclipped * min(1, self.clip_norm / norm)
            w[name] = self._updated(name, w[name], gradient, self.optimizer.learning_rate if rate is None else rate)
        return loss

    def _updated(self, name, w, g, rate):
        o = self.optimizer
        if isinstance(o, LARS):  # Algorithm 1 of arXiv:1708.03888.
            size, slope = np.linalg.norm(w), np.linalg.norm(g)
            local = o.trust_coefficient * size / (slope + o.weight_decay * size) if size and slope else 1
            self.first[name] = o.momentum * self.first.get(name, 0) + rate * local * (g + o.weight_decay * w)
            return w - self.first[name]
        if isinstance(o, AdamW):
            w = w - rate * o.weight_decay * w
        elif not isinstance(o, LAMB):
            g = g + o.weight_decay * w
        if isinstance(o, SGD):
            self.first[name] = b = g if self.count == 1 else o.momentum * self.first[name] + g
            return w - rate * (g + o.momentum * b if o.nesterov else b)
        self.first[name] = m = o.betas[0] * self.first.get(name, 0) + (1 - o.betas[0]) * g
        self.second[name] = v = o.betas[1] * self.second.get(name, 0) + (1 - o.betas[1]) * g * g
        r = m / (1 - o.betas[0] ** self.count) / (np.sqrt(v / (1 - o.betas[1] ** self.count)) + o.epsilon)
        if isinstance(o, LAMB):  # Algorithm 2 of arXiv:1904.00962, with the identity for its function of the norm.
            r = r + o.weight_decay * w
            r = r * (np.linalg.norm(w) / np.linalg.norm(r) if w.any() and r.any() else 1)
        return w - rate * r


def assert_close(weights, expected, atol=5e-6):
    assert weights.keys() == expected.keys()
    for name, value in weights.items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=atol, err_msg=name)


@pytest.mark.parametrize("machine", MACHINES, ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
def test_optimizers_follow_their_formulas_as_the_learning_rate_changes(mlp, initial, batch, optimizer, machine):
    session, reference = TrainingSession(mlp, optimizer, **machine), Reference(initial, optimizer)
    for rate in (None, None, 0.03, 0.0, None):
        data = batch()
        assert session.step(*data, learning_rate=rate).loss == pytest.approx(reference.step(*data, rate), rel=1e-5)
    assert_close(session.weights(), reference.weights)


@pytest.mark.parametrize("machine", [*MACHINES[:2], {}], ids=str)
@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "mse", "l1", "output"])
def test_losses_follow_their_formulas(mlp, initial, normal, loss, machine):
    session, reference = TrainingSession(mlp, SGD(0.1), loss=loss, **machine), Reference(initial, SGD(0.1), loss)
    labels = {"cross_entropy": np.array([4, -100, 0, 2]), "output": None}.get(loss, abs(normal(4, 5)) % 1)
    for _ in range(3):
        inputs = {"x": normal(4, 7)}
        assert session.step(inputs, labels).loss == pytest.approx(reference.step(inputs, labels), rel=1e-5, abs=1e-6)
    assert_close(session.weights(), reference.weights)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    ("loss", "labels", "expected"), [("cross_entropy", [1], 2000), ("binary_cross_entropy", [[0, 1]], 1000)]
)
def test_huge_logits_give_a_finite_loss(make_model, loss, labels, expected, precision):
    model = make_model("g (float[1, 1] x) => (float[1, 2] y) { y = MatMul(x, w) }", w=np.float32([[1000, -1000]]))
    result = TrainingSession(model, SGD(), loss=loss, tiles=2, precision=precision).step({"x": [[1]]}, labels)
    assert (result.loss, result.updated) == (expected, True)


def test_a_language_model_learns_only_from_the_positions_that_count(make_model, normal):
    graph = "g (int64[n, t] ids) => (float[n, t, 9] y) { e = Gather(table, ids) y = MatMul(e, head) }"
    table, head, ids, labels = (
        normal(9, 4),
        normal(4, 9),
        np.array([[0, 1, 2], [3, 4, 2]]),
        np.array([[1, 2, -100], [4, -100, -100]]),
    )
    session = TrainingSession(make_model(graph, table=table, head=head), SGD(1.0), tiles=5, spread=True)
    loss, dy = loss_and_slope("cross_entropy", table[ids] @ head, labels)
    assert session.step({"ids": ids}, labels).loss == pytest.approx(loss, rel=1e-5)
    expected = {"table": table.copy(), "head": head - np.einsum("nte,ntv->ev", table[ids], dy)}
    np.subtract.at(expected["table"], ids, dy @ head.T)
    assert_close(session.weights(), expected)
    assert session.step({"ids": ids}, np.full((2, 3), -100)).loss == 0
    assert_close(session.weights(), expected)


@pytest.mark.parametrize("machine", MACHINES[1:], ids=str)
def test_accumulated_batches_of_any_sizes_equal_one_large_batch(mlp, initial, batch, machine):
    optimizer = SGD(0.1, momentum=0.9, weight_decay=0.1)
    session, reference = TrainingSession(mlp, optimizer, accumulate=3, **machine), Reference(initial, optimizer)
    for cuts in ([4, 8], [4], [4, 8]):
        inputs, labels = batch(cuts[-1] + 2)
        labels[1:3] = -100
        parts = zip(np.split(inputs["x"], cuts), np.split(labels, cuts), strict=True)
        results = [session.step({"x": x}, part, flush=len(cuts) == 1 and len(x) == 2) for x, part in parts]
        assert [(each.updated, each.skipped) for each in results] == [(False, False)] * len(cuts) + [(True, False)]
        reference.step(inputs, labels)
        assert_close(session.weights(), reference.weights)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_with_gradients_that_are_not_finite_leaves_no_trace(mlp, initial, batch, accumulate):
    session = TrainingSession(mlp, Adam(0.01), tiles=3, accumulate=accumulate, loss_scale=1000)
    reference = Reference(initial, Adam(0.01))
    for is_bad in (False, True, False):
        inputs, labels = batch()
        if is_bad:
            inputs["x"][2, 3] = np.nan
        else:
            reference.step(inputs, labels)
        result = session.step(inputs, labels, flush=True)
        assert (result.skipped, result.updated, result.loss_scale) == (is_bad, not is_bad, 1000)
    assert_close(session.weights(), reference.weights)


def test_half_precision_stays_near_the_reference(mlp, initial, batch):
    optimizer = SGD(0.1, momentum=0.9)
    session = TrainingSession(mlp, optimizer, tiles=3, precision="float16", loss_scale=256)
    reference = Reference(initial, optimizer)
    for size in (6, 6, 3, 6):
        data = batch(size)
        assert session.step(*data).loss == pytest.approx(reference.step(*data), rel=5e-3)
    assert_close(session.weights(), reference.weights, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_master_weights_add_up_updates_that_half_precision_would_lose(make_model, dtype):
    one = np.ones((1, 1), "float32" if dtype == "float" else dtype)
    model = make_model(f"g ({dtype}[1, 1] x) => ({dtype}[1, 1] y) {{ y = MatMul(x, w) }}", w=one)
    session = TrainingSession(model, SGD(2**-14), loss="output", tiles=1, precision="float16")
    for _ in range(16):
        session.step({"x": one})
        session.close()
    assert session.weights()["w"].dtype == one.dtype
    assert session.weights()["w"] == session.step({"x": one}).loss == 1 - 2**-10


@pytest.mark.parametrize(("loss_scale", "change"), [(1, 0), (2**14, 2**-28)])
def test_loss_scaling_saves_gradients_that_half_precision_would_flush(make_model, loss_scale, change):
    graph = "g (float[1, 1] x) => (float[1, 1] y) { h = MatMul(x, w) y = MatMul(h, v) }"
    small = np.float32([[2**-14]])
    model = make_model(graph, w=small * 0, v=small)
    session = TrainingSession(
        model, SGD(1.0), loss="output", frozen="v", tiles=1, precision="float16", loss_scale=loss_scale
    )
    session.step({"x": small})
    assert session.weights() == {"w": -change}


def test_a_dynamic_scale_halves_after_an_overflow_and_doubles_after_a_good_run(make_model, monkeypatch):
    monkeypatch.setattr("ipusim.training.program._UPDATES_BEFORE_DOUBLING", 2)
    model = make_model("g (float[1, 1] x) => (float[1, 1] y) { y = MatMul(x, w) }", w=np.float32([[1]]))
    session = TrainingSession(model, SGD(0.125), loss="output", tiles=1, precision="float16", loss_scale="dynamic")
    results = [session.step({"x": [[2]]}) for _ in range(6)]
    assert [np.log2(each.loss_scale) for each in results] == [16, 15, 14, 14, 15, 14]
    assert [each.skipped for each in results] == [True, True, False, False, True, False]
    assert session.weights() == {"w": 0.25}


def test_running_statistics_follow_the_batches(make_model, normal):
    graph = """g (float[n, 3] x) => (float[n, 3] y) {
        y, m, v = BatchNormalization <training_mode = 1, momentum = 0.75> (x, scale, bias, mean, variance) }"""
    mean, variance = normal(3), np.ones(3, np.float32)
    model = make_model(graph, scale=normal(3), bias=normal(3), mean=mean, variance=variance)
    session = TrainingSession(model, SGD(0.1), tiles=3, spread=True)
    assert session.trainable == ("scale", "bias")
    for size in (8, 5):
        x = normal(size, 3)
        session.step({"x": x}, np.arange(size) % 3)
        mean, variance = 0.75 * mean + 0.25 * x.mean(0), 0.75 * variance + 0.25 * x.var(0)
    assert session.step({"x": x * np.nan}, np.arange(size) % 3).skipped
    assert_close({name: session.weights()[name] for name in ("mean", "variance")}, {"mean": mean, "variance": variance})


@pytest.mark.parametrize(
    "make",
    [
        lambda: SGD(-1),
        lambda: SGD(float("nan")),
        lambda: SGD(nesterov=True),
        lambda: Adam(betas=(0.9, 1)),
        lambda: AdamW(weight_decay="0.1"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ipusim.Error, match=r"must be|needs"):
        make()


@pytest.mark.parametrize("optimizer", [LAMB(0.02), LARS(0.5)], ids=str)
def test_a_bias_of_zeros_moves_under_layer_wise_rates(make_model, initial, batch, optimizer):
    initial = initial | {"b1": np.zeros(40, np.float32)}
    graph = "g (float[n, 7] x) => (float[n, 5] y) { a = Gemm(x, w1, b1) h = Tanh(a) y = MatMul(h, w2) }"
    session, reference = (
        TrainingSession(make_model(graph, **initial), optimizer, tiles=3),
        Reference(initial, optimizer),
    )
    for data in (batch(), batch()):
        session.step(*data)
        reference.step(*data)
    assert_close(session.weights(), reference.weights)
    assert session.weights()["b1"].all()


@pytest.mark.parametrize("limit", [0.05, 1000.0])
@pytest.mark.parametrize("options", [{}, {"ipus": 2, "micro_batches": 3, "replicas": 2, "loss_scale": 64}], ids=str)
def test_gradients_are_clipped_by_their_norm_over_all_weights(mlp, initial, batch, limit, options):
    optimizer = SGD(0.5, weight_decay=0.1)
    session = TrainingSession(mlp, optimizer, clip_norm=limit, tiles=3, spread=True, **options)
    reference = Reference(initial, optimizer, clip_norm=limit)
    for data in (batch(), batch()):
        session.step(*data)
        reference.step(*data)
    assert_close(session.weights(), reference.weights)
