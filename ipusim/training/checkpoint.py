"""The checkpoint file: a zip archive of a JSON header and the raw bytes of each array of the state.

Arrays pass through one at a time, so a checkpoint may be larger than the host's memory.
"""

import contextlib
import hashlib
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ipusim.dtypes import Array, element_type
from ipusim.errors import Error
from ipusim.frontend.onnx.load import Model
from ipusim.frontend.onnx.tensors import read_tensor
from ipusim.runtime.stash import bytes_of
from ipusim.support.files import open_input, write_whole

_FORMAT, _VERSION = "ipusim checkpoint", 1
_HEADER = "header.json"

PathLike = str | os.PathLike[str]
State = Iterable[tuple[str, Array]]
#: What a checkpoint means that is older than these settings.
_UNLESS_SAID = {"optimiser precision": "float32", "clipping norm": None}


def write_checkpoint(path: PathLike, settings: Mapping[str, Any], position: Any, state: State) -> None:
    """`settings` are what must not change between writing and reading, each under the name that a user knows it by."""
    try:
        json.dumps(position)
    except (TypeError, ValueError) as error:
        raise Error(f"a checkpoint's position must be plain data that JSON can hold: {error}") from error
    with write_whole(path) as file, zipfile.ZipFile(file, "w") as archive:
        arrays = []
        for number, (name, array) in enumerate(state):
            arrays.append({"name": name, "dtype": array.dtype.name, "shape": array.shape})
            archive.writestr(zipfile.ZipInfo(f"arrays/{number}"), bytes_of(array))
        header = {"format": _FORMAT, "version": _VERSION, "settings": settings, "position": position, "arrays": arrays}
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))


@contextlib.contextmanager
def open_checkpoint(path: PathLike, settings: Mapping[str, Any]) -> Iterator[tuple[Any, State]]:
    """Gives the position, and the state for reading inside the block."""
    with open_input(path) as file:
        if file.read(2) != b"PK":
            raise Error(f"{path} is not an ipusim checkpoint")
        with _damage(path):
            archive = zipfile.ZipFile(file)
            header = json.loads(_member(archive, _HEADER)) if _HEADER in archive.namelist() else None
            if not isinstance(header, dict) or header.get("format") != _FORMAT:
                raise Error(f"{path} is not an ipusim checkpoint")
            if header["version"] != _VERSION:
                raise Error(
                    f"{path} is a checkpoint of version {header['version']}, but this ipusim reads version {_VERSION}; "
                    "upgrade ipusim"
                )
            check_settings(path, _UNLESS_SAID | header["settings"], settings)
            position = header["position"]
        yield position, _arrays(archive, header, path)


def check_settings(path: PathLike, saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    for name, value in json.loads(json.dumps(settings)).items():
        if saved[name] != value:
            values = "" if isinstance(value, list | dict) else f": {saved[name]}, not {value}"
            raise Error(
                f"{path} is a checkpoint of training with another {name}{values}. "
                "Go on with the same, or name another file to start afresh"
            )


def digest(arrays: Iterable[tuple[str, Array]]) -> dict[str, str]:
    """A setting that stands for arrays."""
    found = hashlib.sha256()
    for name, array in arrays:
        found.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        found.update(repr(array.tolist()).encode() if array.dtype == object else bytes_of(array))
    return {"sha256": found.hexdigest()}


def model_digest(model: Model) -> dict[str, str]:
    """Covers the nodes and the values of the weights, but not where those are stored."""
    proto, graph = model.proto, model.proto.graph

    def parts() -> Iterator[tuple[str, Array]]:
        messages: list[Any] = [*proto.opset_import, *proto.functions, *graph.node, *graph.sparse_initializer]
        for message in messages:
            yield "", np.frombuffer(message.SerializeToString(deterministic=True), np.uint8)
        for tensor in graph.initializer:
            yield tensor.name, read_tensor(tensor, model.files)

    return digest(parts())


def _arrays(archive: zipfile.ZipFile, header: Mapping[str, Any], path: PathLike) -> State:
    with _damage(path):
        for number, entry in enumerate(header["arrays"]):
            values = np.frombuffer(_member(archive, f"arrays/{number}"), element_type(entry["dtype"]))
            if values.size != math.prod(entry["shape"]):
                raise zipfile.BadZipFile
            yield str(entry["name"]), values.reshape(entry["shape"])


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Checks the member's CRC. Ours are never compressed, so none is larger than the file."""
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise zipfile.BadZipFile
    return archive.read(name)


@contextlib.contextmanager
def _damage(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{path} is a truncated or damaged checkpoint; use a copy, or delete it to start afresh") from error
