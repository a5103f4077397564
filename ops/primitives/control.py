"""Branches and loops that stay in the program."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ipusim.dtypes import is_float
from ipusim.eager import programs
from ipusim.eager.emission import Emitter
from ipusim.errors import Error
from ipusim.ir.operators import Op, Ops, Primitive, outside_reads
from ipusim.ir.tensor import Tensor, is_wide
from ipusim.layout.views import Variable, View
from ipusim.ops.autodiff.backward import gradients_of_views
from ipusim.ops.primitives.assign import Assign, copy_into
from ipusim.ops.primitives.operation import Gradients, seeds_of


def _recorded(graph: Emitter, body: Ops) -> programs.Sequence:
    with graph.record() as program:
        graph.emit_all(body)
    return program


@dataclass(frozen=True)
class If(Primitive):
    """Runs one of its bodies. Each ends with a copy into each output.

    Its first input is the condition. The others are what the bodies read, for the gradient.
    """

    outputs: int = field(repr=False)

    is_pure = False
    why_not_static = "a shape depends on which branch an If takes"

    def gradient(self, dy: Any, y: Any, condition: Tensor, *captured: Tensor, bodies: tuple[Ops, ...]) -> Gradients:
        graph, pairs = condition.graph, seeds_of(y, dy)
        wanted = [x for x in captured if is_float(x.dtype) and not graph.is_constant(x)]
        stop = {variable for x in captured for variable in x.view.variables}

        def backward(body: Ops) -> list[Tensor]:
            copied = {op.outputs[0]: graph.tensors(op.inputs) for op in body if isinstance(op.primitive, Assign)}
            seeds = [(x, seed) for each, seed in pairs for x in copied[each.view]]
            return gradients_of_views(seeds, wanted, stop)

        found = select(condition, *(partial(backward, body) for body in bodies), like=wanted)
        return [None, *map(dict(zip(wanted, found, strict=True)).get, captured)]

    def emit(self, graph: Emitter, *tensors: Tensor, bodies: tuple[Ops, ...]) -> None:
        graph.add(programs.If(tensors[self.outputs], *(_recorded(graph, body) for body in bodies)))


def select(
    condition: Tensor, *branches: Callable[[], Sequence[Any]], like: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """What the first function gives if the condition holds, and otherwise what the second does.

    The results are stored as those of the functions are, unless `like` says how.
    """
    graph, bodies, found = condition.graph, [], []
    for branch in branches:
        with graph.body() as body:
            found.append(branch())
        bodies.append(body)
    check_alike(found[0], found[1], "the results of its branches")
    results = [new_like(x) for x in like or (b if is_wide(b) else a for a, b in zip(*found, strict=True))]
    for body, values in zip(bodies, found, strict=True):
        with graph.body() as copies:
            for result, value in zip(results, values, strict=True):
                copy_into(result, value)
        body.extend(copies)
    captured = graph.tensors(map(View.of, outside_reads(bodies)))
    graph.append(graph.op(If(len(results)), [condition, *captured], results, *bodies))
    return results


def when(condition: Tensor, body: Sequence[Op]) -> None:
    """Appends ops that run only if the condition holds."""
    condition.graph.append(condition.graph.op(If(0), [condition], [], body))


@dataclass(frozen=True)
class Loop(Primitive):
    """Its first body sets the state, which is its outputs, and its second is a trip.

    It takes `trips` trips or, if it has an input, goes on while that is true. An estimate then assumes `trips`.
    """

    trips: int
    outputs: int = field(repr=False)

    is_pure = False
    why_not_static = "a shape depends on the result of a Loop"

    def sources(self, op: Op) -> Iterable[Variable]:
        return outside_reads(op.bodies)

    def emit(self, graph: Emitter, *tensors: Tensor, bodies: tuple[Ops, ...]) -> None:
        graph.emit_all(bodies[0])
        body, goes_on = _recorded(graph, bodies[1]), tensors[self.outputs :]
        graph.add(
            programs.RepeatWhile(goes_on[0], body, trips=self.trips) if goes_on else programs.Repeat(self.trips, body)
        )


def counted_trips(ops: Iterable[Op]) -> int:
    """The most trips that nested loops without conditions take together."""
    found = 1
    for op in ops:
        own = op.primitive.trips if isinstance(op.primitive, Loop) and not op.inputs else 1
        found = max([found, *(own * counted_trips(body) for body in op.bodies)])
    return found


def new_like(x: Tensor) -> Tensor:
    return x.graph.new(x.shape, x.dtype, wide=is_wide(x))


def check_alike(these: Sequence[object], those: Sequence[object], what: str) -> list[Tensor]:
    """Refuses two lists that differ in length, shapes or types. Returns the tensors of the first."""
    pairs = [(a, b) for a, b in zip(these, those, strict=False) if isinstance(a, Tensor) and isinstance(b, Tensor)]
    if not len(pairs) == len(these) == len(those) or any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        raise Error(f"{what} must be tensors of the same shapes and types, since an IPU's shapes are fixed")
    return [a for a, _ in pairs]
