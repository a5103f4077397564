"""`ipusim.sweep`."""

import os
from collections.abc import Iterable, Mapping
from typing import Unpack

from numpy.typing import ArrayLike

from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.frontend.inputs import checked_dims, checked_feeds
from ipusim.generation.opening import open_language_model
from ipusim.generation.session import MAX_CONTEXT
from ipusim.options import Options, given_options
from ipusim.runtime.home import Home
from ipusim.sessions.sources import ModelLike, OnnxSource, open_source
from ipusim.support.arguments import check_types
from ipusim.support.kinds import whole
from ipusim.support.progress import Progress, silent, track
from ipusim.support.torch_values import check_not_a_module
from ipusim.sweeps.grid import grid_points
from ipusim.sweeps.pool import outcomes_on_ray
from ipusim.sweeps.study import COLUMNS, GENERATION_COLUMNS, GENERATION_SIZES, Row, Study
from ipusim.targets import load_target
from ipusim.training.optimizers import Optimizer
from ipusim.training.program import Method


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
    check_types(grid=grid, inputs=inputs, dims=dims, gradients=gradients, generate=generate, progress=progress)
    Home(backend, actors, address)
    base = given_options(options)
    check_not_a_module(model)
    if isinstance(model, Graph):
        raise Error("a Graph is planned for its own options; to sweep them, give a function that fills a graph")
    if "target" in base:
        base["target"] = load_target(base["target"])
    load_target(overrides=overrides)
    names = [gradients] if isinstance(gradients, str) else list(dict.fromkeys(gradients or ()))
    is_built = ".py:" in os.fspath(model) if isinstance(model, str | os.PathLike) else callable(model)
    if optimizer is not None and (is_built or names):
        raise Error("a sweep with an optimizer trains an ONNX model, and takes no gradients besides")
    dimensions: list[str] = []
    if generate is not None:
        if inputs or dims or names or optimizer is not None:
            raise Error("a sweep of generation takes no inputs, dims, gradients or optimizer")
        study = Study(_decoder(model, generate), {}, {}, {}, (), overrides or {}, base, generate=dict(generate))
    elif is_built:
        # Its function runs for each point, since a tile graph is planned as it is built.
        study = Study(model, {}, dict(inputs or {}), checked_dims({}, dims or {}), names, overrides or {}, base)
    else:
        source = open_source(model, {}, names)
        assert isinstance(source, OnnxSource)
        shapes = (spec.shape or () for spec in source.inputs.values())
        dimensions = list(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str)))
        feeds = checked_feeds(source.inputs, inputs or {}, complete=False)
        sizes = checked_dims(source.inputs, dims or {})
        method = None if optimizer is None else Method.of(source.model, optimizer, loss)
        study = Study(source.model, source.default_dims, feeds, sizes, names, overrides or {}, base, method)
    points = grid_points(grid, dimensions, () if generate is None else GENERATION_SIZES)
    if backend == "ray":
        outcomes = outcomes_on_ray(study, points, actors, address, progress)
    else:
        outcomes = [study.outcome(point) for point in track(points, "Estimating", progress)]
    headings = [f"dim.{key}" if key in COLUMNS else key for key in grid]
    blank = dict.fromkeys(COLUMNS if generate is None else COLUMNS + GENERATION_COLUMNS)
    return [
        {heading: setting.cell for heading, setting in zip(headings, point, strict=True)} | blank | outcome
        for point, outcome in zip(points, outcomes, strict=True)
    ]


def _decoder(model: ModelLike, generate: Mapping[str, object]) -> str:
    """Its name. What would make every point fail is refused here."""
    for key, value in generate.items():
        if key not in GENERATION_SIZES:
            raise Error(f"generate has no key {key}; it takes {', '.join(GENERATION_SIZES)}")
        if value is not None:
            whole(1, MAX_CONTEXT).check(key, value)
    if not isinstance(model, str | os.PathLike):
        raise Error(f"a decoder is named by a string or a path, not by {model!r:.80}")
    open_language_model(model, 1)
    return os.fspath(model)
