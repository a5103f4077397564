"""Arrays that wait on the host's disk, so that the driver need not hold a model's whole state in memory."""

import contextlib
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from ipusim.dtypes import Array, DType, Shape
from ipusim.errors import RunError

K = TypeVar("K")


class Stash(Mapping[K, Array]):
    """Its file has no name, so nothing is left however the process ends. Each look-up gives a new array."""

    def __init__(self, arrays: Iterable[tuple[K, Array]]) -> None:
        self._places: dict[K, tuple[int, Shape, DType]] = {}
        with _disk_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for key, array in arrays:
                self._places[key] = self._file.tell(), array.shape, array.dtype
                self._file.write(bytes_of(array))
            self._file.flush()

    def __getitem__(self, key: K) -> Array:
        offset, shape, dtype = self._places[key]
        array = np.empty(shape, dtype)
        with _disk_errors():
            self._file.seek(offset)
            self._file.readinto(bytes_of(array))
        return array

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[K]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def bytes_of(array: Array) -> memoryview:
    """A view, if the array is contiguous. Types such as bfloat16 have no buffer of their own."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot keep a copy of the tiles' state in the temporary folder: {error.strerror or error}; "
            "set TMPDIR to a folder with more room"
        ) from error
