"""The files of a model's external data: where they may be, and that they stay as they were."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from onnx import TensorProto

from ipusim.errors import Error
from ipusim.support.files import open_input

#: The location of a tensor that had no values in PyTorch.
META_DEVICE = "(meta device)"
_HOLDERS_OF_TENSORS = {
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "NodeProto",
    "SparseTensorProto",
    "TensorProto",
    "TrainingInfoProto",
}


class ExternalData:
    """The data files of the model, or the tensor, in the file `owner`.

    Weights are read again for each new program, so a file that changes after it was first seen is refused.
    """

    def __init__(self, owner: Path, locations: Iterable[str] = ()) -> None:
        # Only the folder is resolved: when the model is a link, its data sits beside the link.
        self.folder = owner.parent.resolve()
        self.owner = self.folder / owner.name
        self._real_folder = owner.resolve().parent
        self._locations = tuple(dict.fromkeys(locations))
        self._versions: dict[Path, tuple[int, ...]] = {}
        for path in self.paths:
            with contextlib.suppress(OSError):  # An estimate does without the file.
                self._versions[path] = _version(path.stat())

    def __reduce__(self) -> tuple[type["ExternalData"], tuple[Path, tuple[str, ...]]]:
        """Another node of a cluster has its own copies of the files."""
        return ExternalData, (self.owner, self._locations)

    @property
    def paths(self) -> list[Path]:
        """Those that the model names, whether or not they exist or may be read."""
        return [Path(os.path.normpath(self.folder / each)) for each in self._locations if "\0" not in each]

    def path(self, location: str) -> Path:
        """Keeps a model from reading the user's other files into its outputs, whether by `..` or by a link."""
        path = Path(os.path.normpath(self.folder / location))
        target = Path(os.path.realpath(path))
        homes = [self.folder, *_blob_stores(self.folder)]
        ends_well = target.parent == self._real_folder or any(map(target.is_relative_to, homes))
        if Path(location).is_absolute() or not path.is_relative_to(self.folder) or not ends_well:
            raise Error(
                f"{location!r} leaves the model's folder {self.folder}; "
                "keep the file itself there, under a relative path"
            )
        return path

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        if not os.path.lexists(path):
            raise Error(f"{path} is missing; copy it there, beside the model")
        with open_input(path) as file:
            self._check_unchanged(path, file)
            yield file
            self._check_unchanged(path, file)

    def _check_unchanged(self, path: Path, file: BinaryIO) -> None:
        version = _version(os.fstat(file.fileno()))
        if self._versions.setdefault(path, version) != version:
            raise Error(
                f"{path} has changed since the model was opened, and old and new weights would be mixed; "
                "open the model in a new session"
            )


def all_tensors(message: Any) -> Iterator[TensorProto]:
    """Also those of attributes, subgraphs, functions and sparse tensors."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name in _HOLDERS_OF_TENSORS:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from all_tensors(child)


def external_tensors(message: Any) -> Iterator[TensorProto]:
    return (tensor for tensor in all_tensors(message) if tensor.data_location == TensorProto.EXTERNAL)


def location_of(tensor: TensorProto) -> str:
    return os.fsdecode({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _blob_stores(folder: Path) -> list[Path]:
    """Hugging Face caches fill CACHE/REPO/snapshots/REVISION with links into CACHE/REPO/blobs or on to CACHE/blobs."""
    repos = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return [owner / "blobs" for repo in repos for owner in (repo, repo.parent)]
