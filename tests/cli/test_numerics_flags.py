import json
import subprocess

import numpy as np
import onnx
import pytest

OPTIONS = "run model.onnx --input x=x.npy --tiles 4 --precision float16"


@pytest.fixture(autouse=True)
def _overflowing(save_model):
    save_model('g (float[2] x) => (float[2] y) { ["[red]"] big = Mul(x, x) y = Tanh(big) }')
    np.save("x.npy", np.float32([1, 300]))


def test_numerics_names_the_node_and_leaves_the_profile_alone(cli):
    assert "[red] (Mul) is the first to overflow" in cli(f"{OPTIONS} --numerics").out
    summary = json.loads(cli(f"{OPTIONS} --numerics --json").out)
    assert summary.pop("numerics")["first_fault"]["name"] == "[red]"
    assert summary == json.loads(cli(f"{OPTIONS} --json").out)


def test_tensor_saves_an_intermediate_value(cli):
    assert cli(f"{OPTIONS} --tensor big --half-overflow clip --outputs out.npz").status == 0
    assert np.load("out.npz")["big"].tolist() == [1, 65504]
    assert cli(f"{OPTIONS} --tensor bog").status == 2


def test_both_faults_of_the_first_node_are_told(cli, save_model):
    save_model("g (float[2] x) => (float[2] y) <float[2] z = {0, 0.001}> { y = Div(x, z) }")
    np.save("x.npy", np.float32([0, 300]))
    assert ", and to make a NaN, in 1 value(s).\n" in cli(f"{OPTIONS} --numerics").out


def save_cancelling(save_model, name):
    """The names of the other nodes would match `name` if its wildcards were left as they are."""
    model = save_model("g (float[2] x) => (float[2] y) <float k = {1000}> { a = Add(x, k) b = Sub(a, k) y = Neg(b) }")
    for node, each in zip(model.graph.node, (name, "-a 'b' $c0", "-a 'b' $c[0]x"), strict=True):
        node.name = each
    onnx.save(model, "model.onnx")
    np.save("x.npy", np.float32([1.2, 1.7]))


@pytest.mark.parametrize("name", ["-a 'b' $c[0]*", "[bold]\x1b[2J,\n" + "long" * 30])
def test_the_suggested_flags_can_be_pasted_and_give_the_promised_figures(cli, save_model, name):
    save_cancelling(save_model, name)
    text = cli(f"{OPTIONS} --no-fuse --numerics").out
    assert "\x1b" not in text
    assert "An operand's error grows in 1 node" in text
    (flags,) = (line.strip() for line in text.splitlines() if line.startswith("  --keep-float32"))
    words = subprocess.run(["sh", "-c", f"printf '%s\\n' {flags}"], capture_output=True, text=True, check=True).stdout
    summary = json.loads(cli(f"{OPTIONS} --no-fuse --numerics --json --outputs y.npz", *words.splitlines()).out)
    rows = summary["numerics"]["nodes"]
    assert [row["name"] for row in rows if row["own_error"] > 1e-6] == ["-a 'b' $c0"]
    error = np.linalg.norm(np.load("y.npz")["y"] + np.load("x.npy")) / np.linalg.norm(np.load("x.npy"))
    promised = {line.split("  ")[0]: line.split() for line in text.splitlines()}
    assert float(promised["Error of the outputs"][-1]) == pytest.approx(error, abs=5e-5)
    assert promised["Cycles"][-2] == f"{summary['cycles']['total']:,}"
    assert promised["Bytes in the fullest tile"][-2] == f"{summary['memory']['max_tile_bytes']:,}"


def test_a_harmless_overflow_needs_no_sparing_and_a_usual_error_no_word(cli):
    assert "There is nothing to gain" in cli(f"{OPTIONS} --numerics").out
    np.save("x.npy", np.float32([1, 3]))
    assert "Sparing" not in cli(f"{OPTIONS} --numerics").out


def test_it_says_when_nothing_that_fits_helps(cli, save_model):
    save_model("g (float[n] x) => (float[n] y) { big = Mul(x, x) y = Sqrt(big) }")
    np.save("x.npy", np.full(4000, 300, np.float32))
    options = f"{OPTIONS} --no-fuse"
    needed_bytes = json.loads(cli(f"{options} --json").out)["memory"]["max_tile_bytes"]
    text = cli(f"{options} --numerics --set tile_memory_bytes={needed_bytes}").out
    assert "4,000 value(s) of the outputs are NaN or infinite" in text
    assert "In 1 trial, no --keep-float32 helped much and fitted." in text
    assert "With --keep-float32 big the error is 0, but the model does not fit" in text


@pytest.mark.parametrize("advice", ["", "--no-advice"])
def test_a_model_that_does_not_fit_is_refused_alike_with_and_without_tensor(cli, save_model, advice):
    save_model("g (float[n, 1024] x) => (float[n, 1024] y) { e = Exp(x) y = Neg(e) }")
    command = f"run model.onnx --dim n=1024 --tiles 2 --json {advice}"
    shown, plain = cli(f"{command} --tensor e"), cli(command)
    assert shown.status == 3
    assert shown == plain
    assert bool(json.loads(shown.out).get("suggestions")) == (not advice)
