import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import ipusim

GRAPH = "g (float[{n}, 2] x) => (float[{n}, 2] y) <float[2, 2] w = {{0, 0, 0, 0}}> {{ y = MatMul(x, w) }}"
TRAIN = "train model.onnx --data data.npz --tiles 2"


@pytest.fixture(autouse=True)
def data(save_model):
    save_model(GRAPH.format(n="n"))
    x = np.random.default_rng(0).standard_normal((10, 2), np.float32)
    np.savez("data.npz", x=x, labels=x.argmax(1), more=np.zeros(3))
    return x, x.argmax(1)


def weights(path):
    return ipusim.TrainingSession(path, ipusim.SGD()).weights()["w"]


def test_train_does_what_a_session_does(cli, data):
    options = "--optimizer sgd --lr 0.5 --momentum 0.9 --weight-decay 0.1 --accumulate 2 --batch-size 4 --no-shuffle"
    status, out, err = cli(f"{TRAIN} {options} --save out.onnx --json")
    optimizer = ipusim.SGD(0.5, momentum=0.9, weight_decay=0.1)
    session = ipusim.TrainingSession("model.onnx", optimizer, accumulate=2, tiles=2)
    losses = [session.step({"x": data[0][n : n + 4]}, data[1][n : n + 4], flush=n == 8).loss for n in (0, 4, 8)]
    training = {"steps": 3, "updates": 2, "skipped": 0, "losses": losses}
    assert status == 0
    assert json.loads(out) == session.estimate({"x": data[0][:4]}).summary() | {"exact": True, "training": training}
    assert "Step 1 of 3, epoch 1: loss 0.6931" in err
    assert np.array_equal(weights("out.onnx"), session.weights()["w"])


def test_the_seed_decides_the_order(cli):
    runs = [cli(f"{TRAIN} --batch-size 5 --epochs 3 --json --seed {seed}") for seed in (1, 1, 2)]
    first, again, other = (json.loads(run.out)["training"]["losses"] for run in runs)
    assert first == again != other
    assert len(first) == 6


def test_replicas_get_only_batches_that_they_can_share(cli):
    status, out, err = cli(f"{TRAIN} --replicas 3 --batch-size 6 --no-shuffle --json")
    assert (status, json.loads(out)["training"]["steps"]) == (0, 2)
    assert "leaves out 1 sample(s)" in err
    status, _, err = cli(f"{TRAIN} --replicas 3 --batch-size 4")
    assert status == 2
    assert "--batch-size 4 cannot be shared evenly among 3" in err


def test_a_fixed_batch_size_leaves_out_the_rest(cli, save_model):
    save_model(GRAPH.format(n=4))
    status, out, err = cli(f"{TRAIN} --steps 5")
    assert status == 0
    assert "leaves out 2 sample(s)" in err
    assert "Step 5 of 5, epoch 3" in err
    assert "w.update" in out
    assert "fixed at 4" in cli(f"{TRAIN} --batch-size 5").err


def test_skipped_steps_are_reported(cli, data):
    np.savez("data.npz", x=data[0] * np.nan, labels=data[1])
    _, out, err = cli(f"{TRAIN} --json")
    assert json.loads(out)["training"] == {"steps": 1, "updates": 0, "skipped": 1, "losses": [None]}
    assert "1 skipped" in err


def test_a_model_that_does_not_fit_exits_3_and_its_estimate_0(cli):
    status, out, _ = cli(f"{TRAIN} --set tile_memory_bytes=64 --save out.onnx --json")
    assert (status, json.loads(out)["memory"]["fits"], Path("out.onnx").exists()) == (3, False, False)
    status, out, _ = cli("train example:mlp --estimate --dim batch=8 --tiles 2 --json")
    assert (status, json.loads(out)["memory"]["fits"]) == (0, False)


@pytest.mark.parametrize(("given", "more"), [("--batch-size ", ""), ("--dim n=", "--estimate")])
def test_the_smaller_batch_that_is_offered_can_be_passed(cli, given, more):
    np.savez("data.npz", x=np.ones((100_000, 2), np.float32), labels=np.zeros(100_000, int))
    command = f"{TRAIN} --steps 1 --json {more} {given}"
    size = re.search(rf"  {given}(\d+) ", cli(f"{command}100000").err)[1]
    status, out, _ = cli(f"{command}{size}")
    assert (status, json.loads(out)["memory"]["fits"]) == (0, True)


def test_no_batch_is_offered_that_is_larger_than_the_data_set(cli):
    def offered(size):
        out = cli(f"{TRAIN} --estimate --advice --json --batch-size {size}").out
        return {each["samples"] for each in json.loads(out)["suggestions"]}

    assert 8 in offered(2)
    assert offered(10) <= {10}


def test_ctrl_c_saves_the_weights_so_far_under_another_name(start):
    process = start(f"{TRAIN} --steps 10000000 --save out.onnx")
    next(line for line in process.stderr if line.startswith("Step"))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert weights("out.partial.onnx").all()
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train model.onnx", "give a data set"),
        ("train example:mlp --data data.npz", "takes float32[batch, 784]"),
        (f"{TRAIN} --epochs 1 --steps 1", "not both"),
        (f"{TRAIN} --batch-size 0", "--batch-size"),
        (f"{TRAIN} --labels y", "no array called y"),
        (f"{TRAIN} --labels more", "same number of samples"),
        (f"{TRAIN} --momentum 0.9", "for --optimizer sgd"),
        (f"{TRAIN} --optimizer lion", "adamw, lamb or lars"),
        (f"{TRAIN} --loss-scale large", "loss scale must be"),
        (f"{TRAIN} --save missing/out.onnx", "no folder"),
    ],
)
def test_bad_usage_exits_2(cli, words, message):
    status, out, err = cli(words)
    assert (status, out) == (2, "")
    assert message in err
