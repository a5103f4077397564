"""The keywords that say what a model is compiled for."""

import os
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from ipusim.errors import Error
from ipusim.support.arguments import check_types
from ipusim.targets import Target


class Options(TypedDict, total=False):
    """These are the arguments of `Graph`."""

    target: str | os.PathLike[str] | Target
    tiles: int | None
    precision: str | None
    partials: str
    half_overflow: str
    stochastic_rounding: bool
    spread: bool
    memory_proportion: float
    seed: int
    fuse: bool
    in_place: bool
    fold_batch_norm: bool
    ipus: int | Literal["auto"]
    pins: Mapping[str, int]
    micro_batches: int
    replicas: int
    recompute: bool


def given_options(options: Options) -> dict[str, Any]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise Error(f"there is no option called {min(unknown)}")
    check_types(**options)
    return {name: value for name, value in options.items() if value is not None}
