"""Runs a command, and turns the way it ended into a message and an exit status."""

import io
import os
import sys
import traceback
from collections.abc import Sequence

import typer

from ipusim.cli.app import app
from ipusim.cli.streams import say
from ipusim.errors import DoesNotFitError, Error, RunError
from ipusim.support.garbage import seldom_collecting

_BROKE, _BAD_INPUT, _DOES_NOT_FIT, _INTERRUPTED = 1, 2, 3, 130


@seldom_collecting()
def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name need not be in the terminal's character set.
    try:
        status = typer.main.get_command(app).main(arguments or ["--help"], "ipusim", standalone_mode=False)
    except KeyboardInterrupt:  # Inside a command, typer does the same.
        return _INTERRUPTED
    except Exception as error:  # noqa: BLE001
        if "--debug" in arguments:
            say(traceback.format_exc())
        status, message = _explained(error)
        say(f"Error: {message}")
        _drop_unwritable_output()
    return int(status or 0)


def _drop_unwritable_output() -> None:
    """Python would try it again on exit, complain, and change the status to 120."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explained(error: Exception) -> tuple[int, str]:
    match error:
        case DoesNotFitError():
            return _DOES_NOT_FIT, str(error)
        case RunError() | OSError():
            return _BROKE, str(error)
        case Error():
            return _BAD_INPUT, str(error)
        case MemoryError():
            return _BROKE, "this machine ran out of memory"
    # Usage errors are click's, or those of the copy of click that newer releases of typer keep private.
    if hasattr(error, "format_message"):
        context = getattr(error, "ctx", None)
        return _BAD_INPUT, f"{error.format_message()}\nSee `{context.command_path if context else 'ipusim'} --help`."
    return _BROKE, f"{type(error).__name__}: {error}\nThis is a fault in ipusim; --debug shows where."
