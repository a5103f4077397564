"""Finds the ops that use the batch's size as a number, as `x / x.shape[0]` does.

Lowering turns shapes into literals and constants. So each node's are held against those that it has for one part.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ipusim.ir.operators import Op, OperatorGraph, Ops, all_ops
from ipusim.ir.tensor import Tensor
from ipusim.layout.steps import Broadcast, Embed, Slice
from ipusim.layout.views import Part, Variable, View
from ipusim.ops.primitives.assign import Assign
from ipusim.ops.primitives.control import Loop
from ipusim.ops.primitives.map import Map
from ipusim.tracing.tracer import Tracer


class PartNumbers:
    """Those of the graph for one part, by node. The outputs count as a node without a name."""

    def __init__(self, graph: OperatorGraph, values: Tracer, whole: Ops) -> None:
        #: The nodes that run more often for the whole batch, as in a loop whose trips are the batch's size.
        self._longer = _runs(whole) - _runs(graph.ops)
        self._numbers: dict[str, set[str]] = defaultdict(set)
        self._slices: dict[str, set[tuple[int, int]]] = defaultdict(set)
        for op in all_ops(graph.ops):
            self._note(op.origin.name, values, op.inputs, _parameters(values, op))
        self._note("", values, tuple(graph.outputs.values()), ())

    def _note(self, node: str, values: Tracer, views: tuple[View, ...], parameters: Iterable[str]) -> None:
        self._numbers[node].update(parameters, _constants(values, views))
        self._slices[node].update(_slices(views))

    def differ(self, values: Tracer, node: str, views: Sequence[View], op: Op | None) -> bool:
        """For some operands in the graph of the whole batch, and for their op if that is given."""
        if op and (node in self._longer or not self._numbers[node].issuperset(_parameters(values, op))):
            return True
        if not self._numbers[node].issuperset(_constants(values, views)):
            return True
        # An axis that is equally long for a part is not the batch's, so a slice of it must not move.
        own = self._slices[node]
        return any(pair not in own and any(size == pair[0] for size, _ in own) for pair in _slices(views))


def _runs(ops: Ops, trips: int = 1) -> Counter[str]:
    found = Counter[str]()
    for op in ops:
        found[op.origin.name] += trips
        for body in op.bodies:
            found.update(_runs(body, trips * op.primitive.trips if isinstance(op.primitive, Loop) else trips))
    return found


def _parameters(values: Tracer, op: Op) -> Iterator[str]:
    """Its kind, its literals, and how many elements of each input go into one result."""
    primitive = op.primitive
    yield primitive.name
    formulas = primitive.formulas if isinstance(primitive, Assign) else ()
    formulas = (primitive.formula,) if isinstance(primitive, Map) else formulas
    yield from (str(step.number) for each in formulas for step in each.instructions if step.function == "literal")
    lanes = list(primitive.lanes(*values.tensors(op.inputs)))
    for position, view in enumerate(() if primitive.is_elementwise or not primitive.is_pure else op.inputs):
        apart = {axes[position] for _, axes in lanes}
        yield f"{math.prod(size for axis, size in enumerate(view.shape) if axis not in apart)} of input {position}"


def _constants(values: Tracer, views: Iterable[View]) -> Iterator[str]:
    """The elements of the small constants that some views show."""
    for source, steps in (part for view in views for part in view.parts):
        if not isinstance(source, Variable):
            yield str(float(source.value))
        elif values.is_known(source):
            first = tuple(itertools.takewhile(lambda step: not isinstance(step, Broadcast | Embed), steps))
            size = source.size
            for step in first:
                size = size // step.size * step.count if isinstance(step, Slice) else size
            shown = values.value(Tensor(values, View((size,), source.dtype, (Part(source, first),))))
            yield from (str(float(each)) for each in shown)


def _slices(views: Iterable[View]) -> Iterator[tuple[int, int]]:
    steps = (step for view in views for part in view.parts for step in part.steps)
    return ((step.size, step.start) for step in steps if isinstance(step, Slice))
