"""`ipusim.tune`."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Unpack

from numpy.typing import ArrayLike

from ipusim.options import MAX_CHIPS, Options
from ipusim.sessions.sources import ModelLike
from ipusim.support.arguments import check_types, distinct_names
from ipusim.support.kinds import POSITIVE, choice, whole
from ipusim.support.progress import Progress, silent
from ipusim.sweeps.opening import open_study
from ipusim.sweeps.study import Study
from ipusim.training.optimizers import Optimizer
from ipusim.tuning.spaces import Variables
from ipusim.tuning.tuner import GOALS, Tuned, Tuner

__all__ = ["Tuned", "open_tuner", "tune"]


def tune(
    model: ModelLike,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    goal: str = "throughput",
    max_ipus: int | None = None,
    max_latency_seconds: float | None = None,
    allow: Iterable[str] = (),
    space: Mapping[str, Iterable[object]] | None = None,
    dims: Mapping[str, int] | None = None,
    gradients: Iterable[str] = (),
    optimizer: Optimizer | None = None,
    loss: str | None = None,
    generate: Mapping[str, int | None] | None = None,
    overrides: Mapping[str, object] | None = None,
    backend: str = "local",
    actors: int | None = None,
    address: str | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> list[Tuned]:
    """Searches for the configuration with the best "throughput", "latency" or "energy" for a sample.

    It gives those that it tried, best first. What is given stays fixed. The batch, the chips, micro-batches and what
    saves memory vary, as do the options in `allow`, which change results. With a `space`, only its keys vary, as in the
    grid of a `sweep`, whose other arguments this takes too. If nothing fits, a `DoesNotFitError` says what came
    nearest. Ctrl-C gives the best so far.
    """
    check_types(progress=progress, loss=loss)
    study = open_study(model, inputs, dims, gradients, optimizer, loss or "cross_entropy", generate, overrides, options)
    tuner = open_tuner(study, goal, max_ipus, max_latency_seconds, allow, space)
    found = tuner.run(backend, actors, address, progress)
    if not tuner.is_complete:
        warnings.warn(f"the search stopped after {len(tuner.trials)} estimates, so there may be better", stacklevel=2)
    return [replace(each, options={**each.options, "loss": loss}) for each in found] if optimizer and loss else found


def open_tuner(
    study: Study,
    goal: str,
    max_ipus: int | None,
    max_latency_seconds: float | None,
    allow: Iterable[str],
    space: Mapping[str, Iterable[object]] | None,
) -> Tuner:
    check_types(allow=allow, space=space)
    choice(*GOALS).check("goal", goal)
    if max_ipus is not None:
        whole(1, MAX_CHIPS).check("max_ipus", max_ipus)
    if max_latency_seconds is not None:
        POSITIVE.check("max_latency_seconds", max_latency_seconds)
    study = replace(
        study, options={key: value for key, value in study.options.items() if (key, value) != ("ipus", "auto")}
    )
    variables = Variables(study)
    names = [name.replace("-", "_") for name in distinct_names(allow)]
    return Tuner(study, variables, variables.space(space, dict.fromkeys(names), max_ipus), goal, max_latency_seconds)
