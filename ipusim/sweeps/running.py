"""`ipusim.sweep`."""

from collections.abc import Iterable, Mapping
from typing import Unpack

from numpy.typing import ArrayLike

from ipusim.options import Options
from ipusim.runtime.home import Home
from ipusim.sessions.sources import ModelLike
from ipusim.support.arguments import check_types
from ipusim.support.progress import Progress, silent, track
from ipusim.sweeps.grid import grid_points
from ipusim.sweeps.opening import open_study
from ipusim.sweeps.pool import ray_pool
from ipusim.sweeps.study import COLUMNS, GENERATION_COLUMNS, Row
from ipusim.training.optimizers import Optimizer


def sweep(
    model: ModelLike,
    grid: Mapping[str, Iterable[object]],
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    gradients: Iterable[str] = (),
    optimizer: Optimizer | None = None,
    loss: str = "cross_entropy",
    generate: Mapping[str, int | None] | None = None,
    overrides: Mapping[str, object] | None = None,
    backend: str = "local",
    actors: int | None = None,
    address: str | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> list[Row]:
    """Estimates a model at every combination of a grid's values, and gives a flat dictionary for each.

    A key of `grid` is an option, a symbolic dimension or a dotted value of the target; the prefixes `option.`, `dim.`
    and `target.` tell them apart. The other arguments hold for all points, and `overrides` changes each point's target.
    With an `optimizer`, a point is a step of training by `loss`. With `generate`, the model is a decoder, and the
    keys `context`, `prompt_tokens`, `batch_size` and `chunk_tokens` may be given there or varied.
    A point that does not fit or fails says so in its `status` and `message`.
    """
    check_types(grid=grid, progress=progress)
    Home(backend, actors, address)
    study = open_study(model, inputs, dims, gradients, optimizer, loss, generate, overrides, options)
    points = grid_points(grid, study.dimensions, study.sizes)
    if backend == "ray":
        with ray_pool(study, actors, address, len(points), progress) as pool:
            outcomes = pool.run(points, progress)
    else:
        outcomes = [study.outcome(point) for point in track(points, "Estimating", progress)]
    headings = [f"dim.{key}" if key in COLUMNS else key for key in grid]
    blank = dict.fromkeys(COLUMNS if generate is None else COLUMNS + GENERATION_COLUMNS)
    return [
        {heading: setting.cell for heading, setting in zip(headings, point, strict=True)} | blank | outcome
        for point, outcome in zip(points, outcomes, strict=True)
    ]
