"""One trial for each kind of file: it is written, damaged and used. Only a result or an `ipusim.Error` may follow."""

import contextlib
import functools
import io
import json
import random
import signal
import tempfile
import zipfile
from pathlib import Path

import msgpack
import numpy as np
import onnx
from fuzz.graphs import make_trial
from fuzz.mutations import damage_message, damage_number, damaged_bytes, damaged_data, damaged_text
from fuzz.oracles import value_info

import ipusim
from ipusim.cli.show_options import ShowOptions
from ipusim.cli.showing import show, show_comparison
from ipusim.frontend.tensor_files import read_array, read_arrays
from ipusim.targets.files import target_toml
from support.chips import text_model

#: Neighbouring seeds damage the same model, since making one takes longer than trying it.
_SEEDS_PER_MODEL = 8
#: In CPU time, which a busy machine does not stretch. A trial takes about a thousandth of this.
_HANG_SECONDS = 20

_BATCH = {"x": np.ones((2, 3), np.float32)}, np.zeros((2, 3), np.float32)

KINDS = {}


class Hang(BaseException):
    """No `except Exception` may swallow it."""


def kind(function):
    KINDS[function.__name__] = function
    return function


def try_file(name, seed, folder):
    """Returns "result" or "refused"."""

    def hang(*_):
        raise Hang

    handler = signal.signal(signal.SIGPROF, hang)
    signal.setitimer(signal.ITIMER_PROF, _HANG_SECONDS)
    try:
        KINDS[name](random.Random(f"{name} {seed}"), _trial(seed // _SEEDS_PER_MODEL), folder)
    except ipusim.RunError:  # The host ran out of memory, which should have been foreseen.
        raise
    except ipusim.Error:
        return "refused"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    return "result"


_trial = functools.lru_cache(1)(make_trial)


def _written(path, data):
    path.write_bytes(data)
    return path


def _copy(message):
    return type(message).FromString(message.SerializeToString())


def _run(model, trial, **options):
    with ipusim.Session(
        model, **{"tiles": 3, "spread": True, "ipus": trial.options["ipus"], "gradients": trial.gradients, **options}
    ) as session:
        feeds = {
            name: x
            for name, x in trial.g.feeds.items()
            if name in session.inputs and (x.dtype, x.shape) == (session.inputs[name].dtype, session.inputs[name].shape)
        }
        if session.estimate(feeds).memory.fits:
            session.run(feeds if len(feeds) == len(session.inputs) else session.random_inputs() | feeds)
        return session.profile


def _show(profile, sound, folder):
    """In every form, alone and beside a sound profile."""
    files = {name: str(folder / name) for name in ("report", "trace", "csv")}
    with contextlib.redirect_stdout(io.StringIO()):
        show(profile, ShowOptions(show_schedule=True, **files))
        show(profile, ShowOptions(json=True))
        show_comparison(profile, sound, ShowOptions(report=files["report"]))
        show_comparison(sound, profile, ShowOptions())


@kind
def model_bytes(random, trial, folder):
    _run(_written(folder / "m.onnx", damaged_bytes(random, trial.model.SerializeToString())), trial)


@kind
def model_fields(random, trial, folder):
    model = _copy(trial.model)
    for _ in range(random.choice((1, 1, 2, 3))):
        damage_message(random, model)
    _run(_written(folder / "m.onnx", model.SerializeToString()), trial)


@kind
def model_numbers(random, trial, folder):
    """Gives an extreme value to one of the numbers that steer an operator."""
    model = _copy(trial.model)
    damage_number(random, model.graph)
    _run(model, trial)


@kind
def model_sizes(random, trial, folder):
    """Makes one size 0 or enormous in all the inputs and weights that have it, so that they still suit each other."""
    model, tensors = _copy(trial.model), trial.g.feeds | trial.g.constants
    old = random.choice([size for x in tensors.values() for size in x.shape] or [0])
    new = random.choice((0, 0, 0, 1, 100_003, 2**24, 2**31 + 1, 2**37))
    for name, x in tensors.items():
        if old in x.shape and not (name in trial.g.constants and x.dtype == np.int64 and x.ndim == 1):
            for each in (model.graph.input, model.graph.initializer):
                for same in [member for member in each if member.name == name]:
                    each.remove(same)
            model.graph.input.append(value_info(name, x.dtype, [new if size == old else size for size in x.shape]))
    _run(model, trial)


@kind
def model_text(random, trial, folder):
    suffix = random.choice((".onnxtxt", ".onnxtxt", ".onnxtxt", ".textproto", ".json"))
    serializers = onnx.serialization.registry
    if suffix == ".onnxtxt":
        text = onnx.printer.to_text(trial.model)
    else:
        text = serializers.get(serializers.get_format_from_file_extension(suffix)).serialize_proto(trial.model).decode()
    _run(_written(folder / f"m{suffix}", damaged_text(random, text)), trial)


@kind
def external_data(random, trial, folder):
    model, data = _copy(trial.model), b""
    for tensor in model.graph.initializer:
        onnx.external_data_helper.set_external_data(tensor, "m.data", len(data), len(tensor.raw_data))
        data += tensor.raw_data
        tensor.ClearField("raw_data")
    if model.graph.initializer and random.random() < 0.6:
        damage_message(random, random.choice(model.graph.initializer))
    else:
        data = damaged_bytes(random, data)
    _written(folder / "m.data", data)
    _run(_written(folder / "m.onnx", model.SerializeToString()), trial)


def _feed(trial, arrays):
    ipusim.Session(trial.model, tiles=2).run(arrays)


def _damaged_npy(random, array):
    np.save(file := io.BytesIO(), array)
    header, newline, values = file.getvalue().partition(b"\n")
    if random.random() < 0.5:
        return damaged_bytes(random, header + newline + values)
    return header[:10] + damaged_text(random, header[10:].decode()).ljust(len(header) - 10) + newline + values


def _one_input(random, trial):
    return random.choice(list(trial.g.feeds.items()) or [("x", np.zeros(3))])


@kind
def npy(random, trial, folder):
    name, array = _one_input(random, trial)
    _feed(trial, trial.g.feeds | {name: read_array(_written(folder / "x.npy", _damaged_npy(random, array)))})


@kind
def npz(random, trial, folder):
    random.choice((np.savez, np.savez_compressed))(file := io.BytesIO(), **trial.g.feeds)
    _feed(trial, read_arrays(_written(folder / "x.npz", damaged_bytes(random, file.getvalue()))))


@kind
def pb(random, trial, folder):
    name, array = _one_input(random, trial)
    tensor, by_field = onnx.numpy_helper.from_array(array, name), random.random() < 0.6
    if by_field:
        damage_message(random, tensor)
    data = tensor.SerializeToString() if by_field else damaged_bytes(random, tensor.SerializeToString())
    _feed(trial, trial.g.feeds | {name: read_array(_written(folder / "x.pb", data))})


@kind
def target(random, trial, folder):
    text = target_toml(ipusim.load_target(random.choice(("gc200", "gc2")), tiles=5))
    path = _written(folder / "t.toml", damaged_text(random, text))
    ipusim.save_profile(_run(trial.model, trial, target=path, tiles=None, spread=random.random() < 0.5), folder / "p")
    _show(ipusim.load_profile(folder / "p"), _profile(trial.seed), folder)


@functools.lru_cache(1)
def _profile(seed):
    trial = _trial(seed)
    return ipusim.estimate(trial.model, trial.g.feeds, **trial.options | {"tiles": min(trial.options["tiles"], 8)})


@kind
def profile(random, trial, folder):
    ipusim.save_profile(_profile(trial.seed), path := folder / "p.profile")
    if random.random() < 0.25:
        data = damaged_bytes(random, path.read_bytes())
    else:
        data = msgpack.packb(damaged_data(random, msgpack.unpackb(path.read_bytes())))
    _show(ipusim.load_profile(_written(path, data)), _profile(trial.seed), folder)


@functools.cache
def _trainer():
    model = text_model("g (float[2, 3] x) => (float[2, 3] y) { y = Mul(x, w) }", w=np.ones(3, np.float32))
    session = ipusim.TrainingSession(model, ipusim.Adam(), loss="mse", tiles=2)
    session.step(*_BATCH)
    with tempfile.TemporaryDirectory() as folder:
        session.save_checkpoint(Path(folder, "c"), {"epoch": 1})
        return session, Path(folder, "c").read_bytes()


@kind
def checkpoint(random, trial, folder):
    session, data = _trainer()
    if random.random() < 0.4:
        _written(folder / "c", damaged_bytes(random, data))
    else:
        with zipfile.ZipFile(io.BytesIO(data)) as sound, zipfile.ZipFile(folder / "c", "w") as archive:
            header = damaged_data(random, json.loads(sound.read("header.json")))
            for name in sound.namelist():
                archive.writestr(name, json.dumps(header, default=repr) if name == "header.json" else sound.read(name))
    session.load_checkpoint(folder / "c")
    session.weights()
    session.step(*_BATCH)
