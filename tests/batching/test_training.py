"""Labels and losses, where a training step runs in parts."""

import numpy as np
import pytest

import ipusim
from support.chips import text_model

RANDOM = np.random.default_rng(0)
W, X = RANDOM.standard_normal((4, 5), np.float32), RANDOM.standard_normal((6, 3, 4), np.float32)
TIME_MAJOR = "t = Transpose<perm = [1, 0, 2]>(x) p = MatMul(t, w) "


def step(model, inputs, labels=None, **options):
    session = ipusim.TrainingSession(model, ipusim.SGD(0.5), tiles=2, trainable=["w"], **options)
    return session.step(inputs, labels), session.weights()["w"], session.profile.notes


@pytest.mark.parametrize(
    ("last", "shape"), [("y = Identity(p)", (3, 6)), ("y = Reshape(p, rows)", (18,))], ids=["as it is", "flattened"]
)
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_labels_of_a_time_major_output_are_in_the_outputs_order(last, shape, loss):
    text = f"g (float[batch, 3, 4] x) => (float[] y) {{ {TIME_MAJOR} {last} }}"
    model = text_model(text, w=W, rows=np.array([-1, 5]))
    labels = RANDOM.integers(5, size=shape) if loss == "cross_entropy" else RANDOM.random((*shape, 5))
    whole, parts = (
        step(model, {"x": X}, labels, loss=loss, **each) for each in ({}, {"micro_batches": 3, "replicas": 2})
    )
    assert parts[0].loss == pytest.approx(whole[0].loss, rel=1e-5)
    np.testing.assert_allclose(parts[1], whole[1], atol=1e-6)


def test_classes_that_are_the_batch_are_refused():
    model = text_model("g (float[batch, 4] x) => (float[] y) { p = MatMul(x, w) y = Transpose(p) }", w=W)
    with pytest.raises(ipusim.Error, match="last axis has the batch"):
        step(model, {"x": X[:, 0]}, np.zeros(5, int), micro_batches=2)


def own_loss(body, batch="batch"):
    signature = f"g (float[{batch}, 4] x, int64[{batch}] labels) => (float y)"
    constants = {"w": W, "ignored": np.array(-100), "last": np.array([1]), "first": np.array([0])}
    return text_model(f"{signature} {{ p = MatMul(x, w) {body} }}", **constants)


BUILT_IN = "y = SoftmaxCrossEntropyLoss<ignore_index = -100>(p, labels)"
MASKED = (
    'each = SoftmaxCrossEntropyLoss<ignore_index = -100, reduction = "none">(p, labels) '
    "counts = Greater(labels, ignored) mask = Cast<to = 1>(counts) "
    "total = ReduceSum<keepdims = 0>(each) count = ReduceSum<keepdims = 0>(mask) "
)


@pytest.mark.parametrize(
    ("body", "nodes"),
    [
        (BUILT_IN, "y"),
        (MASKED + "y = Div(total, count)", "total, count"),
        (MASKED + "share = Reciprocal(count) y = Mul(total, share)", "total, count"),
        (MASKED + "mean = Div(total, count) y = Sqrt(mean)", "total, count"),
    ],
    ids=["built in", "divided", "multiplied", "under a root"],
)
def test_a_models_own_loss_is_the_mean_of_the_parts_and_an_empty_part_adds_nothing(body, nodes):
    x, labels = X[:, 0], np.array([1, -100, -100, -100, 4, 0])
    model = own_loss(body)
    result, weights, notes = step(model, {"x": x, "labels": labels}, loss="output", micro_batches=3)
    alone = [step(model, {"x": x[n : n + 2], "labels": labels[n : n + 2]}, loss="output") for n in (0, 4)]
    assert result.updated
    assert result.loss == pytest.approx(sum(each[0].loss for each in alone) / 3, rel=1e-5)
    np.testing.assert_allclose(weights - W, sum(each[1] - W for each in alone) / 3, atol=1e-6)
    assert any(note.endswith(f"their mean counts: {nodes}.") for note in notes)


def test_a_model_for_one_sample_is_spared_an_empty_part_too():
    inputs = {"x": X[:2, 0], "labels": np.array([-100, 2])}
    assert step(own_loss(BUILT_IN, batch=1), inputs, loss="output", replicas=2)[0].updated


def test_a_mean_may_divide_by_the_batchs_size_first():
    body = "s = Shape<end = 1>(x) n = Cast<to = 1>(s) q = Mul(p, p) each = Div(q, n) y = ReduceSum<keepdims = 0>(each)"
    inputs = {"x": X[:, 0], "labels": np.zeros(6, np.int64)}
    whole, parts = (step(own_loss(body), inputs, loss="output", micro_batches=count) for count in (1, 2))
    np.testing.assert_allclose(parts[1], whole[1], atol=1e-5)


@pytest.mark.parametrize(
    ("body", "node"),
    [("m = ReduceMean(p, first) c = Sub(p, m)", "ReduceMean node m"), ("c = Softmax<axis = 0>(p)", "Softmax node c")],
)
def test_mixing_before_a_models_own_loss_is_still_refused(body, node):
    model = own_loss(body + " y = SoftmaxCrossEntropyLoss(c, labels)")
    with pytest.raises(ipusim.Error, match=f"{node} mixes"):
        step(model, {"x": X[:, 0], "labels": np.zeros(6, np.int64)}, loss="output", micro_batches=2)
