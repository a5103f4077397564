from pathlib import Path

import numpy as np
import pytest

import ipusim


@pytest.fixture
def _bad_files(model, save_model):
    Path("cut.onnx").write_bytes(model.SerializeToString()[:-30])
    Path("notes.onnx").write_text("These are my notes.")
    Path("broken.toml").write_text("tiles = = 4")
    Path("graph.py").write_text("def build(graph):\n    1 / 0\n")
    save_model("g (float[2] x) => (float[2] y) { y = ai.graphcore.Unheard(x) }", "unheard.onnx")
    good = {"x": np.ones((2, 3), np.float32), "z": np.ones(3, np.float32)}
    np.savez("name.npz", **good, typo=good["z"])
    np.savez("shape.npz", **good | {"x": np.ones((2, 4), np.float32)})
    np.savez("type.npz", **good | {"x": np.ones((2, 3), np.int64)})
    np.savez("part.npz", x=good["x"])


@pytest.mark.usefixtures("_bad_files")
@pytest.mark.parametrize("command", ["run", "estimate"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.onnx", "absent.onnx does not exist"),
        ("cut.onnx", "cut.onnx is truncated"),
        ("notes.onnx", "notes.onnx is not an ONNX model"),
        ("unheard.onnx", "Unheard"),
        ("example:absent", "no example 'absent'"),
        ("graph.py:build", "graph.py, line 2: ZeroDivisionError"),
        ("graph.py:absent", "no function called absent"),
        ("model.onnx --inputs name.npz", "no input called typo"),
        ("model.onnx --inputs shape.npz", "x has the shape [2, 4]"),
        ("model.onnx --inputs type.npz", "x is int64"),
        ("model.onnx --inputs absent.npz", "absent.npz does not exist"),
        ("model.onnx --input x.npy", "--input takes NAME=F.npy"),
        ("model.onnx", "--dim n=N"),
        ("model.onnx --dim m=2", "no symbolic dimension called m"),
        ("model.onnx --dim n=two", "n must be a whole number"),
        ("model.onnx --dim n=1 --dim n=2", "--dim gives n twice"),
        ("model.onnx --target gc3", "target gc3 is neither"),
        ("model.onnx --target broken.toml", "broken.toml is not valid TOML"),
        ("model.onnx --set clock=1", "did you mean clock_hz"),
        ("model.onnx --set clock_hz=fast", "clock_hz must be a number"),
        ("model.onnx --tiles 0", "tiles must be"),
        ("model.onnx --tiles many", "--tiles"),
        ("model.onnx --precision float8", "precision must be"),
        ("model.onnx --seed -1", "seed must be"),
        ("model.onnx --unheard", "--unheard"),
        ("", "MODEL"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(cli, command, arguments, cause):
    status, out, err = cli(f"{command} {arguments}")
    assert (status, out) == (2, "")
    assert err.startswith("Error: ")
    assert cause in err
    assert len(err.splitlines()) <= 4


@pytest.mark.usefixtures("_bad_files")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--inputs part.npz", "no value was given for the input z"),
        ("--backend gpu", "local or ray"),
        ("--actors 2", "--backend ray"),
        ("--backend ray --actors 3 --tiles 2", "3 actors"),
        ("--backend ray --address nowhere", "HOST:PORT"),
        ("--rtol 0.1", "--check"),
        ("--check --atol nan", "--atol must be"),
    ],
)
def test_bad_options_of_run_exit_2(cli, arguments, cause):
    status, _, err = cli(f"run model.onnx --dim n=2 {arguments}")
    assert status == 2
    assert cause in err


@pytest.mark.parametrize("path", ["absent/out.npz", "."])
def test_unwritable_outputs_are_refused_before_the_model_is_read(cli, path):
    status, _, err = cli(f"run absent.onnx --outputs {path}")
    assert status == 2
    assert f"cannot write {path}" in err


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (ipusim.RunError("an actor died"), 1, "Error: an actor died"),
        (KeyError("surprise"), 1, "--debug"),
        (MemoryError(), 1, "out of memory"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_broken_run_has_its_status_and_no_traceback(cli, monkeypatch, failure, status, message):
    def fail(*_):
        raise failure

    monkeypatch.setattr(ipusim.Session, "run", fail)
    result = cli("run example:logsumexp")
    assert result.status == status
    assert message in result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize("command", ["--debug run absent.onnx", "run absent.onnx --debug"])
def test_debug_adds_the_traceback_and_keeps_the_status(cli, command):
    status, _, err = cli(command)
    assert status == 2
    assert "Traceback" in err
