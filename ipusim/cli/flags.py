"""The flags of the options that `ipusim.options` declares."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from ipusim.options import OPTIONS, Option, flag_of
from ipusim.support.kinds import SWITCH, pairs


def option_parameters(defaults: Mapping[str, Any] | None = None) -> Iterator[inspect.Parameter]:
    """What typer makes the flags of. A command may have some defaults of its own."""
    for name, option in OPTIONS.items():
        if option.help:
            kind, flag = option.kind, flag_of(name)
            shown = typer.Option(flag, metavar=kind.metavar, help=option.help, rich_help_panel=option.panel)
            default = False if kind is SWITCH else None if kind.flag_type == list[str] else option.default
            default = (defaults or {}).get(name, default)
            annotation = Annotated[kind.flag_type | None, shown]  # type: ignore[name-defined]
            yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def option_values(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for what typer read."""
    return {name: _value(name, OPTIONS[name], given) for name, given in flags.items()}


def _value(name: str, option: Option, given: Any) -> Any:
    kind = option.kind
    if kind is SWITCH:
        return option.default is False if given else option.default
    if kind.entry:
        return {node: kind.entry.parse(text) for node, text in pairs(flag_of(name), kind.metavar, given).items()}
    return given if given is None else kind.parse(given)
