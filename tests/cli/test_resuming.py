import json
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from support.cluster import is_alive
from support.training import batch, dropout_net

TRAIN = "train model.onnx --data data.npz --tiles 2 --spread --batch-size 4 --json"
HALF = "--precision float16 --loss-scale dynamic --accumulate 2"


@pytest.fixture(autouse=True)
def _files():
    onnx.save(dropout_net(), "model.onnx")
    for number, name in enumerate(("data.npz", "other.npz")):
        inputs, labels = batch(number, 10)
        np.savez(name, **inputs, labels=labels)


def test_training_on_ray_outlives_a_killed_actor_and_a_killed_driver(cli, start):
    command = f"{TRAIN} {HALF} --steps 60 --checkpoint state --checkpoint-every 7 --save out.onnx"
    # Not under tmp_path, which is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as temp:
        process = start(f"{command} --backend ray", env={"TMPDIR": temp})
        driver = psutil.Process(process.pid)
        next(line for line in process.stderr if line.startswith("Step  3"))
        seen = driver.children(recursive=True)
        next(each for each in seen if "".join(each.cmdline()).startswith("ray::GroupActor")).kill()
        next(line for line in process.stderr if line.startswith("Tiles were lost"))
        next(line for line in process.stderr if line.startswith("Step 24"))
        seen += driver.children(recursive=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        deadline = time.monotonic() + 30
        while any(map(is_alive, seen)) or any(Path(temp).iterdir()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    resumed, calm = cli(command), cli(f"{TRAIN} {HALF} --steps 60 --save calm.onnx")
    assert "Resuming from state, after step" in resumed.err
    assert "Step 60" in resumed.err
    assert (resumed.status, resumed.out) == (0, calm.out)
    assert Path("out.onnx").read_bytes() == Path("calm.onnx").read_bytes()


def test_a_finished_training_can_be_repeated_or_lengthened(cli):
    first = cli(f"{TRAIN} --steps 4 --checkpoint state")
    again = cli(f"{TRAIN} --steps 4 --checkpoint state")
    assert "Step" not in again.err
    assert json.loads(again.out)["training"] == json.loads(first.out)["training"]
    assert cli(f"{TRAIN} --epochs 3 --checkpoint state").out == cli(f"{TRAIN} --epochs 3").out


def test_a_checkpoint_of_other_training_is_refused_and_kept(cli):
    cli(f"{TRAIN} --steps 2 --checkpoint state")
    saved = Path("state").read_bytes()
    for words, cause in [
        ("--data other.npz", "another data set"),
        ("--batch-size 5", "another batch size: 4, not 5"),
        ("--no-shuffle", "another data order: shuffled, not as stored"),
        ("--seed 1", "another seed: 0, not 1"),
        ("--optimizer sgd", "another optimiser: Adam, not SGD"),
        ("--steps 1", "2 step(s) into a longer training"),
    ]:
        status, out, err = cli(f"{TRAIN} --steps 3 --checkpoint state {words}")
        assert (status, out) == (2, "")
        assert cause in err
    assert Path("state").read_bytes() == saved


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--checkpoint-every 5", "needs a file"),
        ("--checkpoint state --estimate", "nothing for --checkpoint"),
        ("--checkpoint missing/state", "no folder"),
        ("--checkpoint model.onnx", "the same file"),
        ("--checkpoint out.onnx --save out.onnx", "the same file"),
        ("--checkpoint other.npz", "not an ipusim checkpoint"),
    ],
)
def test_bad_usage_exits_2(cli, words, message):
    status, out, err = cli(f"{TRAIN} {words}")
    assert (status, out) == (2, "")
    assert message in err
