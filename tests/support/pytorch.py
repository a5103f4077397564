"""PyTorch for the tests that need it, and comparisons with it."""

import copy
import importlib
import os

import numpy as np
import pytest

import ipusim


def required(package):
    """Skips the test, or the whole file, without the package. In CI that is a failure."""
    return importlib.import_module(package) if os.environ.get("CI") else pytest.importorskip(package)


def pytorch():
    required("onnxscript")
    torch = required("torch")
    torch.set_num_threads(1)
    return torch


def array(tensor):
    return tensor.detach().double().numpy()


def assert_close(found, expected, tolerance=1e-5, name=""):
    """Within a share of the largest value."""
    expected = array(expected)
    assert found.shape == expected.shape, name
    np.testing.assert_allclose(np.asarray(found, float), expected, 0, tolerance * np.abs(expected).max(), err_msg=name)


def check_run(model, module, x, tolerance=1e-5, **options):
    """For a module of one input and one output."""
    session = ipusim.Session(model, tiles=4, **options)
    (found,) = session.run(dict.fromkeys(session.inputs, x)).values()
    assert_close(found, copy.deepcopy(module)(x), tolerance)
    return session.profile


def check_training(module, x, *, steps=3, parts=1, **options):
    """Steps of SGD on the mean squared error give PyTorch's losses and state_dict. Returns the session."""
    torch, settings = pytorch(), {"momentum": 0.9, "weight_decay": 0.01}
    model, twin, trained = ipusim.from_torch(module, (x,)), copy.deepcopy(module), copy.deepcopy(module)
    labels = torch.randn_like(copy.deepcopy(module)(x))
    optimizer = torch.optim.SGD(twin.parameters(), 0.05, **settings)
    session = ipusim.TrainingSession(model, ipusim.SGD(0.05, **settings), loss="mse", tiles=4, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        pairs = zip(x.chunk(parts), labels.chunk(parts), strict=True)
        loss = sum(torch.nn.functional.mse_loss(twin(part), wanted) for part, wanted in pairs) / parts
        loss.backward()
        optimizer.step()
        assert session.step(dict.fromkeys(session.inputs, x), labels).loss == pytest.approx(loss.item(), rel=1e-5)
    ipusim.to_torch(trained, session.weights())
    for name, expected in twin.state_dict().items():
        np.testing.assert_allclose(array(trained.state_dict()[name]), array(expected), 1e-4, 1e-6, err_msg=name)
    return session
