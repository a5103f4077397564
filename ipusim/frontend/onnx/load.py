"""Reads a model from any of ONNX's file formats, and refuses what is not one."""

import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from ipusim.errors import Error
from ipusim.frontend.onnx.coverage import opsets_of
from ipusim.frontend.onnx.external import ExternalData, external_tensors, location_of
from ipusim.frontend.onnx.structure import check_structure
from ipusim.support.files import decoded, open_input

_EXPORT = "export the model to ONNX first"

# Files that people take for ONNX models, by their first bytes.
_LOOKALIKES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`",
    rb"PK\x03\x04": f"a zip archive (a PyTorch checkpoint?), not an ONNX model; unpack it or {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle (a PyTorch checkpoint?), not an ONNX model; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file (a Keras checkpoint?), not an ONNX model; {_EXPORT}",
    rb'(?s:.{4})\0{4}\{"': f"a safetensors file, not an ONNX model; {_EXPORT}",
    rb"\x1f\x8b": "a gzip archive, not an ONNX model; unpack it first",
    rb"\x93NUMPY": "a NumPy array, not an ONNX model; name the model's file",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not an ONNX model; download the raw file instead",
}
_HEAD_BYTES = 64
_IR_VERSION_TAG = b"\x08"  # Protobuf writes fields in order, so every binary model starts with this.


@dataclass(frozen=True)
class Model:
    """An ONNX model whose external data, if it has any, is still on disk."""

    proto: onnx.ModelProto = field(repr=False)
    name: str
    files: ExternalData | None
    """None for a model that came from memory."""

    @property
    def folder(self) -> Path | None:
        """Where the external data is."""
        return self.files.folder if self.files else None

    @property
    def data_paths(self) -> list[Path]:
        return self.files.paths if self.files else []

    @property
    def data_roles(self) -> dict[str, str]:
        """The data files, as `check_apart` takes them."""
        return {f"the model's data file {path}": str(path) for path in self.data_paths}


def load_model(source: str | os.PathLike[str] | onnx.ModelProto) -> Model:
    """Reads a model file in the format that its suffix names, or wraps a caller's proto without copying it."""
    if isinstance(source, onnx.ModelProto):
        _check(source, "the model")
        return Model(source, source.graph.name or "model", None)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source)
    proto = _read(path)
    _check(proto, str(path))
    return Model(proto, path.name, ExternalData(path, map(location_of, external_tensors(proto))))


def _read(path: Path) -> onnx.ModelProto:
    with open_input(path) as file:
        head = file.read(_HEAD_BYTES)
        for pattern, verdict in _LOOKALIKES.items():
            if re.match(pattern, head):
                raise Error(f"{path} is {verdict}")
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise Error(f"{path} is over ONNX's limit of 2 GiB; name the model, with its weights as external data")
        file.seek(0)
        data = file.read()
    suffix = path.suffix.lower()
    form = "onnxtxt" if suffix == ".txt" else onnx.serialization.registry.get_format_from_file_extension(suffix)
    if form is None or form == "protobuf":
        return _parse_binary(data, path)
    return _parse_text(data, form, path)


def _parse_binary(data: bytes, path: Path) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise Error(f"{path} is damaged, or nests subgraphs deeper than protobuf reads, about 30") from error
        if data.startswith(_IR_VERSION_TAG):
            raise Error(f"{path} is truncated or damaged; download or export it again") from error
        raise Error(f"{path} is not an ONNX model; if it is in ONNX's text format, name it *.onnxtxt") from error


def _parse_text(data: bytes, form: str, path: Path) -> onnx.ModelProto:
    try:
        text = decoded(data)
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text; save it as UTF-8 or, if it is binary, name it *.onnx") from error
    try:
        # The registry's reader of ONNX's own text format only adds a warning that the format is experimental.
        return onnx.parser.parse_model(text) if form == "onnxtxt" else onnx.load_model_from_string(text, form)
    except (
        onnx.parser.ParseError,
        text_format.ParseError,
        json_format.ParseError,
        DecodeError,
        RecursionError,
    ) as error:
        raise Error(f"{path} is not a valid ONNX model in the {form} format:\n{_parser_message(error)}") from error


def _parser_message(error: Exception) -> str:
    """The parsers quote the line at fault, which can hold a whole tensor; ONNX's own reports in bytes."""
    detail = error.args[0]
    message = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
    return "\n".join(textwrap.shorten(line, 160, placeholder=" ...") for line in message.splitlines()[:3])


def _check(proto: onnx.ModelProto, subject: str) -> None:
    if not proto.HasField("graph"):
        raise Error(f"{subject} has no graph, so it is truncated or not an ONNX model; export it again")
    if not proto.graph.output:
        raise Error(f"{subject} has no graph outputs, so there is nothing to compute; declare at least one")
    if not opsets_of(proto):
        raise Error(f"{subject} declares no opset; add an opset_import or, if it is truncated, export it again")
    newest = onnx.defs.onnx_opset_version()
    for opset in proto.opset_import:
        if opset.domain in {"", "ai.onnx"} and opset.version > newest:
            raise Error(
                f"{subject} uses opset {opset.version}, but onnx {onnx.__version__} knows opsets up to {newest}; "
                "upgrade onnx, or export for an older opset"
            )
    try:
        check_structure(proto)
    except Error as error:
        raise Error(f"{subject}: {error}") from error
