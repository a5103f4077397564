import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

import ipusim
from ipusim.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _own_folder_and_plain_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. The first argument is split at spaces."""

    def run(words, *more):
        return Result(main([*words.split(), *more]), *capsys.readouterr())

    return run


@pytest.fixture
def start():
    """Starts a command in a process group of its own, as a shell would."""
    started = []

    def start(words, *, env=None, **streams):
        process = subprocess.Popen(
            [sys.executable, "-m", "ipusim", *words.split()],
            env=os.environ | {"PYTHONPATH": str(Path(ipusim.__file__).parents[1])} | (env or {}),
            text=True,
            start_new_session=True,
            # A test run in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def save_model():
    """Saves a graph written in ONNX's text format, and returns the model."""

    def save(graph, path="model.onnx"):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "ai.graphcore": 1]> {graph}')
        onnx.save(model, path)
        return model

    return save


@pytest.fixture
def model(save_model):
    """model.onnx, which computes y = x + z * w."""
    return save_model(
        "g (float[n, 3] x, float[3] z) => (float[n, 3] y) <float[3] w = {1, 2, 3}> { p = Mul(z, w) y = Add(x, p) }"
    )
