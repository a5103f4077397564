"""`ipusim.from_torch` and `ipusim.to_torch`, which import PyTorch when they are called."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import onnx

from ipusim.dtypes import Array
from ipusim.errors import Error

if TYPE_CHECKING:
    import torch

_OLDEST_TORCH = (2, 13)
_REMEDY = "install ipusim with its extra torch, as in pip install '.[torch]'"


def from_torch(
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
) -> onnx.ModelProto:
    """The module as it is now, traced for the call `module(*args, **kwargs)`. The result goes wherever a model does.

    The inputs' first axis becomes the dimension `batch`, if the module allows that. `dynamic_axes` names the symbolic
    axes instead, as in `{"input_ids": {0: "batch", 1: "tokens"}}`. A module on the meta device serves estimates.
    """
    _check_argument("from_torch", module)
    _require("from_torch", "onnxscript", "onnxscript")
    from ipusim.frontend.pytorch.export import converted

    return converted(module, args, {} if kwargs is None else kwargs, dynamic_axes)


def to_torch(module: torch.nn.Module, weights: Mapping[str, Array]) -> None:
    """Copies a training session's `weights()` into the module that it was made from: all of them, or none."""
    _check_argument("to_torch", module)
    from ipusim.frontend.pytorch.weights import load_weights

    load_weights(module, weights)


def _check_argument(caller: str, module: object) -> None:
    torch = _require(caller, "torch", "PyTorch")
    if torch.__version__ < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise Error(f"{caller} needs PyTorch {oldest} or newer, not {torch.__version__}; {_REMEDY}")
    if not isinstance(module, torch.nn.Module):
        raise Error(f"the first argument of {caller} is a torch.nn.Module, not {type(module).__name__}")


def _require(caller: str, package: str, title: str) -> Any:
    try:
        return importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise Error(f"{caller} needs {title}, which cannot be imported ({error}); {_REMEDY}") from error
