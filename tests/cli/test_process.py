"""What only a process of its own can show: imports, pipes, terminals and signals."""

import contextlib
import json
import os
import pty
import select
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from support.decoders import reciter

# It runs until it is interrupted.
ENDLESS = """
import ipusim

def build(graph):
    x = graph.variable((4096,))
    with graph.record() as body:
        ipusim.ops.map(lambda value, total: value - total, x, ipusim.ops.reduce_mean(x), out=x)
    graph.add(ipusim.Repeat(10**7, body))
    graph.output("x", x)
"""


class Terminal:
    def __init__(self):
        self.screen, self.device = pty.openpty()
        self.text = b""

    def read(self, seconds):
        while select.select([self.screen], [], [], seconds)[0]:
            self.text += os.read(self.screen, 1 << 16)
            seconds = 0

    def wait_for(self, text, process):
        deadline = time.monotonic() + 120
        while text not in self.text:
            assert process.poll() is None, self.text
            assert time.monotonic() < deadline, self.text
            self.read(0.1)


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.screen)
    os.close(terminal.device)


@pytest.mark.parametrize("command", ["--help", "run --help"])
def test_help_does_not_import_the_simulator(start, command):
    out, err = start(command, env={"PYTHONPROFILEIMPORTTIME": "1"}).communicate()
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert "Usage" in out
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "ray", "onnxruntime"}


def test_the_status_reaches_the_shell_and_no_bar_reaches_a_pipe(start):
    process = start("run example:mlp --tiles 2 --json", env={"FORCE_COLOR": "1"})
    out, err = process.communicate()
    assert process.returncode == 3
    assert json.loads(out)["memory"]["fits"] is False
    assert "\x1b" not in err


@pytest.mark.parametrize("command", ["estimate example:logsumexp", "estimate example:logsumexp --json"])
def test_a_closed_pipe_ends_the_command_quietly(start, command):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(command, stdout=writer)
    os.close(writer)
    assert process.communicate()[1] == ""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_behind_standard_output_is_one_line_and_status_1(start):
    with Path("/dev/full").open("w") as full:
        process = start("targets gc200", stdout=full, env={"PYTHONUNBUFFERED": ""})
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert "No space left" in line


def test_a_name_outside_the_terminals_character_set_is_escaped(start):
    out, _ = start("estimate example:logsumexp --set name=芯片", env={"PYTHONIOENCODING": "ascii"}).communicate()
    assert r"Target: \u82af\u7247" in out


def test_generated_text_comes_after_the_bar_is_gone(start, terminal):
    reciter(Path("model"))
    streams = {"stdout": terminal.device, "stderr": terminal.device}
    process = start("generate model --tiles 1 --prompt a", env={"TERM": "xterm", "PYTHONUTF8": "1"}, **streams)
    while process.poll() is None:
        terminal.read(0.1)
    terminal.read(0)
    bar, _, text = terminal.text.partition(" b€\t\\x1bc".encode())
    show_cursor = b"\x1b[?25h"
    assert show_cursor in bar
    assert b"First token" in text
    assert b"\x1b" not in text


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_ctrl_c_exits_130_and_leaves_no_bar_process_or_file(start, terminal, backend):
    Path("endless.py").write_text(ENDLESS)
    # Not under tmp_path, which is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as temp:
        process = start(
            f"run endless.py:build --tiles 4 --backend {backend} --outputs out.npz",
            stderr=terminal.device,
            env={"TMPDIR": temp, "TERM": "xterm"},
        )
        terminal.wait_for(b"Running", process)
        children = psutil.Process(process.pid).children(recursive=True)
        if backend == "ray":
            assert len(children) > 2
            assert any(Path(temp).iterdir())
        os.killpg(process.pid, signal.SIGINT)
        deadline = time.monotonic() + 60
        while process.poll() is None or any(map(is_alive, children)):
            assert time.monotonic() < deadline
            terminal.read(0.1)
        terminal.read(0)
        assert process.returncode == 130
        assert list(Path(temp).iterdir()) == []
    assert [path.name for path in Path().iterdir()] == ["endless.py"]
    assert b"Traceback" not in terminal.text
    after_the_bar = terminal.text.rpartition(b"Running")[2]
    erase_line, show_cursor = b"\x1b[2K", b"\x1b[?25h"
    assert erase_line in after_the_bar
    assert show_cursor in after_the_bar
