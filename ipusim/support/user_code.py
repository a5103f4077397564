"""Runs the Python files that a user names: plugins, and functions that build a tile graph."""

import contextlib
import runpy
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ipusim.errors import Error


@contextlib.contextmanager
def users_file(path: Path) -> Iterator[dict[str, Any]]:
    """Runs a user's own program and gives its names. Whatever goes wrong in it, also in the block, is bad input."""
    if not path.is_file():
        raise Error(f"{path} does not exist")
    try:
        yield runpy.run_path(str(path))
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise Error(f"{path}{_line_in(path, error)}: {cause}") from error


def function_in(path: Path, name: str) -> Callable[[object], None]:
    def build(graph: object) -> None:
        with users_file(path) as names:
            if not callable(function := names.get(name)):
                raise Error(f"there is no function called {name}")
            function(graph)

    return build


def _line_in(path: Path, error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f", line {frames[-1].lineno}" if frames else ""
