"""A result never replaces a file that its command reads."""

from pathlib import Path

import numpy as np
import onnx
import pytest

TRAIN = "train model.onnx --data data.npz --loss mse"


@pytest.fixture(autouse=True)
def _files(save_model):
    model = save_model("g (float[2, 3] x) => (float[2, 3] y) { c = Constant<value = float {0}>() y = Sum(x, w, c) }")
    ones = onnx.numpy_helper.from_array(np.ones((2, 3), np.float32), "w")
    model.graph.initializer.append(ones)
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32(1), "c"))
    storage = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, "model.onnx", save_as_external_data=True, **storage)
    Path("link").symlink_to("w")
    Path("x.data").write_bytes(ones.raw_data)
    onnx.external_data_helper.set_external_data(ones, "x.data")
    ones.ClearField("raw_data")
    onnx.save_tensor(ones, "x.pb")
    np.savez("data.npz", x=np.ones((2, 3), np.float32), labels=np.ones((2, 3), np.float32))
    Path("own.py").write_text("def build(graph): graph.output('y', graph.input('x', 2))")


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        *((f"run model.onnx --{flag} w", "model's data file") for flag in ("outputs", "profile", "report", "trace")),
        ("run model.onnx --outputs link", "model's data file"),
        ("estimate model.onnx --csv c", "model's data file"),
        ("sweep model.onnx --vary tiles=2 --csv w", "model's data file"),
        (f"{TRAIN} --save w", "model's data file"),
        (f"{TRAIN} --checkpoint w", "model's data file"),
        (f"{TRAIN} --save new.onnx --profile ./new.onnx.data", "a data file of --save"),
        ("run model.onnx --input x=x.pb --outputs x.pb", "and --input x are"),
        ("run model.onnx --input x=x.pb --outputs x.data", "data file of --input x"),
        ("run model.onnx --plugin own.py --outputs own.py", "and --plugin own.py are"),
        ("run own.py:build --outputs own.py", "and the model are"),
    ],
)
def test_a_file_that_is_read_is_refused_as_a_result(cli, command, cause):
    before = files()
    status, _, err = cli(command)
    assert (status, cause in err) == (2, True)
    assert files() == before


@pytest.mark.parametrize(
    ("moved", "words"),
    [
        ("model.onnx", "out.partial.onnx --data data.npz --checkpoint state"),
        ("data.npz", "model.onnx --data out.partial.onnx"),
        ("own.py", "model.onnx --data data.npz --profile out.partial.onnx"),
    ],
)
def test_the_model_that_a_stop_would_save_spares_other_files_too(cli, moved, words):
    Path(moved).rename("out.partial.onnx")
    before = files()
    status, _, err = cli(f"train {words} --loss mse --save out.onnx")
    assert (status, "the partial model of --save" in err) == (2, True)
    assert files() == before


def test_training_without_a_checkpoint_may_go_on_from_a_partial_model(cli):
    Path("model.onnx").rename("out.partial.onnx")
    assert cli("train out.partial.onnx --data data.npz --loss mse --tiles 1 --trainable w --save out.onnx").status == 0


def test_an_earlier_result_and_the_model_that_is_trained_may_be_replaced(cli):
    for _ in range(2):
        assert cli(f"{TRAIN} --tiles 1 --trainable w --save model.onnx --profile out").status == 0
    assert cli("run model.onnx --tiles 1 --input x=x.pb --outputs out").status == 0
    assert np.load("out")["y"] == pytest.approx(3 - 2e-3, abs=1e-5)
