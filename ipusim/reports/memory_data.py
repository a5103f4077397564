"""What the page's charts of memory are given. They are stacks of layers, one for each role."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ipusim.dtypes import Ints
from ipusim.profiling.chips import name_tile
from ipusim.profiling.fit import peak_moment
from ipusim.profiling.profile import Profile

# A profile without roles has these layers in their place.
_LAYERS_OF_KINDS = {"input": "temporary", "exchange": "buffers"}


def memory_data(profile: Profile) -> dict[str, Any]:
    memory = profile.memory
    chip = memory.fullest_tile // profile.chip.tiles
    steps = [number for number, step in enumerate(profile.steps) if chip in step.chips]
    resident = {each.role: each.resident_bytes for each in memory.roles} or {"resident": memory.resident_bytes}
    tile_layers = {"code": memory.code_bytes} | {role: array for role, array in resident.items() if array.any()}
    tile_layers["temporary"] = memory.peak_bytes - memory.resident_bytes - memory.code_bytes
    return {
        "peak_bytes": memory.peak_bytes.tolist(),
        "tile_layers": {name: array.tolist() for name, array in tile_layers.items()},
        "chip_roles": {each.role: each.chip_bytes for each in memory.roles},
        "fullest_name": name_tile(profile.chip, memory.fullest_tile),
        "fullest_step": memory.fullest_step,
        "peak_moment": peak_moment(profile),
        "fullest_tensors": [asdict(item) | {"layer": _layer(item.role, item.kind)} for item in memory.fullest_tensors],
        "lifetimes": [
            (life.name, _layer(life.role, life.kind), life.first_step, life.last_step, life.fullest_tile_bytes * copies)
            for life in memory.lifetimes
            if life.fullest_tile_bytes and (copies := life.copies if life.kind == "resident" else 1)
        ],
        "steps": steps,
        "step_layers": {name: array.tolist() for name, array in _step_layers(profile, steps).items() if array.any()},
    }


def _layer(role: str, kind: str) -> str:
    return role or _LAYERS_OF_KINDS.get(kind, kind)


def _step_layers(profile: Profile, numbers: list[int]) -> dict[str, Ints]:
    """The fullest tile in these steps of its chip, from the lowest layer up."""
    memory, steps = profile.memory, [profile.steps[number] for number in numbers]
    chip, tile = divmod(memory.fullest_tile, profile.chip.tiles)
    code = np.full(len(steps), memory.code_bytes[memory.fullest_tile])
    if memory.roles:
        return {"code": code} | {each.role: np.array(each.step_bytes, np.int64)[numbers] for each in memory.roles}
    resident = np.full(len(steps), memory.resident_bytes[memory.fullest_tile])
    live = np.array([step.live_bytes[step.chips.index(chip) * profile.chip.tiles + tile] for step in steps], np.int64)
    received = np.array([0 if step.chips[1:] else step.received_bytes[tile] for step in steps], np.int64)
    return {"code": code, "resident": resident, "temporary": live - resident - received, "buffers": received}
