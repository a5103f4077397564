"""Writes a model with new weights as ONNX, whole or not at all."""

import contextlib
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto, numpy_helper

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.frontend.onnx.external import ExternalData, all_tensors
from ipusim.frontend.onnx.load import Model, load_model
from ipusim.frontend.onnx.tensors import read_tensor
from ipusim.support.files import check_apart, check_writable, write_whole

# Protobuf's limit, less room for the nodes.
_MAX_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (64 << 20)
# Smaller tensors stay in the model: shape inference cannot read external data.
_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT_BYTES = 64

Weights = Iterable[tuple[str, Array]]


def check_destination(path: str | os.PathLike[str]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".txt" or onnx.serialization.registry.get_format_from_file_extension(suffix) not in (None, "protobuf"):
        raise Error(f"cannot write {path}: a trained model is saved in ONNX's binary format; name it *.onnx")
    check_writable(path)


def save_model(model: Model, weights: Weights, path: str | os.PathLike[str]) -> None:
    """Two files cannot be replaced at once, so external data goes to a new file and the model is replaced last.

    The replaced model's data stays, since a copy of that model or a live session may need it.
    """
    check_destination(path)
    check_apart({"the saved model": os.fspath(path)}, model.data_roles)
    path, proto = Path(path), onnx.ModelProto()
    proto.CopyFrom(model.proto)
    has_data = bool(model.data_paths) or sum(map(_size_bytes, all_tensors(proto))) > _MAX_INLINE_BYTES
    data = _new_data_file(path) if has_data else None
    try:
        with write_whole(path) as file:
            if data:
                new = _write_data(proto, model.files, weights, data)
            else:
                new = {name: numpy_helper.from_array(values, name) for name, values in weights}
            for tensor in proto.graph.initializer:
                if tensor.name in new:
                    tensor.CopyFrom(new[tensor.name])
            file.write(proto.SerializeToString())
    except BaseException:
        if data and os.path.lexists(data) and data.resolve() not in _data_paths(path):
            data.unlink()
        raise


def _write_data(
    proto: onnx.ModelProto, files: ExternalData | None, weights: Weights, path: Path
) -> dict[str, TensorProto]:
    """Moves the model's other tensors to the file too, and returns the tensors of `weights`."""
    with write_whole(path) as file:
        new = {name: _stored(values, name, file, path.name) for name, values in weights}
        for tensor in proto.graph.initializer:
            if tensor.name in new:
                tensor.CopyFrom(TensorProto(name=tensor.name))
        for tensor in all_tensors(proto):
            if _size_bytes(tensor) >= _MIN_EXTERNAL_BYTES or tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(_stored(read_tensor(tensor, files), tensor.name, file, path.name))
    return new


def _size_bytes(tensor: TensorProto) -> int:
    if tensor.data_type == TensorProto.STRING or tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return 0
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def is_data_file(path: Path, model_path: Path) -> bool:
    """Whether a model that is saved at `model_path` may have its data at `path`, now or later."""
    is_beside = os.path.realpath(path.parent) == os.path.realpath(model_path.parent)
    return is_beside and _data_number(model_path, path.name) is not None


def _data_number(path: Path, name: str) -> int | None:
    """Which of the data files that are saved with `path` is called `name`, counting from 0, if any is."""
    match = re.fullmatch(rf"{re.escape(path.name)}(?:\.([0-9]+))?\.data", name)
    return int(match[1] or 0) if match else None


def _new_data_file(path: Path) -> Path:
    """A copy of an earlier model may still name an earlier file, so the numbers only go up, also past deleted ones."""
    names = [each.name for each in (*path.parent.glob("*.data"), *_data_paths(path))]
    numbers = [number for name in names if (number := _data_number(path, name)) is not None]
    return path.with_name(f"{path.name}.{max(numbers) + 1}.data" if numbers else f"{path.name}.data")


def _data_paths(path: Path) -> list[Path]:
    """Those of the model at `path`, if one is there."""
    with contextlib.suppress(Error):
        return load_model(path).data_paths
    return []


def _stored(values: Array, name: str, file: BinaryIO, location: str) -> TensorProto:
    """A tensor whose data is appended to `file`, unless it is small."""
    tensor = numpy_helper.from_array(values, name)
    if _size_bytes(tensor) < _MIN_EXTERNAL_BYTES:
        return tensor
    file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
    offset = file.tell()
    onnx.external_data_helper.set_external_data(tensor, location, offset, file.write(tensor.raw_data))
    tensor.ClearField("raw_data")
    # A copy, since a message frees the memory of a cleared field only when it goes itself.
    stub = TensorProto()
    stub.CopyFrom(tensor)
    return stub
