"""Keeps a command's results from replacing the files that it reads."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from ipusim.cli.options import ModelOptions
from ipusim.errors import Error
from ipusim.frontend.onnx.load import load_model
from ipusim.frontend.tensor_files import data_paths_of
from ipusim.support.files import check_apart, check_writable
from ipusim.support.kinds import pairs
from ipusim.sweeps.ranges import parse_values

Files = Mapping[str, str | None]

_DECODER_FILES = ("*config.json", "tokenizer.json", "*.jinja", "*.safetensors*", "*.onnx*")


def files_read(options: ModelOptions, written: Files, *, is_decoder: bool = False) -> dict[str, str | None]:
    """The paths that the command may read, by their roles."""
    inputs = {f"--input {name}": path for name, path in pairs("--input", "NAME=F.npy", options.input).items()}
    file, colon, _ = options.model.rpartition(".py:")
    read: dict[str, str | None] = {
        "the model": f"{file}.py" if colon else options.model,
        "--inputs": options.inputs,
        "--target": str(options.options["target"]),
        **inputs,
        **{f"--plugin {path}": path for path in options.plugin or ()},
    }
    if is_decoder and os.path.lexists(model := Path(options.model)):
        folder = model if model.is_dir() else model.parent
        own = (path for pattern in _DECODER_FILES for path in folder.glob(pattern))
        return read | {f"the model's {path.name}": str(path) for path in own}
    # Finding the data files takes reading the model, and a new file can be none of them.
    if any(path and os.path.lexists(path) for path in written.values()):
        with contextlib.suppress(Error):  # It is no ONNX file, or one whose fault shows when it is opened.
            read |= load_model(options.model).data_roles
        read |= {f"the data file of {role}": str(each) for role, path in inputs.items() for each in data_paths_of(path)}
    return read


def checked_grid(
    vary: list[str] | None, written: Files, options: ModelOptions, *, is_decoder: bool
) -> dict[str, list[object]]:
    """The values of `--vary`. Any of them may name a file that is read, such as a target."""
    grid = {key: parse_values(values) for key, values in pairs("--vary", "KEY=VALUES", vary).items()}
    varied = {f"{key}={value}": value for key in grid for value in grid[key] if isinstance(value, str)}
    check_apart(written, files_read(options, written, is_decoder=is_decoder) | varied)
    for path in written.values():
        if path is not None:
            check_writable(path)
    return grid


def check_spared(written: Files, options: ModelOptions, *, is_decoder: bool = False) -> None:
    check_apart(written, files_read(options, written, is_decoder=is_decoder))
