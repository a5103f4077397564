"""The strides with which an op keeps the samples apart."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Op
from ipusim.ir.sharding import sharding_for


class Strides(NamedTuple):
    #: None for an input that every sample reads whole, and which therefore must not hold the batch.
    inputs: Sequence[int | None]
    results: Sequence[int]


def along_lane(graph: Builder, op: Op, found: Sequence[int | None], samples: int) -> Strides | None:
    """`found` are the inputs' own strides. The first that holds the batch says which of the op's lanes that is in."""
    position, stride = next((position, stride) for position, stride in enumerate(found) if stride)
    sharding = sharding_for(graph, op, position, stride, samples)
    if sharding is None or sharding.combining:
        return None
    return Strides([each or None for each in sharding.inputs], sharding.outputs)


def by_own_rows(op: Op, table_stride: int | None, indices: Array, samples: int) -> Strides | None:
    """For a lookup or a scatter whose rows hold the batch, if these indices lead each sample alike to its own rows.

    That is how `x[arange(batch), i]` is exported.
    """
    _, rows, inner = op.inputs[0].shape
    if not indices.size or not rows * inner or (table_stride or 0) % inner:
        return None
    flat = indices.reshape(-1).astype(np.int64) % rows
    for run in _divisors(indices.shape[1] // samples) if indices.shape[1] % samples == 0 else ():
        own_rows = table_stride // inner if table_stride else int(flat[run] - flat[0])
        if own_rows > 0 and rows % (own_rows * samples) == 0:
            moved_back = flat.reshape(-1, samples, run) - own_rows * np.arange(samples)[:, None]
            if (moved_back == moved_back[:, :1]).all() and not (moved_back // own_rows % samples).any():
                inputs = [own_rows * inner, run, run * inner][: len(op.inputs)]
                return Strides(inputs, [inputs[0] if len(inputs) > 2 else run * inner])
    return None


def trusted(op: Op, found: Sequence[int | None]) -> Strides | None:
    """For an op that cannot be looked into: its results hold the batch as its first operand does, if they can."""
    view, stride = next((view, stride) for view, stride in zip(op.inputs, found, strict=True) if stride)
    runs = view.size // stride
    return None if any(y.size % runs for y in op.outputs) else Strides(found, [y.size // runs for y in op.outputs])


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)}, reverse=True)
