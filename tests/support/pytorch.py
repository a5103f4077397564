"""PyTorch for the tests that need it, and comparisons with it."""

import copy
import functools
import importlib
import os

import numpy as np
import pytest

import ipusim


@functools.cache
def imported(name):
    """Without PyTorch the test is skipped. In CI that is a failure."""
    load = importlib.import_module if os.environ.get("CI") else pytest.importorskip
    load("torch").set_num_threads(1)
    load("onnxscript")
    return load(name)


class _Lazy:
    """A module that is imported when a test uses it, since every worker collects every file."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest looks for marks.
            raise AttributeError(attribute)
        return getattr(imported(self._name), attribute)


torch, nn, functional = map(_Lazy, ("torch", "torch.nn", "torch.nn.functional"))


def net(forward, **members):
    """A module with this forward method and a layer `fc` of 4 features. Plain tensors become its buffers."""
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in {"fc": nn.Linear(4, 4), **members}.items():
        setattr(module, name, nn.Buffer(member) if type(member) is torch.Tensor else member)
    return module


def shapes(values):
    """Of a graph's inputs or outputs."""
    return {
        value.name: [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim] for value in values
    }


def array(tensor):
    return tensor.detach().double().numpy()


def assert_close(found, expected, tolerance=1e-5, name=""):
    """Within a share of the largest value."""
    expected = array(expected)
    assert found.shape == expected.shape, name
    np.testing.assert_allclose(np.asarray(found, float), expected, 0, tolerance * np.abs(expected).max(), err_msg=name)


def check_run(model, module, x, tolerance=1e-5, **options):
    """For a module of one input and one output."""
    with ipusim.Session(model, tiles=4, **options) as session:
        (found,) = session.run(dict.fromkeys(session.inputs, x)).values()
    assert_close(found, copy.deepcopy(module)(x), tolerance)
    return session.profile


def check_state(module, weights, expected):
    """The module, once it has been given the weights, has the state_dict of the other."""
    ipusim.to_torch(module, weights)
    for name, tensor in expected.state_dict().items():
        np.testing.assert_allclose(array(module.state_dict()[name]), array(tensor), 1e-4, 1e-6, err_msg=name)


def check_training(model, module, x, *, parts=1, **options):
    """Three steps of SGD on the mean squared error give PyTorch's losses and state_dict. Returns the session."""
    twin, settings = copy.deepcopy(module), {"momentum": 0.9, "weight_decay": 0.01}
    labels = torch.randn_like(copy.deepcopy(module)(x))
    optimizer = torch.optim.SGD(twin.parameters(), 0.05, **settings)
    with ipusim.TrainingSession(model, ipusim.SGD(0.05, **settings), loss="mse", tiles=4, **options) as session:
        for _ in range(3):
            optimizer.zero_grad()
            pairs = zip(x.chunk(parts), labels.chunk(parts), strict=True)
            loss = sum(functional.mse_loss(twin(part), wanted) for part, wanted in pairs) / parts
            loss.backward()
            optimizer.step()
            assert session.step(dict.fromkeys(session.inputs, x), labels).loss == pytest.approx(loss.item(), rel=1e-5)
    check_state(copy.deepcopy(module), session.weights(), twin)
    return session
