"""The profile file: a `Profile`'s fields as msgpack. docs/exports.md describes the format."""

import dataclasses
import functools
import math
import os
import types
import typing
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack
import numpy as np

from ipusim.dtypes import Ints
from ipusim.errors import Error
from ipusim.profiling.profile import PASSES, ROLES, Profile, RoleMemory, Step, check_profile
from ipusim.support.files import open_input, write_whole

FORMAT, VERSION = "ipusim profile", 4

_ELEMENT = np.dtype("<i8")
_MAX_LENGTH = 1 << 24


def save_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    """Writes a profile, whole or not at all."""
    check_profile(profile)
    packed: dict[int, bytes] = {}  # Equal steps share their arrays.

    def encoded(value: Any) -> object:
        if not isinstance(value, np.ndarray):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if id(value) not in packed:
            packed[id(value)] = zlib.compress(value.astype(_ELEMENT).tobytes())
        return packed[id(value)]

    with write_whole(path) as file:
        msgpack.pack({"format": FORMAT, "version": VERSION, "profile": profile}, file, default=encoded)


def load_profile(path: str | os.PathLike[str]) -> Profile:
    """Reads a profile that `save_profile` or `--profile` wrote."""
    with open_input(path) as file:
        data = file.read()
    if FORMAT.encode() not in data[:32]:
        raise Error(f"{path} is not an ipusim profile; write one with --profile")
    try:
        document = msgpack.unpackb(data)
        if (version := document["version"]) not in range(1, VERSION + 1):
            raise Error(f"{path} is a profile of version {version!r}; this ipusim reads up to {VERSION}, so upgrade it")
        chip = document["profile"]["chip"]
        # A mesh has four wires for each place, and under two places for each tile.
        length = min(chip["tiles"] * max(chip["ipus"], 8), _MAX_LENGTH)
        profile: Profile = _decoded(Profile, document["profile"], functools.cache(partial(_unpacked, length)))
        _check(profile)
    except (ValueError, KeyError, TypeError, OverflowError, zlib.error, msgpack.UnpackException) as error:
        raise Error(f"{path} is a truncated or damaged profile; write it again") from error
    return profile


def _unpacked(length: int, data: bytes) -> Ints:
    """The limit on the `length` keeps a small file from unpacking into a huge array."""
    return np.frombuffer(zlib.decompressobj().decompress(data, max(length, 0) * _ELEMENT.itemsize + 1), _ELEMENT)


def _decoded(kind: Any, value: Any, array: Callable[[bytes], Ints]) -> Any:
    """Builds a value of an annotated type, and raises ValueError if the data is of another.

    Later versions only added fields. Their defaults say what an older file meant.
    """
    arguments = typing.get_args(kind)
    if kind == Ints:
        return array(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(
            **{name: _decoded(hint, value[name], array) for name, hint in _hints(kind).items() if name in value}
        )
    if isinstance(kind, types.UnionType) and value is not None and arguments[1:] == (type(None),):
        return _decoded(arguments[0], value, array)
    if typing.get_origin(kind) is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(_decoded(each, item, array) for each, item in zip(kinds, value, strict=True))
    if not (type(None) in arguments if value is None else isinstance(value, kind)):
        raise ValueError(f"{value!r} is not {kind}")
    return value


_hints = functools.cache(typing.get_type_hints)


def _check(profile: Profile) -> None:
    """Positions must point at something, arrays must have their lengths, and what is divided by must be positive."""
    chip, memory, steps = profile.chip, profile.memory, range(len(profile.steps))
    if (
        min(chip.tiles, chip.ipus, chip.replicas, chip.tensor_parallel, memory.capacity_bytes, profile.micro_batches)
        < 1
    ):
        raise ValueError("not positive")
    chips, rows = range(chip.shown_ipus), range(len(profile.operators))
    rates = [chip.peak_flops_per_second, chip.exchange_bytes_per_second, chip.link_bytes_per_second]
    rates += chip.sending_bytes_per_second, chip.wire_bytes_per_cycle, chip.idle_watts or 0
    sizes = chip.io_tiles, chip.offchip_bytes, chip.offchip_bytes_per_second, *memory.offchip_bytes

    def has_arrays(owner: object, count: int) -> bool:
        lengths = {"mesh_bytes": math.prod(chip.mesh_shape)}
        return count > 0 and all(
            len(array) == lengths.get(name, count * chip.tiles) and array.min() >= 0
            for name, array in vars(owner).items()
            if isinstance(array, np.ndarray)
        )

    def is_sound(step: Step) -> bool:
        return (
            has_arrays(step, len(step.chips))
            and all(each in chips for each in step.chips)
            and min(step.hidden_trips, step.trips - step.hidden_trips, step.sync_cycles, step.flops, step.offchip_bytes)
            >= 0
            and bool(step.shares)
            and all(0 <= each < np.inf for each in (step.hops, step.slowest_cycles, *vars(step.energy).values()))
            and all(row in rows and 0 < weight < np.inf for row, weight in step.shares)
        )

    def has_figures(each: RoleMemory) -> bool:
        has_lengths = (len(each.chip_bytes), len(each.step_bytes)) == (len(chips), len(steps))
        return each.role in ROLES and has_lengths and has_arrays(each, len(chips))

    if not (
        0 < chip.clock_hz < np.inf
        and all(0 <= rate < np.inf for rate in (*rates, *sizes))
        and (chip.offchip_bytes_per_second > 0 or not any(memory.offchip_bytes))
        and 0 <= chip.mesh_width <= chip.tiles > chip.io_tiles
        and (chip.wire_bytes_per_cycle > 0 or not chip.mesh_width)
        and len(memory.offchip_bytes) in (0, len(chips))
        and all(0 < wire.bytes_per_second < np.inf and wire.size_bytes >= 0 for wire in profile.wires)
        and has_arrays(memory, len(chips))
        and all(map(has_figures, memory.roles))
        and all(operator.pass_name in ("", *PASSES) for operator in profile.operators)
        and all(isinstance(x, str) or math.isfinite(x) for each in chip.changes for x in (each.base_value, each.value))
        and (profile.request is None or min(dataclasses.astuple(profile.request)) >= 0)
        and 0 <= memory.fullest_tile < len(memory.peak_bytes)
        and (memory.fullest_step is None or memory.fullest_step in steps)
        and all(map(is_sound, profile.steps))
        and all(isinstance(each.options, dict) and 0 <= each.speedup < np.inf for each in profile.suggestions or ())
        and min(dataclasses.astuple(profile.repetition)) >= 0
        and profile.repetition.times < profile.micro_batches
        and all(0 <= span.first_step <= span.stop_step <= len(steps) for span in profile.spans)
        and all(
            life.chip in chips and -1 <= life.first_step <= life.last_step <= len(steps) for life in memory.lifetimes
        )
    ):
        raise ValueError("inconsistent")
