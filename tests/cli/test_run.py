import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from support.sized import rows, speech

X, Z = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(3, np.float32)

BUILDER = """
import ipusim
from support.sized import rows, speech

def build(graph):
    print("building")
    graph.output("y", ipusim.ops.scale(graph.input("x", (2, 3)), 2.0))
"""


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    "inputs", ["--inputs both.npz", "--input x=x.npy --input z=z.pb", "--inputs stale.npz --input z=z.pb"]
)
def test_given_inputs_bind_dimensions_and_give_the_saved_outputs(cli, inputs):
    np.savez("both.npz", x=X, z=Z)
    np.savez("stale.npz", x=X, z=-Z)
    np.save("x.npy", X)
    onnx.save_tensor(onnx.numpy_helper.from_array(Z), "z.pb")
    status, out, err = cli(f"run model.onnx {inputs} --outputs out.npz")
    assert (status, err) == (0, "")
    np.testing.assert_array_equal(np.load("out.npz")["y"], X + np.array([1, 2, 3]))
    assert "float32[2, 3]  1 3 5 4 ..." in out


@pytest.mark.usefixtures("model")
def test_random_inputs_are_announced_and_follow_the_seed(cli):
    def outputs(seed):
        assert f"random (seed {seed})" in cli(f"run model.onnx --dim n=2 --seed {seed} --outputs out.npz").err
        return np.load("out.npz")["y"].tolist()

    assert outputs(1) == outputs(1) != outputs(2)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("", {}),
        ("--target bow --tiles 32 --dim batch=3", {"target": "bow", "tiles": 32, "dims": {"batch": 3}}),
        ("--precision float16 --partials float16", {"precision": "float16", "partials": "float16"}),
        ("--spread", {"spread": True}),
    ],
)
def test_run_estimate_and_python_give_the_same_json(cli, flags, keywords):
    run = cli(f"run example:mlp {flags} --json --check --show-schedule")
    estimate = cli(f"estimate example:mlp {flags} --json")
    assert (run.status, estimate.status, estimate.err) == (0, 0, "")
    assert run.out == estimate.out
    assert json.loads(run.out) == ipusim.estimate("example:mlp", **keywords).summary()
    assert all(text in run.err for text in ("random", "Schedule", "Check passed"))


def test_set_changes_the_target_before_tiles_takes_part_of_it(cli):
    out = cli("estimate example:logsumexp --json --set tiles=2000 --tiles 1800 --set clock_hz=2e9 --set name=mine").out
    assert json.loads(out)["target"] == {"name": "mine", "tiles": 1800, "ipus": 1, "clock_hz": 2e9}


def test_a_run_that_does_not_fit_exits_3_with_its_profile_and_no_outputs(cli):
    run = cli("run example:mlp --tiles 2 --json --outputs out.npz")
    estimate = cli("estimate example:mlp --tiles 2 --json")
    assert (run.status, estimate.status) == (3, 0)
    assert run.out == estimate.out
    assert json.loads(run.out)["memory"]["fits"] is False
    assert not Path("out.npz").exists()


@pytest.mark.thorough
def test_resnet50_on_64_tiles_runs_only_with_allow_oom(cli):
    refused = cli("run example:resnet50 --tiles 64")
    assert refused.status == 3
    assert "--allow-oom" in refused.err
    allowed = cli("run example:resnet50 --tiles 64 --allow-oom --check")
    assert allowed.status == 0
    assert "DOES NOT FIT" in allowed.out
    assert "Check passed" in allowed.err


def test_a_function_in_a_file_builds_a_tile_graph_and_its_prints_stay_out_of_the_json(cli):
    Path("graph.py").write_text(BUILDER)
    np.save("x.npy", X)
    status, out, err = cli("run graph.py:build --tiles 4 --input x=x.npy --outputs out.npz --json --check")
    assert status == 0
    assert json.loads(out)["target"]["tiles"] == 4
    assert err == "building\nCheck skipped: onnxruntime cannot run a tile graph.\n"
    np.testing.assert_array_equal(np.load("out.npz")["y"], 2 * X)


def test_the_glimpse_of_an_output_counts_nan_and_infinity(cli, save_model):
    save_model("g (float[6] x) => (float[6] y) { y = Log(x) }")
    np.save("x.npy", np.array([1, 1, 1, 0, -1, -2], np.float32))
    assert "0 0 0 -inf ... (2 NaN) (1 infinite)" in cli("run model.onnx --input x=x.npy").out


