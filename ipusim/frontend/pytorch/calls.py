"""A call of a module, as one with a flat list of named tensors on each side."""

import copy
import dataclasses
import inspect
from collections.abc import Container, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from ipusim.errors import Error

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class Call:
    """The example's arguments. Those that are no tensors are constants of the trace."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(args, tuple | list | torch.Tensor) or not isinstance(kwargs, Mapping):
            raise Error(
                "the example is a tuple of positional arguments and then a mapping of keywords, as in "
                f"from_torch(module, (x,), {{'mask': mask}}), not a {type(args).__name__} and a {type(kwargs).__name__}"
            )
        self._args, self._kwargs = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs)
        try:
            bound = inspect.signature(module.forward).bind(*self._args, **self._kwargs)
        except TypeError as error:
            raise Error(f"the example does not suit {type(module).__name__}.forward: {error}") from None
        # A variadic parameter holds the rest of the positional arguments.
        kinds = {name: parameter.kind for name, parameter in bound.signature.parameters.items()}
        positional = {
            name: value
            for name, value in bound.arguments.items()
            if kinds[name] != inspect.Parameter.VAR_KEYWORD
            and (name not in self._kwargs or kinds[name] == inspect.Parameter.VAR_POSITIONAL)
        }
        found = [*_leaves(positional), *_leaves(self._kwargs)]
        for name, value in found:
            if not isinstance(value, (torch.Tensor, *_CONSTANTS)):
                raise Error(
                    f"the example of {name} is a {type(value).__name__}; give tensors, numbers, strings or None, "
                    "or tuples, lists, dictionaries or dataclasses of those"
                )
        self.inputs = _named_apart([(name, value) for name, value in found if isinstance(value, torch.Tensor)])

    def arguments(self, tensors: Iterator[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With these in the places of `inputs`."""
        return _replaced(self._args, tensors), _replaced(self._kwargs, tensors)


def named_outputs(result: object) -> dict[str, torch.Tensor]:
    """Fields give their own names. A single tensor is `output`, and those of a tuple are `output.0` and so on."""
    items = _items(result)
    found = _leaves(result, "" if items and isinstance(items[0][0], str) else "output")
    return _named_apart([(name, value) for name, value in found if isinstance(value, torch.Tensor)])


def _leaves(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    if (items := _items(value)) is None:
        yield name, value
    for key, item in items or ():
        yield from _leaves(item, f"{name}.{key}" if name else str(key))


def _named_apart(pairs: list[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for name, tensor in pairs:
        found[free_name(name, found)] = tensor
    return found


def free_name(name: str, taken: Container[str]) -> str:
    """The name itself, or else the first of `name_1`, `name_2` and so on."""
    found, count = name, 0
    while not found or found in taken:
        found = f"{name}_{(count := count + 1)}"
    return found


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    """None for what is no container."""
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def _replaced(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if (items := _items(value)) is None:
        return next(tensors) if isinstance(value, torch.Tensor) else value
    new = {key: _replaced(item, tensors) for key, item in items}
    if isinstance(value, tuple | list):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(new.values())
    if isinstance(value, MutableMapping):
        (other := copy.copy(value)).update(new)
        return other
    if isinstance(value, Mapping):
        return new
    other = copy.copy(value)
    for key, item in new.items():
        object.__setattr__(other, key, item)  # A dataclass may be frozen.
    return other
