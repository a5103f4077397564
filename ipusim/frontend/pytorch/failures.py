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

_TORCH = Path(torch.__file__).parent
_LIBRARIES = (_TORCH, Path(onnxscript.__file__).parent, Path(__file__).parents[2])
_MESSAGE_WIDTH, _FRAMES_SHOWN = 400, 2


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
    frames = [each for each in traceback.extract_tb(error.__traceback__) if _is_of_a_module(each)]
    return "\n".join([text, *(f"  at {each.filename}:{each.lineno}: {each.line}" for each in frames[-_FRAMES_SHOWN:])])


def _is_of_a_module(frame: traceback.FrameSummary) -> bool:
    """Whether it is in the user's code, or in the forward method of one of PyTorch's layers."""
    path = Path(frame.filename)
    if path.is_relative_to(_TORCH / "nn"):
        return frame.name == "forward" and path.name != "container.py"
    is_machinery = any(map(path.is_relative_to, _LIBRARIES)) or frame.filename == contextlib.__file__
    return bool(frame.line) and not is_machinery and not frame.filename.startswith("<eval_with_key>")
