"""Finds the ops that use the batch's size as a number, as `x / x.shape[0]` does.

Lowering turns shapes into literals and constants. So each node's are held against those that it has for one part.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from ipusim.ir.operators import Op, OperatorGraph, Ops, all_ops
from ipusim.ir.tensor import Tensor
from ipusim.layout.steps import Broadcast, Embed, Slice, Step, Take
from ipusim.layout.views import Part, Variable, View
from ipusim.ops.primitives.assign import Assign
from ipusim.ops.primitives.control import Loop
from ipusim.ops.primitives.lookup import Lookup
from ipusim.ops.primitives.map import Map
from ipusim.tracing.tracer import Tracer


class PartNumbers:
    """Those of the graph for one part, by node. The outputs count as a node without a name."""

    def __init__(self, graph: OperatorGraph, values: Tracer, whole: Ops, parts: int) -> None:
        self._values, self._parts = values, parts
        #: The nodes that run more often for the whole batch, as in a loop whose trips are the batch's size.
        self._longer = _runs(whole) - _runs(graph.ops)
        self._numbers: dict[str, set[str]] = defaultdict(set)
        #: Each node's slices and small constants, by what stays the same for a part unless it follows the batch.
        self._details: dict[tuple[str, Hashable], set[Hashable]] = defaultdict(set)
        #: Each node's operands, by their size.
        self._operands: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        for op in all_ops(graph.ops):
            self._note(op.origin.name, values, op.inputs, _parameters(values, op))
        self._note("", values, tuple(graph.outputs.values()), ())

    def _note(self, node: str, values: Tracer, views: tuple[View, ...], parameters: Iterable[str]) -> None:
        self._numbers[node].update(parameters, _numbers(values, views))
        for key, detail in _details(values, views):
            self._details[node, key].add(detail)
        for x in values.tensors(views):
            self._operands[node, x.size].append(x)

    def differ(self, values: Tracer, node: str, views: Sequence[View], op: Op | None) -> bool:
        """For some operands in the graph of the whole batch, and for their op if that is given."""
        own = self._numbers[node]
        # The constant indices of one sample may be in equal steps, and a lookup by those is a view.
        if op and isinstance(op.primitive, Lookup) and op.primitive.name not in own:
            return not values.is_constant(Tensor(values, op.inputs[1]))
        if op and (node in self._longer or not own.issuperset(_parameters(values, op))):
            return True
        pairs = ((self._details.get((node, key)), detail) for key, detail in _details(values, views))
        return not own.issuperset(_numbers(values, views)) or any(known and each not in known for known, each in pairs)

    def changes(self, values: Tracer, node: str, x: Tensor, stride: int | None, samples: int) -> bool:
        """Whether an operand of the whole batch, which is to hold it with this stride, is another for a part.

        A crop or a pad by the batch's size may do nothing to the whole batch's, and so leave `differ` no step to see.
        """
        others = self._operands.get((node, x.size // self._parts if stride else x.size), [])
        if not values.is_constant(x):
            crops = [_crops(other.view) for other in others if _names(other.view) == _names(x.view)]
            return min(crops, default=0) > _crops(x.view)
        others = list(filter(self._values.is_constant, others))
        if not x.size or not others or any(_moves(other.view) == _moves(x.view) for other in others):
            return False
        if stride:
            x = x.reshape((-1, self._parts, stride * samples // self._parts)).slice(1, 0, 1)
        elements = x.graph.value(x).tobytes()
        return all(self._values.value(other).tobytes() != elements for other in others)


def _moves(view: View) -> list[list[Step]]:
    return [[step for step in part.steps if not isinstance(step, Broadcast)] for part in view.parts]


def _names(view: View) -> set[str]:
    return {variable.name for variable in view.variables}


def _crops(view: View) -> int:
    return sum(isinstance(step, Slice | Embed) for part in view.parts for step in part.steps)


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
    for number in (step.number for each in formulas for step in each.instructions if step.function == "literal"):
        # A part may have a literal for the whole batch's constant, but a constant for its literal has other values too.
        yield from (str(number), f"the literal {number}")
    lanes = list(primitive.lanes(*values.tensors(op.inputs)))
    for position, view in enumerate(() if primitive.is_elementwise or not primitive.is_pure else op.inputs):
        apart = {axes[position] for _, axes in lanes}
        yield f"{math.prod(size for axis, size in enumerate(view.shape) if axis not in apart)} of input {position}"


def _constants(values: Tracer, views: Iterable[View]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The name of each small constant that some views show, and the elements that they show of it."""
    for source, steps in (part for view in views for part in view.parts):
        if not isinstance(source, Variable):
            yield "", (str(float(source.value)),)
        elif values.is_known(source):
            first = tuple(itertools.takewhile(lambda step: not isinstance(step, Broadcast | Embed), steps))
            size = source.size
            for step in first:
                size = size // step.size * step.count if isinstance(step, Slice | Take) else size
            shown = values.value(Tensor(values, View((size,), source.dtype, (Part(source, first),))))
            yield source.name, tuple(str(float(each)) for each in shown)


def _numbers(values: Tracer, views: Sequence[View]) -> Iterator[str]:
    """The elements of small constants, and each array of indices as a whole."""
    yield from (number for _, elements in _constants(values, views) for number in elements)
    steps = (step for view in views for part in view.parts for step in part.steps)
    yield from (repr(step.indices) for step in steps if isinstance(step, Take))


def _details(values: Tracer, views: Sequence[View]) -> Iterator[tuple[Hashable, Hashable]]:
    """A constant of the same size must have the same elements, and a slice of an axis as long the same place."""
    yield from (((name, len(elements)), elements) for name, elements in _constants(values, views) if name)
    for step in (step for view in views for part in view.parts for step in part.steps):
        if isinstance(step, Slice | Embed):
            where = step if isinstance(step, Slice) else step.where
            yield (isinstance(step, Slice), where.size), (where.start, where.count)
