"""Checks for the operators of other domains, of which ONNX has no schemas."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.registry import F, Node, operator

MICROSOFT = "com.microsoft"


def contrib(*types: str, domain: str = MICROSOFT) -> Callable[[F], F]:
    """As `operator`. The lowering's signature is the schema: an input that is a plain `Tensor` cannot be left out."""

    def register(lower: F) -> F:
        _, *parameters = inspect.signature(lower).parameters.values()

        @functools.wraps(lower)
        def checked(node: Node, *inputs: object) -> Any:
            for position, x in enumerate(inputs):
                parameter = parameters[min(position, len(parameters) - 1)]
                if not isinstance(x, parameter.annotation):
                    raise Error(f"its input {parameter.name} is {'missing' if x is None else 'no tensor'}")
            return lower(node, *inputs)

        operator(*types, domain=domain, since=1)(checked)
        return lower

    return register


popart = functools.partial(contrib, domain="ai.graphcore")


def check_attribute(name: str, value: object, example: object) -> None:
    if isinstance(example, list):
        if not isinstance(value, list) or not all(isinstance(each, type(example[0])) for each in value):
            raise Error(f"the attribute {name} must be a list of {type(example[0]).__name__}, not {value!r:.40}")
    elif not isinstance(value, type(example)):
        raise Error(f"the attribute {name} must be {type(example).__name__}, not {value!r:.40}")


def split_settings(node: Node, **defaults: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """These attributes, with their defaults, and all the others."""
    given = {name: node.get(name, default) for name, default in defaults.items()}
    for name, value in given.items():
        check_attribute(name, value, defaults[name])
    return given, {name: x for name, x in node.attributes.items() if name not in given and not name.startswith("_")}


def settings(node: Node, fixed: Mapping[str, object] | None = None, **defaults: object) -> dict[str, Any]:
    """The attributes, with their defaults. Any other is refused, unless it has the value that `fixed` gives it."""
    given, others = split_settings(node, **defaults)
    for name, value in others.items():
        if value != (fixed or {}).get(name):
            raise Error(f"the attribute {name} = {value!r:.40} is not supported")
    return given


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


def integers(**inputs: Tensor | None) -> None:
    for name, x in inputs.items():
        if x and x.dtype.kind != "i":
            raise Error(f"its input {name} must be integers, not {x.dtype}")


def codes(name: str, x: Tensor, zero: Tensor | None) -> None:
    """A quantised input, and its zero point."""
    if x.dtype not in (np.int8, np.uint8) or (zero and zero.dtype != x.dtype):
        found = f"{x.dtype} and {zero.dtype}" if zero else x.dtype
        raise Error(f"{name} and its zero point must both be int8 or both be uint8, not {found}")


def per_tensor(name: str, x: Tensor, scale: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
    """The one scale and the one zero point of codes that have the type of `x`."""
    codes(name, x, zero)
    floats(**{f"{name}'s scale": scale})
    return single(scale, f"{name}'s scale"), single(zero or x.graph.full((), 0, x.dtype), f"{name}'s zero point")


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
