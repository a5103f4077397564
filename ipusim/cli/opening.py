"""From the text of the options to a session and its inputs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipusim.cli.options import BackendOptions, ModelOptions
from ipusim.cli.progress_bar import working
from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.frontend.tensor_files import read_array, read_arrays
from ipusim.sessions.session import Session
from ipusim.support.kinds import number_or_text, pairs
from ipusim.support.progress import Progress
from ipusim.support.user_code import users_file
from ipusim.targets import load_target


def model_keywords(model: ModelOptions) -> dict[str, Any]:
    """The keywords of `ipusim.sweep`, whose `overrides` and `tiles` apply to each point's own target."""
    dims = {name: _dimension(name, size) for name, size in pairs("--dim", "NAME=N", model.dim).items()}
    overrides = {key: number_or_text(value) for key, value in pairs("--set", "KEY=VALUE", model.set).items()}
    return {"dims": dims, "overrides": overrides, **model.options}


@contextlib.contextmanager
def opening(options: ModelOptions, backend: BackendOptions | None = None) -> Iterator[tuple[dict[str, Any], Progress]]:
    """Gives the keywords that every kind of session takes, for a block of `working`."""
    keywords = model_keywords(options) | (dataclasses.asdict(backend) if backend else {})
    keywords["target"] = load_target(
        keywords["target"], tiles=keywords.pop("tiles"), overrides=keywords.pop("overrides")
    )
    with working() as progress:
        progress("Reading the model", 0, 0)
        load_plugins(options.plugin)
        yield keywords | {"progress": progress}, progress


@contextlib.contextmanager
def open_session(
    options: ModelOptions, gradients: list[str] | None, backend: BackendOptions | None = None
) -> Iterator[tuple[Session, Progress]]:
    with (
        opening(options, backend) as (keywords, progress),
        Session(options.model, gradients=gradients or (), **keywords) as session,
    ):
        yield session, progress


def load_plugins(paths: list[str] | None) -> None:
    for path in paths or ():
        with users_file(Path(path)):
            pass


def given_inputs(options: ModelOptions) -> dict[str, Array] | None:
    """The arrays of `--inputs` and `--input`, or None without those flags."""
    if options.inputs is None and not options.input:
        return None
    single = {name: read_array(path) for name, path in pairs("--input", "NAME=F.npy", options.input).items()}
    return single if options.inputs is None else read_arrays(options.inputs) | single


def _dimension(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise Error(f"the dimension {name} must be a whole number, not {text!r}") from None
