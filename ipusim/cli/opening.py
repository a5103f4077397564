"""From the text of the options to a session and its inputs."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipusim.cli.options import BackendOptions, ModelOptions
from ipusim.cli.progress_bar import progress_bar
from ipusim.dtypes import Array
from ipusim.errors import DoesNotFitError, Error
from ipusim.frontend.tensor_files import read_array, read_arrays
from ipusim.profiling.fit import why_not
from ipusim.sessions.session import Session
from ipusim.support.progress import Progress
from ipusim.support.user_code import users_file
from ipusim.targets import load_target


def model_keywords(options: ModelOptions) -> dict[str, Any]:
    """The keywords of `ipusim.estimate`."""
    dims = {name: _dimension(name, size) for name, size in pairs("--dim", "NAME=N", options.dim).items()}
    overrides = {key: number_or_text(value) for key, value in pairs("--set", "KEY=VALUE", options.set).items()}
    switched_off = {
        "fuse": options.no_fuse,
        "in_place": options.no_in_place,
        "fold_batch_norm": options.no_fold_batch_norm,
    }
    return {
        "dims": dims,
        "target": load_target(options.target, tiles=options.tiles, overrides=overrides),
        "precision": options.precision,
        "partials": options.partials,
        "half_overflow": options.half_overflow,
        "stochastic_rounding": options.stochastic_rounding,
        "ipus": number_or_text(options.ipus),
        "pins": {name: number_or_text(chip) for name, chip in pairs("--pin", "NODE=CHIP", options.pin).items()},
        "micro_batches": options.micro_batches,
        "replicas": options.replicas,
        "recompute": options.recompute,
        "spread": options.spread,
        "memory_proportion": options.memory_proportion,
        "seed": options.seed,
        # Whether a pass runs by default depends on the kind of model.
        **{name: False for name, is_off in switched_off.items() if is_off},
    }


@contextlib.contextmanager
def opening(options: ModelOptions, backend: BackendOptions | None = None) -> Iterator[tuple[dict[str, Any], Progress]]:
    """Gives the keywords that every kind of session takes.

    Inside the block a progress bar shows, and what the user's own Python prints goes to standard error.
    """
    keywords = model_keywords(options) | dataclasses.asdict(backend or BackendOptions())
    with progress_bar() as progress, contextlib.redirect_stdout(sys.stderr):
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


def check_fit(session: Session) -> None:
    """Refuses a model before its inputs are made: those of one that is far too large would not fit the host either."""
    try:
        profile = session.estimate()
    except Error:  # A shape may depend on an input's value. Any other fault shows again in the run.
        return
    if not profile.memory.fits:
        raise DoesNotFitError(why_not(profile, session.remedies()))


def given_inputs(options: ModelOptions) -> dict[str, Array] | None:
    """None if no option names any."""
    if options.inputs is None and not options.input:
        return None
    single = {name: read_array(path) for name, path in pairs("--input", "NAME=F.npy", options.input).items()}
    return single if options.inputs is None else read_arrays(options.inputs) | single


def pairs(flag: str, form: str, items: list[str] | None) -> dict[str, str]:
    found = {}
    for item in items or ():
        name, _, value = item.partition("=")
        if not name or not value:
            raise Error(f"{flag} takes {form}, not {item!r}")
        if name in found:
            raise Error(f"{flag} gives {name} twice")
        found[name] = value
    return found


def _dimension(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise Error(f"the dimension {name} must be a whole number, not {text!r}") from None


def number_or_text(text: str) -> object:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
