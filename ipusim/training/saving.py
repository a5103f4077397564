"""Writes a model with new weights as ONNX, whole or not at all."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from onnx import TensorProto, numpy_helper

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.frontend.onnx.load import Model, load_model
from ipusim.frontend.onnx.tensors import read_tensor
from ipusim.support.files import check_writable, write_whole

# Protobuf's limit, less room for the nodes.
_MAX_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (64 << 20)
# Smaller tensors stay in the model: shape inference cannot read external data.
_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT_BYTES = 64


def check_destination(path: str | os.PathLike[str]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".txt" or onnx.serialization.registry.get_format_from_file_extension(suffix) not in (None, "protobuf"):
        raise Error(f"cannot write {path}: a trained model is saved in ONNX's binary format; name it *.onnx")
    check_writable(path)


def save_model(model: Model, weights: Iterable[tuple[str, Array]], path: str | os.PathLike[str]) -> None:
    """Two files cannot be replaced at once, so external data goes to a new file and the model is replaced last."""
    check_destination(path)
    path, proto = Path(path), onnx.ModelProto()
    proto.CopyFrom(model.proto)
    sources = _data_files(model)
    has_data = bool(sources) or sum(map(_size_bytes, _tensors(proto))) > _MAX_INLINE_BYTES
    initializers = {tensor.name: tensor for tensor in proto.graph.initializer}
    # The session may still have to read the weights that it does not train.
    superseded = _own_data_files(path) - sources
    names = (f"{path.name}{f'.{number}' if number else ''}.data" for number in itertools.count())
    data = next(path.with_name(name) for name in names if not os.path.lexists(path.with_name(name)))
    try:
        with write_whole(path) as file:
            if has_data:
                with write_whole(data) as data_file:
                    new = {name: _stored(values, name, data_file, data.name) for name, values in weights}
                    for name in new:
                        initializers[name].Clear()
                    for tensor in _tensors(proto):
                        if _size_bytes(tensor) >= _MIN_EXTERNAL_BYTES or tensor.data_location == TensorProto.EXTERNAL:
                            tensor.CopyFrom(
                                _stored(read_tensor(tensor, model.folder), tensor.name, data_file, data.name)
                            )
            else:
                new = {name: numpy_helper.from_array(values, name) for name, values in weights}
            for name, tensor in new.items():
                initializers[name].CopyFrom(tensor)
            file.write(proto.SerializeToString())
    except BaseException:
        if data.exists() and data.resolve() not in _own_data_files(path):
            data.unlink()
        raise
    for old in superseded:
        with contextlib.suppress(OSError):
            old.unlink()


def _tensors(message: Any) -> Iterator[TensorProto]:
    """Also those of attributes, subgraphs, functions and sparse tensors."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(child)


def _size_bytes(tensor: TensorProto) -> int:
    if tensor.data_type == TensorProto.STRING or tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return 0
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _data_files(model: Model) -> set[Path]:
    external = (tensor for tensor in _tensors(model.proto) if tensor.data_location == TensorProto.EXTERNAL)
    names = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    return {(model.folder or Path()).resolve() / name for name in names}


def _own_data_files(path: Path) -> set[Path]:
    """The data files of the model at `path` that are named after it, as `save_model` names them."""
    pattern = re.compile(rf"{re.escape(path.name)}(\.\d+)?\.data")
    with contextlib.suppress(Error, OSError):
        if named := {file for file in path.parent.resolve().iterdir() if pattern.fullmatch(file.name)}:
            return named & _data_files(load_model(path))
    return set()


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
