import contextlib
import itertools
import json
import re
import signal
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import psutil
import pytest

import ipusim
from ipusim.runtime.local import LocalBackend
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


@pytest.mark.thorough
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


@pytest.fixture
def signal_at(monkeypatch):
    """Has signals arrive just after the so-manyth call of a method. A signal that is not handled fails the test."""

    def plan(owner, name, call, *numbers):
        method, calls = getattr(owner, name), itertools.count(1)

        def signalling(*arguments, **keywords):
            result = method(*arguments, **keywords)
            for number in numbers if next(calls) == call else ():
                signal.raise_signal(number)
            return result

        monkeypatch.setattr(owner, name, signalling)

    def unhandled(*_):
        pytest.fail("the signal was not handled")

    before = {number: signal.signal(number, unhandled) for number in (signal.SIGINT, signal.SIGTERM)}
    yield plan
    assert {signal.signal(*each) for each in before.items()} == {unhandled}


def assert_goes_on_with_the_same_bits(cli, signal_at, moment, numbers, kept):
    calm = cli(f"{TRAIN} --steps 5 --accumulate 2 --save calm.onnx")
    command = f"{TRAIN} --steps 5 --accumulate 2 --checkpoint state --checkpoint-every 2 --save out.onnx"
    signal_at(*moment, *numbers)
    assert cli(command).status == 128 + numbers[0]
    resumed = cli(command)
    assert f"after step {kept} of 5" in resumed.err
    assert json.loads(resumed.out)["training"] == json.loads(calm.out)["training"]
    assert Path("out.onnx").read_bytes() == Path("calm.onnx").read_bytes()


@pytest.mark.parametrize(
    ("moment", "numbers", "kept"),
    [
        ((ipusim.TrainingSession, "step", 3), [signal.SIGINT], 3),
        ((ipusim.TrainingSession, "step", 3), [signal.SIGTERM] * 2, 3),
        ((ipusim.TrainingSession, "step", 5), [signal.SIGTERM], 5),
        ((ipusim.TrainingSession, "step", 3), [signal.SIGINT] * 2, 2),
    ],
    ids=["as a step ends", "SIGTERM twice", "in the last step", "Ctrl-C twice"],
)
def test_a_signal_leaves_a_checkpoint_that_goes_on_with_the_same_bits(cli, signal_at, moment, numbers, kept):
    assert_goes_on_with_the_same_bits(cli, signal_at, moment, numbers, kept)


def test_a_signal_late_in_a_step_undoes_its_update(cli, signal_at):
    with mock.patch.object(LocalBackend, "superstep", autospec=True, side_effect=LocalBackend.superstep) as superstep:
        assert cli(f"{TRAIN} --steps 2 --accumulate 2").status == 0
    moment = LocalBackend, "superstep", superstep.call_count - 1
    assert_goes_on_with_the_same_bits(cli, signal_at, moment, [signal.SIGTERM], kept=1)


@pytest.mark.parametrize("backend", ["local", pytest.param("ray", marks=pytest.mark.thorough)])
def test_sigterm_to_every_process_of_a_job_leaves_a_checkpoint_and_the_weights(cli, start, backend):
    command = f"{TRAIN} --checkpoint state --checkpoint-every 1000000 --save out.onnx"
    process = start(f"{command} --steps 1000000 --backend {backend}")
    next(line for line in process.stderr if line.startswith("Step"))
    driver = psutil.Process(process.pid)
    for each in [driver, *driver.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.terminate()
    assert process.wait(50) == 143
    steps = int(re.search(r"state after step (\d+)", process.stderr.read())[1])
    assert cli(f"{TRAIN} --steps {steps} --save calm.onnx").status == 0
    assert Path("out.partial.onnx").read_bytes() == Path("calm.onnx").read_bytes()
    assert cli(f"{command} --steps {steps + 2}").out == cli(f"{TRAIN} --steps {steps + 2}").out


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
