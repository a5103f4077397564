"""Checks for onnxruntime's operators, of which ONNX has no schemas."""

from collections.abc import Mapping, Sequence
from typing import Any

from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.registry import Node

MICROSOFT = "com.microsoft"


def settings(node: Node, fixed: Mapping[str, object] | None = None, **defaults: float) -> dict[str, Any]:
    """The attributes, with their defaults. Any other is refused, unless it has the value that `fixed` gives it."""
    for name, value in node.attributes.items():
        if name in defaults:
            if not isinstance(value, type(defaults[name])):
                raise Error(f"the attribute {name} must be {type(defaults[name]).__name__}, not {value!r:.40}")
        elif not name.startswith("_") and value != (fixed or {}).get(name):
            raise Error(f"the attribute {name} = {value!r:.40} is not supported")
    return {name: node.get(name, default) for name, default in defaults.items()}


def refuse_inputs(names: Sequence[str], inputs: Sequence[Tensor | None]) -> None:
    for number, x in enumerate(inputs):
        if x:
            raise Error(f"the input {names[number] if number < len(names) else f'after {names[-1]}'} is not supported")


def floats(**inputs: Tensor | None) -> None:
    """Those that are given must have one type of float."""
    types = {name: x.dtype for name, x in inputs.items() if x}
    if len(set(types.values())) > 1 or not all(map(is_float, types.values())):
        listed = ", ".join(f"{name} is {dtype}" for name, dtype in types.items())
        raise Error(f"its inputs must have one type of float, but {listed}")


def needed(name: str, x: Tensor | None) -> Tensor:
    if x is None:
        raise Error(f"its input {name} is missing")
    return x


def shaped(name: str, x: Tensor | None, *shape: int | None) -> Tensor:
    """An input that is needed, and has these sizes. None is any size."""
    x = needed(name, x)
    if x.ndim != len(shape) or any(size not in (None, own) for size, own in zip(shape, x.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise Error(f"its input {name} must have the shape [{wanted}], not {list(x.shape)}")
    return x


def in_heads(name: str, x: Tensor | None, heads: int, rows: int | None = None, length: int | None = None) -> Tensor:
    """An input [row, token, feature] as [row, token, head, element]."""
    x = shaped(name, x, rows, length, None)
    if heads < 1 or x.shape[2] % heads or not x.size:
        raise Error(f"its input {name}, of shape {list(x.shape)}, does not divide into {heads} heads")
    return x.reshape(*x.shape[:2], heads, -1)
