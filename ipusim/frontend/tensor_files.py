"""Inputs and outputs on disk: NumPy's .npy and .npz, and ONNX's .pb. Nothing is ever pickled or unpickled."""

import contextlib
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.lib import format as npy

from ipusim.dtypes import is_foreign
from ipusim.errors import Error
from ipusim.frontend.onnx.external import ExternalData, external_tensors, location_of
from ipusim.frontend.onnx.tensors import read_tensor
from ipusim.support.files import open_input, write_whole
from ipusim.support.host_memory import require_host_memory

_ZIP_MAGIC = b"PK"


def read_array(path: str | os.PathLike[str]) -> np.ndarray:
    """The array in a .npy file, or in a .pb file that holds an ONNX tensor."""
    path = Path(path)
    with open_input(path) as file:
        require_host_memory(path.stat().st_size, f"reading {path}")
        if path.suffix.lower() == ".pb":
            return _read_pb(file, path)
        head = _peek(file)
        if head.startswith(_ZIP_MAGIC):
            raise Error(f"{path} is an archive, not one array; pass an .npz file with --inputs")
        if head != npy.MAGIC_PREFIX:
            raise Error(f"{path} is not a .npy file or a .pb tensor; save the array with numpy.save")
        return _read_npy(file, str(path))


def data_paths_of(path: str | os.PathLike[str]) -> list[Path]:
    """The other files that `read_array` reads: a .pb tensor may have external data."""
    if Path(path).suffix.lower() != ".pb":
        return []
    with open_input(path) as file, contextlib.suppress(DecodeError):
        tensor = onnx.load_tensor_from_string(file.read())
        return ExternalData(Path(path), map(location_of, external_tensors(tensor))).paths
    return []


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays in an .npz file, by name and in its order."""
    with open_input(path) as file:
        head = _peek(file)
        if head == npy.MAGIC_PREFIX:
            raise Error(f"{path} is one array with no name; pass it with --input NAME={path}")
        if not head.startswith(_ZIP_MAGIC):
            raise Error(f"{path} is not an .npz file; save the arrays with numpy.savez")
        try:
            with zipfile.ZipFile(file) as archive:
                require_host_memory(sum(member.file_size for member in archive.infolist()), f"unpacking {path}")
                return dict(_read_member(archive, member, path) for member in archive.namelist())
        except Error:
            raise
        except Exception as error:  # zipfile and each of its codecs report damage with exceptions of their own.
            raise Error(f"{path} is truncated or damaged; save it again") from error


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz file at exactly `path`, whole or not at all. Types that .npy lacks are widened, losslessly."""
    # numpy.savez takes the names as keywords, so it cannot save an array called "file" or "allow_pickle".
    with write_whole(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, _storable(np.asarray(array)), allow_pickle=False)


def _peek(file: IO[bytes]) -> bytes:
    head = file.read(len(npy.MAGIC_PREFIX))
    file.seek(0)
    return head


def _read_pb(file: IO[bytes], path: Path) -> np.ndarray:
    try:
        return read_tensor(onnx.load_tensor_from_string(file.read()), ExternalData(path))
    except DecodeError as error:
        raise Error(f"{path} is damaged or not an ONNX tensor; save it again with onnx.save_tensor") from error
    except Error as error:
        raise Error(f"{path} is not a usable ONNX tensor: {error}") from error


def _read_member(archive: zipfile.ZipFile, member: str, path: str | os.PathLike[str]) -> tuple[str, np.ndarray]:
    if not member.endswith(".npy"):
        raise Error(f"{path} holds {member!r}, which is not a .npy array; save the arrays with numpy.savez")
    name = member.removesuffix(".npy")
    with archive.open(member) as file:
        return name, _read_npy(file, f"array {name!r} in {path}")


def _read_npy(file: IO[bytes], subject: str) -> np.ndarray:
    try:
        array = npy.read_array(file, allow_pickle=False)
    except MemoryError as error:
        raise Error(f"{subject} is damaged, or too large to hold in memory") from error
    except Exception as error:  # The header is Python source, so a damaged one can fail in any way that parsing can.
        if str(error).startswith("Object arrays"):
            raise Error(f"{subject} holds pickled objects, which are unsafe to load; save a numeric array") from error
        raise Error(f"{subject} is truncated or damaged; save it again") from error
    if array.dtype.kind == "V":
        raise Error(f"{subject} holds records or raw bytes, as NumPy saves bfloat16 and FP8; save it as float32")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _storable(array: np.ndarray) -> np.ndarray:
    if array.dtype == object:  # ONNX's strings
        return array.astype(str)
    if is_foreign(array.dtype):
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array
