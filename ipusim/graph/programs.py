"""Compute sets, and the programs that run them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ipusim.dtypes import BOOL
from ipusim.errors import Error
from ipusim.graph.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import ExprFunction, Formula
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.regions import covered, stack
from ipusim.layout.views import Variable

if TYPE_CHECKING:
    from ipusim.graph.graph import Graph

MAX_TRIPS = 10_000_000


@dataclass(frozen=True)
class Origin:
    """The row of the profile that a compute set's cycles go to. `number` keeps rows of one name apart."""

    name: str
    type: str
    number: int


class ComputeSet:
    """Vertices that run in one superstep. All of them read what memory held before any of them writes."""

    def __init__(self, graph: Graph, name: str, origin: Origin) -> None:
        self.graph = graph
        self.name = name
        self.origin = origin
        self.vertices: list[Vertices] = []
        self._written: set[Variable] = set()

    def map(self, function: ExprFunction, *inputs: Tensor, out: Tensor) -> None:
        """Adds vertices that store `function(*inputs)` in `out`, on the tiles that hold `out`.

        The inputs broadcast to the shape of `out`, and may be views of it.
        """
        graph = self.graph
        graph.check(*inputs, out)
        operands, views = [], []
        for tensor in inputs:
            view = tensor.broadcast_to(out.shape).view
            if (scalar := graph.scalar(tensor)) is not None:
                operands.append(expr.literal(scalar, tensor.dtype))
                continue
            if view not in views:
                views.append(view)
            operands.append(expr.Expr("input", tensor.dtype, payload=views.index(view)))
        formula, used = Formula.of(function(*operands)).compacted()
        views = [views[position] for position in used]
        if formula.dtype != out.dtype:
            raise Error(f"cannot store {formula.dtype} elements in a {out.dtype} tensor; convert them with expr.cast")
        if not out.size:
            return
        _check_writable(out)
        if not graph.mappings.is_mapped(out.view):
            graph.mappings.suggest(out.view, graph.mappings.best_spread(views, out.shape, out.view.storage))
        boxes = graph.mappings.of_view(out.view)
        for view in views:
            graph.mappings.suggest(view, boxes)
        self.add(Vertices(Map(formula), out.shape, boxes, tuple(views), (out.view,)))

    def add(self, vertices: Vertices) -> None:
        """Adds vertices of any kernel. An unmapped output goes where they run, and an unmapped input is linear."""
        mappings = self.graph.mappings
        for view, boxes in vertices.writes():
            mappings.suggest(view, boxes)
        for view in (*vertices.inputs, *vertices.outputs):
            for variable in view.variables:
                mappings.of(variable)
        self.vertices.append(vertices)
        new = {variable for view in vertices.outputs for variable in view.variables} - self._written
        self.graph.recipes.writers.update(new)
        self._written |= new

    def written(self) -> dict[Variable, int]:
        """How many elements of each variable the vertices write. Two writes to one element would be a race."""
        outputs = [view for vertices in self.vertices for view in vertices.outputs]
        if len(outputs) == 1 and outputs[0].whole:
            return {outputs[0].whole: outputs[0].size}
        pieces = defaultdict(list)
        for view in outputs:
            for variable, piece in view.pull_variables(Boxes.whole(view.shape).packed()):
                pieces[variable].append(piece)
        counts = {}
        for variable, tables in pieces.items():
            counts[variable] = covered(stack(tables))
            writes = sum(int(t.volumes @ t.address.repeats.prod(axis=0)) for t in tables if t.address)
            if writes > counts[variable]:
                raise Error(f"compute set {self.name} writes some elements of {variable.name} more than once")
        return counts


def _check_writable(out: Tensor) -> None:
    for part in out.view.parts:
        if not isinstance(part.source, Variable):
            raise Error("cannot write to padding, which is on no tile")
        if part.source in out.graph.constants:
            raise Error(f"cannot write to the constant {part.source.name}; make it a variable with an initial value")


@dataclass(frozen=True)
class Execute:
    """Runs a compute set, after the exchange that it needs."""

    compute_set: ComputeSet


class Copy(Execute):
    """Copies one tensor into another of the same shape and type, across tiles where their mappings differ."""

    def __init__(self, source: Tensor, destination: Tensor) -> None:
        graph = destination.graph
        graph.check(source)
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
        graph = predicate.graph
        flags = graph.variable(graph.target.tiles, BOOL, f"{kind} predicate")
        graph.map_blocked(flags, graph.target.tiles)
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
