"""Says in words how a step's work is divided among the tiles."""

from collections.abc import Sequence

import numpy as np

from ipusim.dtypes import Shape
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.memo import memo


def describe_split(vertices: Sequence[Vertices], tiles: int) -> str:
    first = vertices[0]
    if len(vertices) == 1 and first.kernel.axis_names:
        return _grid(first.boxes, first.shape, first.kernel.axis_names)
    return _shares(tuple(each.boxes for each in vertices), tiles)


@memo
def _grid(boxes: Boxes, shape: Shape, names: tuple[str, ...]) -> str:
    _, start, _ = boxes.corners(shape)
    names += tuple(f"spatial axis {axis}" for axis in range(len(shape) - len(names)))
    parts = {name: len(np.unique(starts)) for name, starts in zip(names, start, strict=True)}
    grid = ", ".join(f"{name} into {count}" for name, count in parts.items() if count > 1)
    return f"{grid}; on {len(boxes):,} tiles" if grid else "whole, on one tile"


@memo
def _shares(tables: tuple[Boxes, ...], tiles: int) -> str:
    counts = np.sum([table.count(tiles) for table in tables], axis=0)
    where = f"{busy:,} tiles, up to {counts.max():,} each" if (busy := np.count_nonzero(counts)) > 1 else "one tile"
    return f"{counts.sum():,} result{'s' * int(counts.sum() != 1)} on {where}"
