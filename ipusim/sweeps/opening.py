"""Reads and checks what all the points of a sweep or a search share."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.frontend.inputs import checked_dims, checked_feeds
from ipusim.generation.opening import open_language_model
from ipusim.generation.session import MAX_CONTEXT
from ipusim.options import given_options
from ipusim.sessions.sources import ModelLike, OnnxSource, open_source
from ipusim.support.arguments import check_types, distinct_names
from ipusim.support.kinds import whole
from ipusim.support.torch_values import check_not_a_module
from ipusim.sweeps.study import GENERATION_SIZES, Study
from ipusim.targets import load_target
from ipusim.training.optimizers import Optimizer
from ipusim.training.program import Method


def open_study(
    model: ModelLike,
    inputs: Mapping[str, ArrayLike] | None,
    dims: Mapping[str, int] | None,
    gradients: Iterable[str],
    optimizer: Optimizer | None,
    loss: str,
    generate: Mapping[str, int | None] | None,
    overrides: Mapping[str, object] | None,
    options: Mapping[str, Any],
) -> Study:
    """For the arguments of `sweep`."""
    check_types(inputs=inputs, dims=dims, gradients=gradients, generate=generate, overrides=overrides)
    base = given_options(options)
    if options.get("offload") is not None:  # An empty one is given too, and so stays fixed in a search.
        base.setdefault("offload", ())
    check_not_a_module(model)
    if isinstance(model, Graph):
        raise Error("a Graph is planned for its own options; to sweep them, give a function that fills a graph")
    if "target" in base:
        base["target"] = load_target(base["target"])
    load_target(overrides=overrides)
    names = distinct_names(gradients)
    is_built = ".py:" in os.fspath(model) if isinstance(model, str | os.PathLike) else callable(model)
    if optimizer is not None and (is_built or names):
        raise Error("an optimizer trains an ONNX model, and takes no gradients besides")
    if generate is not None:
        if inputs or dims or names or optimizer is not None:
            raise Error("generation takes no inputs, dims, gradients or optimizer")
        return Study(_decoder(model, generate), {}, {}, {}, (), overrides or {}, base, generate=dict(generate))
    if is_built:
        # Its function runs for each point, since a tile graph is planned as it is built.
        return Study(model, {}, dict(inputs or {}), checked_dims({}, dims or {}), names, overrides or {}, base)
    source = open_source(model, {}, names)
    assert isinstance(source, OnnxSource)
    feeds = checked_feeds(source.inputs, inputs or {}, complete=False)
    sizes = checked_dims(source.inputs, dims or {})
    method = None if optimizer is None else Method.of(source.model, optimizer, loss)
    return Study(source.model, source.default_dims, feeds, sizes, names, overrides or {}, base, method)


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
