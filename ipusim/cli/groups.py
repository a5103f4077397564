"""Turns shared groups of options into flags, which typer can read only from each function's own parameters."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Any

import typer

from ipusim.options import OPTIONS, Options, flag_of
from ipusim.support.kinds import SWITCH, pairs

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
            yield from _flags(getattr(function, "DEFAULTS", {}), getattr(function, "HIDDEN", ()))
        elif _is_group(parameter.annotation):
            yield from _parameters(parameter.annotation)
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def _flags(defaults: Mapping[str, Any], hidden: Collection[str]) -> Iterator[inspect.Parameter]:
    """Those of `ipusim.options`. A group may have defaults of its own, and leave some flags out of `--help`."""
    for name, option in OPTIONS.items():
        if option.help:
            kind = option.kind
            metavar = None if kind is SWITCH else kind.metavar
            shown = typer.Option(
                flag_of(name), metavar=metavar, help=option.help, rich_help_panel=option.panel, hidden=name in hidden
            )
            usual = False if kind is SWITCH else None if kind.flag_type == list[str] else option.default
            annotation = Annotated[kind.flag_type | None, shown]  # type: ignore[name-defined]
            default = defaults.get(name, usual)
            yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _call(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    def argument(name: str, annotation: Any) -> Any:
        if annotation is Options:
            return {key: _option_value(key, values[key]) for key, option in OPTIONS.items() if option.help}
        return _call(annotation, values) if _is_group(annotation) else values[name]

    parameters = inspect.signature(function).parameters
    return function(**{name: argument(name, each.annotation) for name, each in parameters.items()})


def _option_value(name: str, given: Any) -> Any:
    """The keyword's value for what typer read."""
    kind, default = OPTIONS[name].kind, OPTIONS[name].default
    if kind is SWITCH:
        return default is False if given else default
    if kind.entry:
        return {node: kind.entry.parse(text) for node, text in pairs(flag_of(name), kind.metavar, given).items()}
    return given if given is None else kind.parse(given)


def _is_group(annotation: Any) -> bool:
    return dataclasses.is_dataclass(annotation)
