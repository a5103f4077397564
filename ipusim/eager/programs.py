"""Programs: the order in which compute sets run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipusim.dtypes import BOOL
from ipusim.eager.compute_set import ComputeSet
from ipusim.errors import Error
from ipusim.graph.instructions import MAX_TRIPS
from ipusim.ir.tensor import Tensor, check_tensors
from ipusim.layout.mappings import blocked
from ipusim.options import chip_of


@dataclass(frozen=True)
class Execute:
    """Runs a compute set, after the exchange that it needs."""

    compute_set: ComputeSet

    def __post_init__(self) -> None:
        if not isinstance(self.compute_set, ComputeSet):
            raise Error(f"Execute takes a compute set, not a {type(self.compute_set).__name__}")


class Copy(Execute):
    """Copies one tensor into another of the same shape and type, across tiles where their mappings differ."""

    def __init__(self, source: Tensor, destination: Tensor) -> None:
        check_tensors(destination, source)
        graph: Any = destination.graph
        if (source.shape, source.dtype) != (destination.shape, destination.dtype):
            raise Error(f"cannot copy {source} to {destination}: their shapes and types must be the same")
        compute_set = graph.compute_set("copy", type="Copy")
        compute_set.map(lambda x: x, source, out=destination)
        super().__init__(compute_set)


class Sequence:
    """Runs programs in order."""

    def __init__(self, *programs: Program) -> None:
        self.programs: list[Program] = []
        self.add(*programs)

    def add(self, *programs: Program) -> None:
        self.programs += map(_checked, programs)


@dataclass(frozen=True)
class Repeat:
    """Runs a program a fixed number of times. It is scheduled once."""

    count: int
    body: Program

    def __post_init__(self) -> None:
        _checked(self.body)
        _check_trips("Repeat", self.count)


class _Conditional:
    """A program that a predicate steers. `tell` multicasts it, since every tile must take the same path."""

    def __init__(self, predicate: Tensor) -> None:
        kind = type(self).__name__
        if not isinstance(predicate, Tensor) or predicate.size != 1 or predicate.dtype != BOOL:
            raise Error(f"the predicate of {kind} must be a bool tensor of one element, not {predicate}")
        graph: Any = predicate.graph
        flags = graph.variable(chip_of(graph.options).tiles, BOOL, f"{kind} predicate")
        graph.mappings.assign(flags.view, blocked(flags.shape, (1,)))
        compute_set = graph.compute_set("predicate", type=kind)
        compute_set.map(lambda x: x, predicate.reshape(1), out=flags)
        (self.flag,) = flags.view.variables
        self.tell = Execute(compute_set)


class If(_Conditional):
    """Runs one of two programs. An estimate takes the costlier."""

    def __init__(self, predicate: Tensor, then: Program, otherwise: Program | None = None) -> None:
        super().__init__(predicate)
        self.then, self.otherwise = _checked(then), _checked(otherwise or Sequence())


class RepeatWhile(_Conditional):
    """Runs a program as long as a predicate, which it updates, is true before the trip.

    An estimate assumes `trips` trips. A run that is still going after `limit` ends in an error.
    """

    def __init__(self, predicate: Tensor, body: Program, *, trips: int = 1, limit: int = 100_000) -> None:
        super().__init__(predicate)
        _check_trips("RepeatWhile", trips)
        _check_trips("RepeatWhile", limit)
        self.body, self.trips, self.limit = _checked(body), int(trips), max(int(limit), int(trips))


Program = Execute | Sequence | Repeat | If | RepeatWhile


def _check_trips(kind: str, trips: int) -> None:
    if not hasattr(trips, "__index__") or not 0 <= trips <= MAX_TRIPS:
        raise Error(f"{kind} needs a whole number of trips from 0 to {MAX_TRIPS:,}, not {trips!r}")


def _checked(program: Program) -> Program:
    if not isinstance(program, Program):
        hint = "; wrap it in Execute" if isinstance(program, ComputeSet) else ""
        raise Error(f"a {type(program).__name__} is not a program{hint}")
    return program