def test_a_model_with_no_work_and_an_empty_output_is_shown(cli, save_model):
    save_model("g (float[0, 2] x) => (float[0, 2] y) { y = Identity(x) }")
    status, out, _ = cli("run model.onnx --check --show-schedule")
    assert status == 0
    assert "float32[0, 2]  none" in out


@pytest.mark.parametrize("name", ["[red]x[/oops]", ":smile:", "a\x1b[2Jb", "a\x9bb\x07c"])
def test_names_stay_plain_text_in_results_and_errors(cli, save_model, name):
    model = save_model("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = name
    onnx.save(model, "model.onnx")
    shown = name.encode("unicode_escape").decode()
    for status, out, err in (
        cli("run model.onnx --tiles 2 --show-schedule"),
        cli("run model.onnx --set tile_memory_bytes=1 --no-in-place"),  # so that the peak is in the node
        cli("run", f"{name}.onnx"),
        cli("run model.onnx", name),
    ):
        assert shown in (err if status else out)
        assert (out + err).replace("\n", "").isprintable()


@pytest.mark.usefixtures("model")
def test_grad_adds_outputs_and_takes_the_gradients_of_outputs_as_inputs(cli):
    x, z, dy = np.ones((2, 3), np.float32), np.float32([1, 2, 3]), np.float32([[1, 0, 2], [1, 1, 1]])
    np.savez("in.npz", x=x, z=z, **{"y.grad": dy})
    options = "model.onnx --inputs in.npz --grad x --grad w --json"
    status, out, err = cli(f"run {options} --outputs out.npz --check")
    assert (status, out) == (0, cli(f"estimate {options}").out)
    assert "Check passed" in err
    with np.load("out.npz") as outputs:
        np.testing.assert_array_equal(outputs["x.grad"], dy)
        np.testing.assert_array_equal(outputs["w.grad"], dy.sum(0) * z)


@pytest.mark.parametrize("name", ["fuse", "in_place", "fold_batch_norm"])
def test_each_pass_can_be_switched_off(cli, save_model, name):
    model = save_model("""g (float[1, 2, 8] x) => (float[1, 2, 8] y)
        <float[2, 2, 1] w = {1, 2, 3, 4}, float[2] p = {1, 2}> {
        a = Conv(x, w) b = BatchNormalization(a, p, p, p, p) c = Exp(b) y = Atan(c) }""")
    summary = json.loads(cli(f"estimate model.onnx --tiles 2 --json --no-{name.replace('_', '-')}").out)
    assert summary == ipusim.estimate(model, tiles=2, **{name: False}).summary()
    assert summary != ipusim.estimate(model, tiles=2).summary()


def test_a_model_that_does_not_fit_is_refused_before_random_inputs_are_made(cli, monkeypatch):
    monkeypatch.delattr(ipusim.Session, "random_inputs")
    assert cli("run example:mlp --dim batch=100000000").status == 3


def test_float32_stands_in_for_a_type_that_numpy_cannot_save(cli, save_model):
    save_model("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }")
    np.savez("in.npz", x=np.array([1.001, -3], np.float32))
    assert cli("run model.onnx --inputs in.npz --outputs out.npz").status == 0
    with np.load("out.npz") as outputs:
        assert outputs["y"].tolist() == [-1, 3]


@pytest.mark.parametrize(
    "command",
    [
        "run model.onnx --outputs ./model.onnx",
        "run model.onnx --outputs out --profile out",
        "estimate model.onnx --profile model.onnx",
        "train model.onnx --data data.npz --save data.npz",
    ],
)
def test_a_result_never_replaces_another_file_of_the_command(cli, model, command):
    np.savez("data.npz", x=np.ones(3))
    status, _, err = cli(command)
    assert (status, "are the same file" in err) == (2, True)


def test_a_shape_that_depends_on_data_is_run_checked_and_bounded(cli):
    onnx.save(speech(), "speech.onnx")
    np.savez("in.npz", **rows(0))
    run = cli("run speech.onnx --inputs in.npz --check")
    assert run.status == 0
    assert "padded" in run.out
    assert cli("run speech.onnx --dim n=5 --check").status == 0
    refused = cli("estimate speech.onnx --dim n=5")
    assert refused.status == 2
    assert "--bound total=N" in " ".join(refused.err.split())
    assert json.loads(cli("estimate speech.onnx --dim n=5 --bound total=40 --json").out)["exact"] is False
