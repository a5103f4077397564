"""What the page's maps of a mesh are given: the loads of the whole run, and of the steps that load a wire most."""

from typing import Any

import numpy as np

from ipusim.dtypes import Ints
from ipusim.profiling.mesh import Busiest, run_loads
from ipusim.profiling.profile import Chip, Profile

_STEPS_DRAWN = 8
_MAX_CELLS_ACROSS = 64


def mesh_data(profile: Profile) -> dict[str, Any] | None:
    if (loads := run_loads(profile)) is None:
        return None
    chip, views = profile.chip, list[dict[str, Any]]()
    block = -(-chip.mesh_width // _MAX_CELLS_ACROSS)
    crossing = [(n, s.mesh_bytes, s) for n, s in enumerate(profile.steps) if s.mesh_bytes is not None and s.trips]
    seen: list[Ints] = []
    for number, own, step in sorted(crossing, key=lambda each: -int(each[1].max()) * each[2].trips):
        if len(seen) < _STEPS_DRAWN and not any(np.array_equal(own, other) for other in seen):
            seen.append(own)
            views.append({"step": number, "of_cycles": step.trip_cycles.total, **_view(own, chip, block)})
    whole = {"step": None, "of_cycles": profile.cycles.total, **_view(loads, chip, block)}
    return {"block": block, "views": [whole, *views]}


def _view(loads: Ints, chip: Chip, block: int) -> dict[str, Any]:
    """The wires of `block` by `block` tiles share their largest figure."""
    grid = loads.reshape(chip.mesh_shape)
    for axis in (1, 2):
        grid = np.maximum.reduceat(grid, np.arange(0, grid.shape[axis], block), axis=axis)
    return {"loads": grid.tolist(), **Busiest.of(loads, chip)._asdict()}
