"""The values of ONNX tensors: inline, external and sparse."""

import math
import os
import sys
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto

from ipusim.errors import Error
from ipusim.frontend.onnx.external import META_DEVICE, ExternalData, location_of

# NumPy gives each of these a byte, but files pack them.
_PACKED_BITS: dict[int, int] = {
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
}


def read_tensor(tensor: TensorProto, files: ExternalData | None) -> np.ndarray:
    """The tensor's values, which may be read-only. External data is read from `files`, and `tensor` is left as is."""
    subject = _subject(tensor)
    _check_dims(tensor.dims, subject)
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"{subject} has the unknown element type {tensor.data_type}; export it again")
    if location_of(tensor) == META_DEVICE:
        raise Error(
            f"{subject} has no values, since its module was on PyTorch's meta device; "
            "such a model serves estimates, and a run needs one from a module with weights"
        )
    if tensor.data_location == TensorProto.EXTERNAL:
        try:
            data = _external_bytes(tensor, files)
        except Error as error:
            raise Error(f"external data of {subject}: {error}") from error
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if data and tensor.data_type not in _PACKED_BITS and not dtype.hasobject and sys.byteorder == "little":
            # The way through a message would hold three copies.
            return np.frombuffer(data, dtype).reshape(tensor.dims)
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
    try:
        return onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise Error(f"the data of {subject} does not match its type, {_describe(tensor)}; export it again") from error


def read_sparse_tensor(sparse: onnx.SparseTensorProto, files: ExternalData | None) -> np.ndarray:
    """The dense form of a sparse tensor."""
    subject = f"sparse {_subject(sparse.values)}"
    dims = list(sparse.dims)
    _check_dims(dims, subject)
    values = read_tensor(sparse.values, files)
    indices = read_tensor(sparse.indices, files) if sparse.HasField("indices") else np.empty(0, np.int64)
    if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in {(values.size,), (values.size, len(dims))}:
        raise Error(
            f"{subject} has values of shape {list(values.shape)} and {indices.dtype} indices of shape "
            f"{list(indices.shape)}; it needs a vector of values, and an integer index or coordinate for each"
        )
    try:
        dense = np.full(dims, "", object) if values.dtype == object else np.zeros(dims, values.dtype)
    except (MemoryError, ValueError) as error:
        raise Error(f"{subject} has the shape {dims}, which is too large to hold in memory") from error
    indexed, coordinates = (dense.reshape(-1), indices[:, None]) if indices.ndim == 1 else (dense, indices)
    if ((coordinates < 0) | (coordinates >= indexed.shape)).any():
        raise Error(f"{subject} has an index outside its shape {dims}; export it again")
    indexed[tuple(coordinates.T)] = values
    return dense


def _external_bytes(tensor: TensorProto, files: ExternalData | None) -> bytes:
    """Stands in for onnx's own reader, which refuses every linked file, and so any model in a Hugging Face cache."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = location_of(tensor)
    if not location or "\0" in location:
        raise Error(f"its location {location!r} is not a file name; export the model again")
    if files is None:
        raise Error(f"a model in memory has no folder to find {location!r} in; pass the model's path instead")
    path = files.path(location)

    bits = _PACKED_BITS.get(tensor.data_type, 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    needed_bytes = (math.prod(tensor.dims) * bits + 7) // 8
    offset, length = _byte_count(entries, "offset"), _byte_count(entries, "length")
    if length not in {0, needed_bytes}:  # As in onnxruntime, 0 means that the length is not given.
        raise Error(f"its length is {length} bytes, but {_describe(tensor)} takes {needed_bytes}; export it again")
    if needed_bytes == 0:
        return b""
    with files.open(path) as file:
        file_bytes = file.seek(0, os.SEEK_END)
        if offset + needed_bytes > file_bytes:
            raise Error(
                f"{path} is truncated: it has {file_bytes} bytes and needs {offset + needed_bytes}; copy it again"
            )
        file.seek(offset)
        return file.read(needed_bytes)


def _byte_count(entries: dict[str, str], key: str) -> int:
    text = entries.get(key, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise Error(f"its {key} {text[:40]!r} is not a number of bytes; export the model again")
    return int(text)


def _check_dims(dims: Sequence[int], subject: str) -> None:
    if any(dim < 0 for dim in dims):
        raise Error(f"{subject} has a negative dimension in its shape {list(dims)}; export it again")


def _subject(tensor: TensorProto) -> str:
    return f"tensor {tensor.name!r}" if tensor.name else "tensor (unnamed)"


def _describe(tensor: TensorProto) -> str:
    return f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)}{list(tensor.dims)}"
