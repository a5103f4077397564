"""Chooses how each op and value is shared among the chips.

A product or a lookup starts a sharding along an axis of its weight. Other ops follow their operands as far as their
lanes allow. That gives the pairs of Megatron-LM (arXiv:1909.08053): one product by columns, the next by rows, and one
all-reduce for both.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from ipusim.ir.builder import Builder
from ipusim.ir.operators import Op, OperatorGraph, all_ops
from ipusim.ir.sharding import WHOLE, Sharding, sharding_for, source_strides
from ipusim.layout.strides import forwards
from ipusim.layout.views import Variable, View
from ipusim.ops.primitives.assign import Assign, MapAlike
from ipusim.ops.primitives.lookup import Lookup

# A weight may hold several side by side, as those of queries, keys and values. Each is then shared out by itself.
_SIDE_BY_SIDE = (1, 2, 3, 4, 6)
_LOOKAHEAD_OPS = 32


def starts_sharding(op: Op) -> bool:
    return op.primitive.has_plans or type(op.primitive) is Lookup


class Chooser:
    """A weight, a state or an input is shared as the first op that uses it wants. A constant may be held both ways."""

    def __init__(self, graph: OperatorGraph, builder: Builder, undivided: Collection[Variable] = ()) -> None:
        self._graph, self._builder, self._parts = graph, builder, builder.deployment.tensor_parallel
        self._ops = [op for op in all_ops(graph.ops) if not op.bodies]
        self._readers: dict[Variable, list[Op]] = defaultdict(list)
        self._products = Counter(
            v for op in self._ops if op.primitive.has_plans and not op.is_backward for v in op.reads
        )
        for op in self._ops:
            for variable in dict.fromkeys(op.reads):
                self._readers[variable].append(op)
        self._of_backward = {v for op in self._ops if op.is_backward and not op.overwrites for v in op.writes}
        self.strides: dict[Variable, int] = dict.fromkeys(undivided, WHOLE)
        self.shardings: dict[Op, Sharding] = {}
        #: What follows element by element from an all-reduce.
        self._summed: set[Variable] = set()
        #: The variables that an op overwrites but cannot have as they are shared.
        self.conflicts: set[Variable] = set()
        for op in self._ops:
            is_bound = op.overwrites or not self.strides.keys().isdisjoint(op.writes)
            self._settle(op, self._as_output_lies(op) if is_bound else self._cheapest(op))
        self._share_what_is_wanted_so()

    def stride_of(self, view: View) -> int:
        """As its largest shared variable gives it."""
        shared = [part for part in view.parts if isinstance(part.source, Variable) and self.strides.get(part.source)]
        for source, steps in sorted(shared, key=lambda part: -getattr(part.source, "size", 0)):
            assert isinstance(source, Variable)
            if stride := forwards(steps, self.strides[source], self._parts):
                return stride
        return WHOLE

    def wanted(self, view: View, stride: int) -> list[tuple[Variable, int]]:
        """The strides in which its variables are read. If none suit, a chip picks its share from the whole."""
        found = source_strides(view, stride, self._parts) if stride else None
        return [(variable, WHOLE) for variable in view.variables] if found is None else found

    def _sharding(self, op: Op, position: int, stride: int) -> Sharding | None:
        return sharding_for(self._builder, op, position, stride, self._parts, on_chips=True)

    def _settle(self, op: Op, sharding: Sharding) -> None:
        self.shardings[op] = sharding
        for view, stride in zip((*op.outputs, *op.inputs), (*sharding.outputs, *sharding.inputs), strict=True):
            for variable, own in self.wanted(view, stride):
                self.strides.setdefault(variable, own)
        for view, stride in zip(op.outputs, sharding.outputs, strict=True):
            if any(self.strides[variable] != stride or (stride and not view.whole) for variable in view.variables):
                self.conflicts.update(view.variables)
        if sharding.combining or (op.primitive.is_elementwise and not self._summed.isdisjoint(op.reads)):
            self._summed.update(op.writes)

    def _as_output_lies(self, op: Op) -> Sharding:
        """If that is not settled yet, it follows the operands."""

        def stride(out: View, inputs: Collection[View]) -> int:
            return self.strides.get(out.whole, max(map(self.stride_of, inputs), default=WHOLE)) if out.whole else WHOLE

        if isinstance(op.primitive, MapAlike):
            return Sharding.uniform(op, stride(op.outputs[0], op.inputs))
        if isinstance(op.primitive, Assign):
            views = iter(op.inputs)
            stores = [[next(views) for _ in formula.input_types] for formula in op.primitive.formulas]
            outputs = tuple(map(stride, op.outputs, stores))
            return Sharding(tuple(own for own, store in zip(outputs, stores, strict=True) for _ in store), outputs)
        if len(op.outputs) > 1 or (out := op.outputs[0].whole) is None:
            return Sharding.uniform(op, WHOLE)
        if out not in self.strides:
            return self._cheapest(op)
        found = self.strides[out] and self._sharding(op, len(op.inputs), self.strides[out])
        return found or Sharding.uniform(op, WHOLE)

    def _cheapest(self, op: Op) -> Sharding:
        """Of the ways that share the work, the one that sends the fewest elements between chips."""
        whole = Sharding.uniform(op, WHOLE)
        if not all(view.size for view in (*op.inputs, *op.outputs)):
            return whole
        costs: dict[Sharding, float] = {}
        for position, view in enumerate(op.inputs):
            stride = self.stride_of(view)
            if found := stride and self._sharding(op, position, stride):
                costs.setdefault(found, self._sent(op, found))
        if starts_sharding(op) and not (costs and min(costs.values()) == 0):
            for found in self._starts(op):
                # A result that is shared will have to be gathered, or its like summed, sooner or later.
                later = 0 if found.combining else op.outputs[0].size + self._tied_size(op)
                costs.setdefault(found, self._sent(op, found) + later)
        return whole if self._is_stream(op) else min(costs, key=costs.__getitem__, default=whole)

    def _tied_size(self, op: Op) -> int:
        """Unless a table that trains is shared by rows, the output layer that is tied to it must sum its results."""
        tables = (v for v in op.inputs[0].variables if v in self._graph.state and not op.primitive.has_plans)
        products = (each for v in tables for each in self._readers[v] if each.primitive.has_plans)
        return sum(2 * each.outputs[0].size for each in products if not each.is_backward)

    def _is_stream(self, op: Op) -> bool:
        """What residual blocks add their sums to stays whole, or each block would gather it again.

        The backward pass does not gather for that what the forward pass has kept.
        """
        has_sum = op.primitive.is_elementwise and any(self._is_summed(view.whole) for view in op.inputs)
        shared = (variable for variable in op.reads if self.strides.get(variable))
        return has_sum and (not op.is_backward or all(variable in self._of_backward for variable in shared))

    def _is_summed(self, variable: Variable | None) -> bool:
        return variable in self._summed and not self.strides[variable]

    def _sent(self, op: Op, sharding: Sharding) -> float:
        pairs = (
            pair for view, stride in zip(op.inputs, sharding.inputs, strict=True) for pair in self.wanted(view, stride)
        )
        gathered = {
            v for v, own in pairs if self.strides.get(v) not in (None, WHOLE, own) and v not in self._graph.constants
        }
        # The products that read one value share its gathering.
        size = sum(variable.size / max(self._products[variable], 1) for variable in gathered)
        return size + 2 * op.outputs[0].size * bool(sharding.combining)

    def _starts(self, op: Op) -> Iterator[Sharding]:
        """Those along each axis of the op's weight. Where it has none, an input that nothing has used stands in."""

        def is_free(view: View) -> bool:
            return bool(view.variables) and all(
                v not in self.strides or v in self._graph.constants for v in view.variables
            )

        def is_weight(view: View) -> bool:
            return all(
                variable in self._graph.constants or variable in self._graph.state for variable in view.variables
            )

        free = [position for position, view in enumerate(op.inputs[: 1 + op.primitive.has_plans]) if is_free(view)]
        if not free:
            return
        position = max(reversed(free), key=lambda each: (is_weight(op.inputs[each]), op.inputs[each].size))
        view = op.inputs[position]
        for axis in reversed(range(len(view.shape))):
            counts = (count * self._parts for count in _SIDE_BY_SIDE if view.shape[axis] % (count * self._parts) == 0)
            strides = (math.prod(view.shape[axis:]) // count for count in counts)
            usable = (stride for stride in strides if source_strides(view, stride, self._parts))
            ways = [found for stride in usable if (found := self._sharding(op, position, stride))]
            yield from ([way for way in ways if self._lasts(op.outputs[0], way.outputs[0])] or ways)[:1]

    def _lasts(self, result: View, stride: int) -> bool:
        """Whether the ops that read a result, and those behind the elementwise ones, could leave it shared so."""
        pending = [(result.whole, stride)] if stride else []
        for variable, own in pending:
            for op in self._readers[variable] if variable and len(pending) < _LOOKAHEAD_OPS else ():
                for position, view in () if op.is_backward else enumerate(op.inputs):
                    for steps in (steps for source, steps in view.parts if source == variable):
                        after = forwards(steps, own, self._parts)
                        if not after or not self._sharding(op, position, after):
                            return False
                        pending += [(op.outputs[0].whole, after)] * op.primitive.is_elementwise
        return True

    def _share_what_is_wanted_so(self) -> None:
        """A chip need not compute all of a value of which it reads just its share, such as a table's gradient."""
        wants: dict[Variable | None, set[int]] = defaultdict(set)
        conditions = (view for op in all_ops(self._graph.ops) if op.bodies for view in op.inputs)
        for view in (*self._graph.outputs.values(), *conditions):
            wants.update({variable: {WHOLE} for variable in view.variables})
        overwritten = {variable for op in self._ops if op.overwrites for variable in op.writes}
        for op in reversed(self._ops):
            result, is_whole = op.outputs[0].whole, self.shardings[op] == Sharding.uniform(op, WHOLE)
            if result and is_whole and len(op.outputs) == len(wants[result]) == 1 and result not in overwritten:
                (stride,) = wants[result]
                if found := stride and self._sharding(op, len(op.inputs), stride):
                    self.shardings[op], self.strides[result] = found, stride
            for view, stride in zip(op.inputs, self.shardings[op].inputs, strict=True):
                for variable, own in self.wanted(view, stride):
                    wants[variable].add(own)
