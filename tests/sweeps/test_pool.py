import os
import threading
from pathlib import Path
from unittest import mock

import onnx
import pytest

import ipusim
from ipusim import ops
from ipusim.cli.opening import load_plugins
from ipusim.ops.registry import OPERATORS
from ipusim.runtime.ray.connection import connect
from ipusim.sweeps.pool import _is_users

PLUGIN = Path(__file__).parents[2] / "examples" / "custom_operator.py"


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with connect():
        yield


@pytest.fixture(autouse=True)
def _only_built_in_operators():
    """Other test files register their own, from modules that an actor cannot import."""
    with mock.patch.dict(OPERATORS):
        for key in [key for key, each in OPERATORS.items() if _is_users(each.lower)]:
            del OPERATORS[key]
        yield


def test_actors_give_the_local_rows_with_the_users_operators_and_a_death_costs_one_point():
    load_plugins([str(PLUGIN)])

    @ops.operator("Fatal", domain="com.example")
    def fatal(node, x):
        if x.shape == (13,) and node.graph.target.tiles == 2:
            os._exit(1)
        return x

    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "com.example": 1]>'
        "g (float[n] x) => (float[n] y) { f = com.example.Fatal(x) q = com.example.FakeQuantize(f) y = Mul(q, q) }"
    )
    rows = ipusim.sweep(model, {"tiles": [2, 0, 64], "n": [13, 10**6]}, gradients=["x"], backend="ray", actors=2)
    lost, *rest = rows
    assert lost["status"] == "failed"
    assert "Ray actor" in lost["message"]
    assert rest[:1] == ipusim.sweep(model, {"tiles": [2], "n": [10**6]}, gradients=["x"])
    assert rest[1:] == ipusim.sweep(model, {"tiles": [0, 64], "n": [13, 10**6]}, gradients=["x"])
    assert {row["status"] for row in rest} == {"fits", "does not fit", "failed"}


def test_actors_tune_as_this_process_does():
    keywords = {"tiles": 8, "max_ipus": 2, "max_latency_seconds": 4e-4}
    local = ipusim.tune("example:mlp", **keywords)
    assert len(local) > 1
    assert ipusim.tune("example:mlp", backend="ray", actors=2, **keywords) == local


def test_a_function_that_cannot_travel_is_an_error():
    lock = threading.Lock()
    with pytest.raises(ipusim.Error, match="use the local backend"):
        ipusim.sweep(lambda graph: lock, {"tiles": [2]}, backend="ray")
