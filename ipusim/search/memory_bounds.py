"""Which other configurations cannot fit, given the memory that one was sized at, and which are likely to."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ipusim.dtypes import Array
from ipusim.search.space import Space
from ipusim.search.trial import Trial


class Shares(NamedTuple):
    """Roughly what an option's value leaves of each kind of memory. It only ranks what is worth estimating."""

    weights: float = 1
    cache: float = 1
    activations: float = 1


def _offloaded(kinds: Any) -> Shares:
    return Shares(0.1 if "weights" in kinds else 0.4 if "optimizer" in kinds else 1, 0.1 if "cache" in kinds else 1)


_SHARES: dict[str, Callable[[Any], Shares]] = {
    "precision": lambda name: Shares(0.5, 0.5, 0.5) if name == "float16" else Shares(),
    "partials": lambda name: Shares(activations=0.9 if name == "float16" else 1),
    "optimizer_precision": lambda name: Shares(0.6 if name == "float16" else 1),
    "quantize": lambda name: Shares({"int8": 0.5, "int4": 0.28}.get(name, 1)),
    "shard_optimizer": lambda is_on: Shares(0.6 if is_on else 1),
    "recompute": lambda is_on: Shares(activations=0.4 if is_on else 1),
    "memory_proportion": lambda share: Shares(activations=0.75 + 0.25 * share**0.5),
    "offload": _offloaded,
    # A short context is read in one chunk, and so bounds that too.
    "context": lambda tokens: Shares(cache=tokens, activations=tokens**0.25 * min(tokens, 128) ** 0.75),
}


class Outlook(NamedTuple):
    cannot_fit: Array
    #: The fill of the fullest tile that is likely, the least that may be hoped for, and how far they are extrapolated.
    fill: Array
    least_fill: Array
    distance: Array


def memory_outlook(space: Space, trial: Trial) -> Outlook:
    """What needs at least as much of everything as a trial that does not fit, does not fit."""
    figures, point = trial.figures, trial.point
    is_alike, shares = np.ones(len(space), bool), np.ones((3, len(space)))
    for key in space.other_keys:
        if key in _SHARES:
            for kind, own in enumerate(_SHARES[key](point[key])):
                shares[kind] *= space.column(key, lambda value: _SHARES[key](value)[kind] / own)  # noqa: B023
        else:
            is_alike &= space.holds(key, partial(operator.eq, point.get(key)))
    weights, cache, activations = shares
    fewer_ipus, fewer_ranks = point["ipus"] / space.ipus, point["tensor_parallel"] / space.ranks
    growth, more_parts = space.part_batch / trial.part_batch, space.micro_batches / point["micro_batches"]
    # A chip holds activations for the micro-batches that have yet to come back to it.
    waiting = np.minimum(space.micro_batches, 2 * space.ipus) / min(point["micro_batches"], 2 * point["ipus"])
    needs_more = is_alike & (np.min([*shares, fewer_ipus, fewer_ranks, growth], axis=0) >= 1)
    if not figures:
        unknown = np.ones(len(space))
        return Outlook(needs_more & (more_parts >= 1), unknown, unknown, np.full(len(space), np.inf))
    needs_more &= more_parts >= 1 if figures.cache_fill else waiting >= 1 if figures.is_training else True
    weights, cache = weights * fewer_ipus * fewer_ranks, cache * fewer_ipus * fewer_ranks * growth * more_parts
    # About half of the activations are whole on every chip of a tensor-parallel group.
    activations = activations * growth * (1 + 1 / space.ranks) / (1 + 1 / point["tensor_parallel"])
    activations = activations * (waiting * fewer_ipus if figures.is_training else 1)
    resident_fill = figures.weights_fill * weights + figures.cache_fill * cache
    mean_fill = resident_fill * _evenness(trial)
    fill = figures.code_fill + resident_fill + figures.activations_fill * activations
    return Outlook(
        (needs_more & (not trial.fits)) | (is_alike & (shares[:2].min(axis=0) >= 1) & (mean_fill > 1)),
        fill,
        fill - (figures.activations_fill - figures.samples_fill) * np.maximum(activations - 1, 0),
        np.abs(np.log([weights, activations, growth, cache if figures.cache_fill else weights])).sum(axis=0)
        + 10 * ~is_alike,
    )


def _evenness(trial: Trial) -> float:
    """What the average tile holds for good, over what the fullest does."""
    assert trial.figures
    figures, chips = trial.figures, int(trial.point["ipus"] * trial.point["tensor_parallel"])
    return figures.resident_chips / chips / (figures.weights_fill + figures.cache_fill or 1)
