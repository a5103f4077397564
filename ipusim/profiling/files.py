"""The profile file: a `Profile`'s fields as msgpack. docs/cli.md describes the format."""

import dataclasses
import functools
import os
import types
import typing
import zlib
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from ipusim.dtypes import Ints
from ipusim.errors import Error
from ipusim.files import open_input, write_whole
from ipusim.profiling.profile import Profile

FORMAT, VERSION = "ipusim profile", 1

_ELEMENT = np.dtype("<i8")


def save_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    """Writes a profile, whole or not at all."""
    with write_whole(Path(path)) as file:
        msgpack.pack({"format": FORMAT, "version": VERSION, "profile": profile}, file, default=_encoded)


def _encoded(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return zlib.compress(value.astype(_ELEMENT).tobytes())
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def load_profile(path: str | os.PathLike[str]) -> Profile:
    """Reads a profile that `save_profile` or `--profile` wrote."""
    with open_input(Path(path)) as file:
        data = file.read()
    if FORMAT.encode() not in data[:32]:
        raise Error(f"{path} is not an ipusim profile; write one with --profile")
    try:
        document = msgpack.unpackb(data)
        if document["version"] != VERSION:
            raise Error(
                f"{path} is a profile of version {document['version']!r}; this ipusim reads {VERSION}, so upgrade it"
            )
        profile: Profile = _decoded(Profile, document["profile"], document["profile"]["chip"]["tiles"])
        _check(profile)
    except (ValueError, KeyError, TypeError, OverflowError, zlib.error, msgpack.UnpackException) as error:
        raise Error(f"{path} is a truncated or damaged profile; write it again") from error
    return profile


def _decoded(kind: Any, value: Any, tiles: int) -> Any:
    """Builds a value of an annotated type, and raises ValueError if the data is of another."""
    arguments = typing.get_args(kind)
    if kind == Ints:
        # The limit keeps a small file from unpacking into a huge array.
        array = np.frombuffer(zlib.decompressobj().decompress(value, max(tiles, 0) * _ELEMENT.itemsize + 1), _ELEMENT)
        return array.reshape(tiles)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _decoded(hint, value[name], tiles) for name, hint in _hints(kind).items()})
    if typing.get_origin(kind) is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(_decoded(each, item, tiles) for each, item in zip(kinds, value, strict=True))
    if not isinstance(value, arguments if isinstance(kind, types.UnionType) else kind):
        raise ValueError(f"{value!r} is not {kind}")
    return value


_hints = functools.cache(typing.get_type_hints)


def _check(profile: Profile) -> None:
    """Positions must point at something, and what is divided by must be positive."""
    memory, rows = profile.memory, range(len(profile.operators))
    is_sound = (
        0 <= memory.fullest_tile < profile.chip.tiles
        and memory.fullest_step in (None, *range(len(profile.steps)))
        and min(memory.capacity_bytes, profile.chip.clock_hz) > 0
        and all(
            step.shares and all(row in rows and 0 < weight < np.inf for row, weight in step.shares)
            for step in profile.steps
        )
    )
    if not is_sound:
        raise ValueError("inconsistent")
