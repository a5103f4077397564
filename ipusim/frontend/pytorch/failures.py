"""Keeps the exporter quiet, and turns its failures into errors that name the cause."""

import contextlib
import io
import logging
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnxscript
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ipusim.errors import Error

_LIBRARIES = (Path(torch.__file__).parent, Path(onnxscript.__file__).parent, Path(__file__).parents[2])
_MESSAGE_WIDTH = 400


@contextlib.contextmanager
def exporting(module: torch.nn.Module) -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        # A failed trace prints its graph so far.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"PyTorch cannot export {type(module).__name__}: {_cause(error)}") from error
    finally:
        logging.disable(level)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, GuardOnDataDependentSymNode):
        text = "its Python code depends on the values in a tensor; use torch.where or torch.cond"
    else:
        first_paragraph = str(error).strip().partition("\n\n")[0]
        text = textwrap.shorten(f"{type(error).__name__}: {first_paragraph}", _MESSAGE_WIDTH, placeholder=" ...")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_library = any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
        if (
            frame.line
            and not is_library
            and frame.filename != contextlib.__file__
            and "eval_with_key" not in frame.filename
        ):
            return f"{text}\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return text
