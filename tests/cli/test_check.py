import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.cli.check import Tolerance, check_outputs
from ipusim.frontend.onnx.load import load_model
from support.models import minilm

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("kind", "expected", "actual", "tolerance", "passes"),
    [
        ("float", [100, 0], [100, 0.005], {}, True),
        ("float", [100, 0], [100, 0.05], {}, False),
        ("float", [1e-9, 0], [0, 0], {}, False),
        ("float", [100, 0], [100, 0.5], {"precision": "float16"}, True),
        ("float", [100, 0], [100, 5], {"precision": "float16"}, False),
        ("float", [100] + [1] * 999, [100] + [2] * 999, {"precision": "float16"}, False),
        ("float", [100] + [1] * 999, [100] + [2] * 999, {"precision": "float16", "atol": 1}, True),
        ("float16", [100, 0], [100, 0.5], {}, True),
        ("float", [100, 0], [100, 0.5], {"atol": 1}, True),
        ("float", [100, 0], [100, 0.005], {"atol": 0}, False),
        ("float", [100, 1], [109, 1], {"rtol": 0.1}, True),
        ("float", [NAN, INF, -INF, 1], [NAN, INF, -INF, 1], {}, True),
        ("float", [NAN, 1], [1, 1], {"atol": 1e30}, False),
        ("float", [1, 1], [NAN, 1], {"atol": 1e30}, False),
        ("float", [INF, 1], [-INF, 1], {}, False),
        ("float", [INF, 1], [INF, 2], {}, False),
        ("float", 1, 2, {}, False),
        ("float", [], [], {}, True),
        ("float", [1, 1], [1], {}, False),
        ("int64", [2**62], [2**62 + 1], {"precision": "float16"}, False),
        ("int64", [-1], [0], {"atol": 1}, True),
        ("bool", [True, False], [True, True], {}, False),
    ],
)
def test_what_passes(save_model, kind, expected, actual, tolerance, passes):
    dtype, shape = {"float": "float32"}.get(kind, kind), "[n]" * np.ndim(expected)
    model = load_model(save_model(f"g ({kind}{shape} x) => ({kind}{shape} y) {{ y = Identity(x) }}"))
    inputs, outputs = {"x": np.array(expected, dtype)}, {"y": np.array(actual, dtype)}
    verdict = check_outputs(model, inputs, outputs, Tolerance(**tolerance))
    assert verdict.failed != passes
    assert verdict.message.startswith("Check passed" if passes else "Check failed")


def test_half_precision_inside_a_model_widens_the_tolerance(save_model):
    model = load_model(save_model("g (float[1] x) => (float[1] y) { h = Cast<to = 10>(x) y = Cast<to = 1>(h) }"))
    one = np.ones(1, np.float32)
    assert "passed" in check_outputs(model, {"x": one}, {"y": one * 1.002}, Tolerance()).message


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_minilm_passes(cli, precision):
    flags = f"--dim batch_size=1 --dim sequence_length=128 --precision {precision} --check"
    assert "Check passed" in cli(f"run {flags}", str(minilm())).err


def test_a_wrong_result_exits_1_and_is_still_saved(cli, monkeypatch):
    right = ipusim.Session.run
    monkeypatch.setattr(ipusim.Session, "run", lambda *arguments: {"y": right(*arguments)["y"] * 1.01})
    status, _, err = cli("run example:logsumexp --check --outputs out.npz")
    assert status == 1
    assert "y: 1 of 1 values are outside" in err
    assert Path("out.npz").exists()
    assert cli("run example:logsumexp --check --rtol 0.02").status == 0


def test_external_data_is_found_from_another_folder(cli, model):
    Path("far").mkdir()
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones(3, np.float32), "w"))
    onnx.save(model, "far/model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    assert "Check passed" in cli("run far/model.onnx --dim n=2 --check").err


def test_a_model_that_onnxruntime_cannot_run_is_said_to_be_unchecked(cli, save_model):
    save_model("g (float[2] x) => (float[2] y) { y = ai.graphcore.Scale<scale = 2.0>(x) }")
    status, _, err = cli("run model.onnx --check")
    assert status == 0
    assert "Check skipped: onnxruntime cannot run this model" in err
    assert "Scale" in err


def test_a_missing_onnxruntime_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, err = cli("run example:logsumexp --check")
    assert status == 0
    assert "onnxruntime is not installed" in err


def test_a_fixed_batch_is_checked_part_by_part(cli, save_model):
    save_model("g (float[2, 3] x, float[3] b) => (float[2, 3] y) { s = Add(x, b) y = Softmax<axis = 0>(s) }")
    status, out, err = cli("run model.onnx --tiles 2 --ipus 2 --micro-batches 3 --pin y=1 --check")
    assert status == 0
    assert "float32[6, 3]" in out
    assert "Check passed" in err
