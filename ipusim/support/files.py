"""Opening the user's files, with failures as `Error`, and writing files whole or not at all."""

import io
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ipusim.errors import Error
from ipusim.support.arguments import check_path


@contextmanager
def open_input(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a regular file that is not empty, for reading."""
    check_path(path)
    try:
        status = Path(path).stat()
        if stat.S_ISDIR(status.st_mode):
            raise Error(f"{path} is a folder; name a file in it")
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"{path} is a pipe or a device; name a regular file")
        if status.st_size == 0:
            raise Error(f"{path} is empty; download or save it again")
        with Path(path).open("rb") as file:
            yield file
    except FileNotFoundError as error:
        raise Error(f"{path} does not exist; check the path") from error
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from error


def decoded(data: bytes) -> str:
    """UTF-8 text, with or without a byte order mark, and with any system's line ends."""
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()


@contextmanager
def write_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `path` only if the block ends without an exception."""
    with _write_errors(path):
        destination = _destination(path)
        # Beside the destination, since a rename is atomic only within one file system.
        draft = destination.with_name(f".ipusim-{secrets.token_hex(8)}.tmp")
        try:
            with draft.open("xb") as file:
                if destination.exists():
                    shutil.copymode(destination, draft)
                yield file
            # Opened again, since a wrapper may have closed the caller's file. Windows syncs only a file for writing.
            with draft.open("ab") as written:
                os.fsync(written.fileno())
            draft.replace(destination)
        finally:
            draft.unlink(missing_ok=True)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raises now, before any long work, what `write_whole` would raise on opening `path`. Changes nothing."""
    with _write_errors(path):
        tempfile.TemporaryFile(dir=_destination(path).parent).close()


def check_apart(written: Mapping[str, str | None], kept: Mapping[str, str | None]) -> None:
    """Refuses to write two things to one file, or over a file in `kept`. The keys say what each file is."""
    taken = {os.path.realpath(path): role for role, path in kept.items() if path and Path(path).is_file()}
    for role, path in written.items():
        if path and (other := taken.setdefault(os.path.realpath(path), role)) != role:
            raise Error(f"{role} and {other} are the same file, {path}; name another for {role}")


def _destination(path: str | os.PathLike[str]) -> Path:
    """The file to replace: where `path` leads, so that a symbolic link stays one."""
    check_path(path)
    destination = Path(os.path.realpath(path))
    if destination.is_dir() or os.fspath(path).endswith(os.sep):
        raise Error(f"cannot write {path}: it is a folder; name a file in it")
    if not destination.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {destination.parent}; create it first")
    try:
        # From Python 3.14, `exists` would hide that a name is too long.
        status = Path(path).stat()
    except FileNotFoundError:
        return destination
    if not stat.S_ISREG(status.st_mode):
        raise Error(f"cannot write {path}: it is a pipe or a device; name a regular file")
    # For root, `access` allows every file.
    if not status.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) or not os.access(destination, os.W_OK):
        raise Error(f"cannot write {path}: it is read-only; name another file")
    return destination


@contextmanager
def _write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
