import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.cli.check import Tolerance, check_outputs
from ipusim.frontend.onnx.load import load_model
from support.chips import text_model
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


@pytest.mark.parametrize(
    ("view", "model_file", "data_file", "is_followed"),
    [
        ("hub/repo/snapshots/1/onnx", "hub/repo/blobs/a", "hub/repo/blobs/b", True),
        ("hub/repo/snapshots/1", "hub/repo/blobs/a", "hub/blobs/bc/bcd", True),
        ("view", "store/a", "store/b", True),
        ("view", "store/a", "store/below/b", False),
        ("view", "store/a", "elsewhere/b", False),
    ],
)
def test_a_model_whose_files_are_links_is_checked(cli, model, view, model_file, data_file, is_followed):
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones(3, np.float32), "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for name, real in (("model.onnx", model_file), ("weights", data_file)):
        os.renames(name, real)
        Path(view).mkdir(parents=True, exist_ok=True)
        Path(view, name).symlink_to(os.path.relpath(real, view))
    status, _, err = cli(f"run {view}/model.onnx --dim n=2 --check")
    assert status == (0 if is_followed else 2)
    assert ("Check passed" if is_followed else "leaves the model's folder") in err


@pytest.fixture
def variance(save_model):
    """The mean of squares less the square of the mean, in which onnxruntime's long sums lose most digits."""
    model = save_model("""g (float[2048, 16] x) => (float[1, 16] y) {
        zero = Constant<value_ints = [0]>() count = Constant<value_float = 2048.0>()
        same = Cast<to = 1>(x) squares = Mul(same, same) s1 = ReduceSum(x, zero) s2 = ReduceSum(squares, zero)
        mean = Div(s1, count) power = Div(s2, count) mean2 = Mul(mean, mean) y = Sub(power, mean2)
    }""")
    random = np.random.default_rng(0)
    x = random.normal(1, 0.03, (2, 16)).astype(np.float32)[random.integers(2, size=2048)]
    return load_model(model), {"x": x}, x.var(0, np.float64, keepdims=True).astype(np.float32)


def test_an_output_that_is_nearer_the_true_value_than_onnxruntimes_passes(cli, variance):
    np.savez("in.npz", **variance[1])
    status, _, err = cli("run model.onnx --inputs in.npz --check")
    assert (status, err.startswith("Check passed: the model in float64")) == (0, True)
    assert cli("run model.onnx --inputs in.npz --check --atol 1e-7").status == 1


@pytest.mark.parametrize(("error", "passes"), [(3e-6, True), (1e-3, False), (NAN, False)])
def test_an_output_may_be_as_far_out_as_onnxruntimes_and_no_further(variance, error, passes):
    model, inputs, true = variance
    true[0, 5] += error
    verdict = check_outputs(model, inputs, {"y": true}, Tolerance())
    assert verdict.failed != passes
    assert f"ipusim is out by up to {INF if np.isnan(error) else error:.2g} and" in verdict.message


@pytest.mark.parametrize(
    ("node", "remark"),
    [("RandomUniformLike(x)", "may draw random numbers"), ("com.microsoft.Gelu(x)", "does not run in float64")],
)
def test_a_difference_stands_where_there_is_no_true_value(node, remark):
    header = '<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>'
    model = load_model(onnx.parser.parse_model(f"{header} g (float[99] x) => (float[99] y) {{ y = {node} }}"))
    verdict = check_outputs(model, {"x": np.ones(99, np.float32)}, {"y": np.full(99, 0.5, np.float32)}, Tolerance())
    assert verdict.failed
    assert remark in verdict.message.splitlines()[-1]


def test_telemetry_is_off_before_onnxruntime_is_imported(cli, monkeypatch):
    # This one stands in front of the real one, which must never be imported with its telemetry on.
    Path("onnxruntime.py").write_text("import os; raise OSError(f'it is {os.getenv(\"ORT_DISABLE_TELEMETRY\")}')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    assert "it is 1" in cli("run example:logsumexp --tiles 2 --check").err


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
    save_model("g (float[2, 3] x, float[3] b) => (float[3, 2] y) { s = Add(x, b) t = Transpose(s) y = Tanh(t) }")
    status, out, err = cli("run model.onnx --tiles 2 --ipus 2 --micro-batches 3 --pin y=1 --check")
    assert status == 0
    assert "float32[3, 6]" in out
    assert "Check passed" in err


def test_a_model_in_training_mode_says_so_and_why_its_check_fails(cli):
    text = """g (float[8, 4] x) => (float[8, 4] y) <float half = {0.5}, bool on = {1}> {
        n, m, v = BatchNormalization <training_mode = 1> (x, w, w, w, w)
        y = Dropout(n, half, on) }"""
    onnx.save(text_model(text, w=np.ones(4, np.float32)), "training.onnx")
    result = cli("run", "training.onnx", "--check", "--json", "--tiles", "2")
    assert "as Dropout does in training mode" in result.err
    assert "unlike inference: BatchNormalization; Dropout." in result.out
    assert "training mode" not in cli("estimate", "training.onnx", "--grad", "x", "--json", "--tiles", "2").out
