"""Every file that ipusim writes, against a disk that really refuses the bytes and a real Ctrl-C at each line."""

import contextlib
import itertools
import resource
import signal
import sys

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.frontend.onnx.load import load_model
from ipusim.frontend.tensor_files import write_arrays
from ipusim.support import files
from ipusim.sweeps.page import save_page
from ipusim.training import saving
from ipusim.training.checkpoint import write_checkpoint
from support.chips import text_model

WEIGHTS = {"w": np.ones((20, 20), np.float32)}
WRITERS = ("outputs", "profile", "report", "trace", "operators", "sweep page", "model", "model with external data")
WRITERS += ("checkpoint",)


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    model = text_model("g (float[2, 20] x) => (y) { y = MatMul(x, w) }", **WEIGHTS)
    profile, rows = ipusim.estimate(model, tiles=2), ipusim.sweep(model, {"tiles": [1, 2]})
    inline, path = load_model(onnx.ModelProto.FromString(model.SerializeToString())), tmp_path_factory.mktemp("m") / "m"
    onnx.save(model, path, save_as_external_data=True)
    functions = (
        lambda out: write_arrays(out, WEIGHTS),
        lambda out: ipusim.save_profile(profile, out),
        lambda out: ipusim.save_report(profile, out),
        lambda out: ipusim.save_trace(profile, out),
        lambda out: ipusim.save_operators(profile, out),
        lambda out: save_page("m", rows, out),
        lambda out: saving.save_model(inline, WEIGHTS.items(), out),
        lambda out: saving.save_model(load_model(path), WEIGHTS.items(), out),
        lambda out: write_checkpoint(out, {}, None, WEIGHTS.items()),
    )
    return dict(zip(WRITERS, functions, strict=True))


def sizes(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()}


@pytest.fixture(params=WRITERS)
def write(request, writers, tmp_path):
    """Writes over an old file, in a folder that holds nothing else."""

    def write(hindrance):
        for path in tmp_path.iterdir():
            path.unlink()
        (tmp_path / "out").write_bytes(b"old")
        with hindrance:
            writers[request.param](tmp_path / "out")

    return write


@contextlib.contextmanager
def room_for(size_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def ctrl_c_at(line):
    """Counts the lines that are run in the modules that make, rename and delete files."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        is_counted = frame.f_code.co_filename == files.__file__ or frame.f_code is saving.save_model.__code__
        return trace if is_counted else None

    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, handler)


def test_a_full_disk_spares_the_old_file_and_leaves_no_other(write, tmp_path):
    write(contextlib.nullcontext())
    needed_bytes = max(sizes(tmp_path).values())
    for room_bytes in (0, needed_bytes // 2, needed_bytes - 1):
        with pytest.raises(ipusim.Error, match=r"cannot write .*out.*: File too large"):
            write(room_for(room_bytes))
        assert sizes(tmp_path) == {"out": 3}


def test_ctrl_c_leaves_the_old_file_or_the_whole_new_one(write, tmp_path):
    write(contextlib.nullcontext())
    whole = sizes(tmp_path)
    # Pages take long to make, and are written by the same lines as the rest.
    for line in itertools.count(0, 7 if whole["out"] > 100_000 else 1):
        try:
            write(ctrl_c_at(line))
            break
        except KeyboardInterrupt:
            pass
        assert sizes(tmp_path) in ({"out": 3}, whole), line
    assert line > 20
