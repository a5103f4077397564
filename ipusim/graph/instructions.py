"""The instructions of a program, whose steps are numbered."""

from __future__ import annotations

from dataclasses import dataclass

from ipusim.errors import LimitError
from ipusim.layout.views import Variable

MAX_TRIPS = 10_000_000


@dataclass(frozen=True)
class Run:
    step: int


@dataclass(frozen=True)
class Release:
    """The memory of these variables is free from here on."""

    variables: tuple[Variable, ...]


@dataclass(frozen=True)
class Loop:
    count: int
    body: tuple[Instruction, ...] = ()


@dataclass(frozen=True)
class Branch:
    """Runs its body if the flag, of which each tile has a copy, is `when`. The two branches of an If are neighbours."""

    flag: Variable
    when: bool
    body: tuple[Instruction, ...] = ()


@dataclass(frozen=True)
class While:
    flag: Variable
    name: str
    expected_trips: int
    limit: int
    body: tuple[Instruction, ...] = ()


Nest = Loop | Branch | While


Instruction = Run | Release | Nest


def check_trips(total: int) -> None:
    if total > MAX_TRIPS:
        raise LimitError(f"the trips of nested loops multiply to {total:,}; the limit is {MAX_TRIPS:,}")
