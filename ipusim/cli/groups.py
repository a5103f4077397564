"""Lets commands share options, which typer can read only from each function's own parameters."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer

from ipusim.cli.flags import option_parameters, option_values
from ipusim.options import Options

Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """Spreads each parameter that is a dataclass into its fields, and `Options` into their flags. Adds `--debug`."""

    def command(*, debug: Debug = False, **values: Any) -> None:
        _call(function, values)

    parameters = [*_parameters(function), inspect.signature(command).parameters["debug"]]
    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _parameters(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        if parameter.annotation is Options:
            yield from option_parameters(getattr(function, "DEFAULTS", None))
        elif _is_group(parameter.annotation):
            yield from _parameters(parameter.annotation)
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def _call(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    def argument(parameter: inspect.Parameter) -> Any:
        if parameter.annotation is Options:
            return option_values({each.name: values[each.name] for each in option_parameters()})
        return _call(parameter.annotation, values) if _is_group(parameter.annotation) else values[parameter.name]

    return function(**{name: argument(each) for name, each in inspect.signature(function).parameters.items()})


def _is_group(annotation: Any) -> bool:
    return dataclasses.is_dataclass(annotation)
