"""Writing in place, which the state of loops, optimisers and random draws needs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ipusim.dtypes import compute_type
from ipusim.eager.graph import Graph
from ipusim.eager.programs import Execute
from ipusim.ir.operators import Primitive
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.formula import ExprFunction, Formula
from ipusim.ops.primitives.map import traced


class Store(NamedTuple):
    """`out` gets `function(*inputs)`, in its own type."""

    out: Tensor
    function: ExprFunction
    inputs: Sequence[Tensor]


@dataclass(frozen=True)
class Assign(Primitive):
    """One formula for each output, which takes as many of the inputs as it has. All read before any writes."""

    formulas: tuple[Formula, ...]
    #: What the compute set is called.
    label: str = field(repr=False)

    is_pure = False
    is_elementwise = True

    def emit(self, graph: Graph, *tensors: Tensor) -> None:
        compute_set, inputs = graph.compute_set(self.label), iter(tensors[len(self.formulas) :])
        for formula, out in zip(self.formulas, tensors, strict=False):
            compute_set.map(formula, *itertools.islice(inputs, len(formula.input_types)), out=out)
        graph.add(Execute(compute_set))


def assign_all(label: str, *stores: Store) -> None:
    """Overwrites tensors in one compute set, on the tiles that hold them."""

    def formula_of(store: Store) -> tuple[Formula, list[Tensor]]:
        return traced(lambda *each: expr.cast(store.function(*each), store.out.dtype), store.inputs, store.out.shape)

    graph, found = stores[0].out.graph, [formula_of(store) for store in stores]
    primitive, inputs = Assign(tuple(formula for formula, _ in found), label), [x for _, own in found for x in own]
    with graph.scope(label, label.title()):
        graph.append(graph.op(primitive, inputs, [store.out for store in stores], overwrites=True))


def assign(out: Tensor, function: ExprFunction, *inputs: Tensor) -> Tensor:
    assign_all("map", Store(out, function, inputs))
    return out


def copy_into(out: Tensor, x: Tensor) -> None:
    assign_all("copy", Store(out, lambda x: x, [x]))


@dataclass(frozen=True)
class MapAlike(Primitive):
    """Gives a variable the mapping of another."""

    is_pure = False

    def emit(self, graph: Graph, y: Tensor, like: Tensor) -> None:
        graph.mappings.suggest(y.view, graph.mappings.of_view(like.view))


def map_alike(y: Tensor, like: Tensor) -> Tensor:
    y.graph.append(y.graph.op(MapAlike(), [like], [y], overwrites=True))
    return y


def total_over_parts(
    term: Tensor, weight: Tensor | None = None, total: Tensor | None = None, *, of_replicas: bool = True
) -> Tensor:
    """The sum of `term * weight` over all micro-batches and replicas. It is complete after the last such sum."""
    graph = term.graph
    total = total or graph.new(term.shape, compute_type(term.dtype), wide=True)
    graph.totals.update(dict.fromkeys(total.view.variables, of_replicas))
    weight, dtype = weight or graph.full((), 1), compute_type(total.dtype)
    return assign(
        total, lambda t, x, w: expr.cast(t, dtype) + expr.cast(x, dtype) * expr.cast(w, dtype), total, term, weight
    )
