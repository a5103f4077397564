"""An argument of the wrong type is an `ipusim.Error`, if it is refused at all."""

import contextlib
import functools
import inspect

import numpy as np
import pytest

import ipusim
from ipusim.options import Options
from support.chips import text_model
from support.decoders import FOLDER

MODEL = text_model("g (float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype=np.float32))
FEEDS = {"x": np.ones((2, 2), np.float32)}
ODD = (-1, 1.5, np.nan, "a\0b", b"bytes", [1], [[1]], {"a": [1]}, {1: 2}, object(), np.arange(3))


def keywords(function):
    return [name for name in inspect.signature(function).parameters if name not in ("model", "options")]


def run(model=MODEL, inputs=FEEDS, **given):
    ipusim.Session(model, **given).run(inputs)


def estimate(**given):
    ipusim.estimate(MODEL, **{"inputs": FEEDS} | given)


def train(**given):
    ipusim.TrainingSession(MODEL, **{"optimizer": ipusim.SGD(), "loss": "mse"} | given).estimate(FEEDS)


def sweep(**given):
    ipusim.sweep(MODEL, **{"grid": {"tiles": [1]}, "inputs": FEEDS} | given)


def open_decoder(model=FOLDER / "gpt2", **given):
    ipusim.GenerationSession(model, **{"context": 2, "tiles": 1} | given)


@functools.cache
def decoder():
    return ipusim.GenerationSession(FOLDER / "gpt2", context=2, tiles=1)


def generate(**given):
    decoder().generate(**{"prompts": [[1]], "max_new_tokens": 1} | given)


CALLS = [
    *((open_decoder, name) for name in ("model", *keywords(ipusim.GenerationSession))),
    *((generate, name) for name in keywords(ipusim.GenerationSession.generate)[1:]),
    *((run, name) for name in ("model", "inputs", *keywords(ipusim.Session), *Options.__annotations__)),
    *((estimate, name) for name in keywords(ipusim.estimate)),
    *((train, name) for name in keywords(ipusim.TrainingSession)),
    *((sweep, name) for name in keywords(ipusim.sweep)),
    *((ipusim.load_target, name) for name in keywords(ipusim.load_target)),
    (ipusim.load_profile, "path"),
]


@pytest.mark.parametrize(("function", "name"), CALLS)
def test_no_odd_argument_ends_in_another_exception(function, name):
    for value in ODD:
        with contextlib.suppress(ipusim.Error):
            function(**{name: value})


@pytest.mark.parametrize(
    ("given", "message"),
    [({"dims": [1]}, "dims must be a mapping"), ({"target": 3}, "a target is named by"), ({"fuse": "no"}, "or False")],
)
def test_the_error_names_the_argument(given, message):
    with pytest.raises(ipusim.Error, match=message):
        run(**given)


def test_names_may_come_from_a_generator_and_switches_from_numpy():
    session = ipusim.Session(MODEL, gradients=(name for name in "xw"), spread=np.True_, tiles=2)
    assert list(session.run(FEEDS)) == ["y", "x.grad", "w.grad"]


@pytest.mark.parametrize("save", [getattr(ipusim, name) for name in ipusim.__all__ if name.startswith("save_")])
def test_saving_takes_a_profile_and_then_a_path(save, tmp_path):
    profile = ipusim.estimate(MODEL, FEEDS, tiles=2)
    for arguments in ((tmp_path / "out", profile), (profile.summary(), tmp_path / "out"), (profile, None)):
        with pytest.raises(ipusim.Error, match=r"a profile|a string or a path"):
            save(*arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["9" * 5000, "f4,(", "(-1,)f4"], ids=["digits", "list", "shape"])
def test_a_name_that_numpy_cannot_parse_is_no_element_type(name):
    with pytest.raises(ipusim.Error, match="not an element type"):
        ipusim.Graph(tiles=1).input("x", 1, name)
