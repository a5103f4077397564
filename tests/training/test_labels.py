"""Labels that are out of range."""

import numpy as np
import pytest

import ipusim
from ipusim import SGD, TrainingSession
from support.running import assert_same_bits


@pytest.mark.parametrize("label", [np.uint8(255), -1, 1.5, np.nan])
def test_a_binary_label_outside_0_to_1_is_refused(mlp, initial, batch, label):
    session = TrainingSession(mlp, SGD(0.1), loss="binary_cross_entropy", tiles=2)
    inputs, labels = batch()[0], np.ones((6, 5), type(label))
    labels[2, 3] = label
    with pytest.raises(ipusim.Error, match=f"a label is {label}, but .* from 0 to 1"):
        session.step(inputs, labels)
    assert_same_bits(session.weights(), initial)
    assert session.step(inputs, np.linspace(0, 1, 30).reshape(6, 5)).updated


@pytest.mark.parametrize("loss", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
def test_a_models_own_loss_refuses_a_negative_label_that_it_does_not_ignore(make_model, normal, loss):
    model = make_model(
        f"g (float[2, 3] x, int64[2] labels) => (float y) {{ y = {loss}<ignore_index = -2>(x, labels) }}"
    )
    session, x = ipusim.Session(model, tiles=2), normal(2, 3)
    assert np.isfinite(session.run({"x": x, "labels": [2, -2]})["y"])
    with pytest.raises(ipusim.Error, match=r"a label is -1, which is outside \[0, 2\]"):
        session.run({"x": x, "labels": [2, -1]})
