"""Gradients that are summed over several batches before an update."""

from collections.abc import Iterable

from ipusim import ops
from ipusim.dtypes import BOOL
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Op
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.primitives.assign import Store, assign, assign_all
from ipusim.ops.primitives.control import when
from ipusim.training.state import Weight, has_half_state, scalar

FLUSH = "(flush)"


class Accumulation:
    """A batch weighs as much as its loss has terms, so that batches of any sizes add up to one large one.

    The sums are divided by `unit`. In half precision that is the size of the first batch, which keeps them in range.
    """

    def __init__(self, graph: Builder, size: int) -> None:
        self._graph = graph
        self.sums: dict[Weight, Tensor] = {}
        self._batches = scalar(graph, "accumulated batches", dtype="int32")
        self.terms, self.unit = scalar(graph, "accumulated terms"), graph.full((), 1)
        with graph.in_pass("optimizer"), graph.scope("accumulation", "Accumulate"):
            self._row = graph.origin()
            if has_half_state(graph):
                self.unit = unit = scalar(graph, "accumulation unit", 1)
                assign(unit, lambda batches, unit: expr.where(batches == 0, size, unit), self._batches, unit)

    def add(self, weight: Weight, gradient: Tensor, terms: Tensor) -> None:
        """Adds the gradient of a mean of so many terms to the weight's sum."""
        with self._graph.scope_for(weight.name, "accumulate", "Accumulate"):
            if weight not in self.sums:
                self.sums[weight] = weight.zeros("accumulated gradient", may_be_half=True, role="gradients")
            is_half = has_half_state(self._graph)
            operands = self.sums[weight], gradient, terms, self.unit
            assign(self.sums[weight], lambda total, g, n, unit: total + g * (n / unit if is_half else n), *operands)

    def count(self, terms: Tensor, batches: int) -> Tensor:
        """Counts the batch, and returns whether an update is due after so many."""
        with self._graph.attributed(self._row):
            assign(self._batches, lambda count: count + 1, self._batches)
            assign(self.terms, lambda total, terms: total + terms, self.terms, terms)
            flush = self._graph.input(FLUSH, (), BOOL)
            return ops.map(lambda count, flush: (count >= batches) | flush, self._batches, flush)

    def end_if(self, is_due: Tensor, update: Iterable[Op]) -> None:
        graph, cleared = self._graph, (*self.sums.values(), self._batches, self.terms)
        with graph.attributed(self._row):
            with graph.body() as clearing:
                assign_all("clear", *(Store(x, lambda zero: zero, [graph.full((), 0, x.dtype)]) for x in cleared))
            when(is_due, [*update, *clearing])
