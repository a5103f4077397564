"""Slice. It is a view, except for a window: a slice of fixed length whose start is known only at run time."""

import itertools
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import numpy as np

from ipusim.dtypes import INT64, Array
from ipusim.errors import Error, WindowError
from ipusim.ir.operators import Op, all_ops
from ipusim.ir.tensor import Tensor, normal_axes
from ipusim.kernels import expr
from ipusim.kernels.elementwise import evaluated
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import Formula
from ipusim.layout.boxes import Boxes
from ipusim.layout.views import MAX_RANK, Variable
from ipusim.ops.primitives.check import Check, checked
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.primitives.map import Map, map
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator

_START = "a Slice's window must stay inside its axis, but its start"

#: A variable, and a flat position in it.
_Element = tuple[Variable, int]
#: A sum of elements, with the factor of each. None stands for the number 1.
_Sum = dict[_Element | None, int]


@runtime_checkable
class Expecting(Protocol):
    def expect(self, check: Tensor) -> bool: ...


@operator("Slice")
def _slice(node: Node, x: Tensor, *inputs: Tensor | None) -> Tensor:
    given = dict(itertools.zip_longest(("starts", "ends", "axes", "steps"), inputs))
    starts, ends = (_bounds(node, name, given[name]) for name in ("starts", "ends"))
    axes = normal_axes(node.ints("axes", given["axes"]) or range(len(starts)), x.ndim)
    steps = node.ints("steps", given["steps"]) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Error("starts, ends, axes and steps must have the same length")
    windows = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if indices := _window(node, start, end, step, x.shape[axis]):
            windows[axis] = indices
        else:
            first, stop = (each if isinstance(each, int) else int(node.value(each)) for each in (start, end))
            # Python agrees with ONNX, except that it lets a backward slice start before the axis.
            x = x.slice(axis, max(first, -x.shape[axis]), stop, step)
    for axis, indices in windows.items():
        x = gather(x, indices, axis)
    return x


def _bounds(node: Node, name: str, bounds: Tensor | None) -> list[int | Tensor]:
    """The starts or the ends, as numbers where they are the same in every run."""
    if bounds is None or node.graph.is_constant(bounds) or bounds.size > MAX_RANK:
        return [*node.required_ints(name, bounds)]
    scalars = [bounds.flatten()[position] for position in range(bounds.size)]
    return [each if (value := _fixed(node, each)) is None else int(value[0]) for each in scalars]


def _fixed(node: Node, scalar: Tensor, depth: int = 8) -> Array | None:
    """The value of an element that follows from constants through a few maps, even if those beside it do not."""
    if node.graph.is_constant(scalar):
        return node.value(scalar).reshape(1)
    if not depth or not (source := _source(node, *_element(scalar))):
        return None
    formula, operands = source
    values = [value for each in operands if (value := _fixed(node, each, depth - 1)) is not None]
    return evaluated(formula, values) if len(values) == len(operands) else None


def _window(node: Node, start: int | Tensor, end: int | Tensor, step: int, size: int) -> Tensor | None:
    """The indices of a window. None if the slice is not one, or if ONNX clamps it for the inputs at hand."""
    if isinstance(start, int) or isinstance(end, int) or step < 1 or not isinstance(node.graph, Expecting):
        return None
    length = _constant(node, _added(_term(node, end), _term(node, start), -1))
    if length is None or not 0 < length <= size:
        return None
    offsets = range(0, length, step)

    def from_the_front(start: Expr, end: Expr) -> Expr:
        """A negative start counts from the back. It stays negative if the window leaves the axis."""
        start, end = expr.cast(start, INT64), expr.cast(end, INT64)
        first = expr.where((start >= -size) & (start < -length), start + size, start)
        return expr.where(end - start == length, first, -1)  # A narrow integer may have overflowed.

    with node.graph.body() as work:
        first = checked(map(from_the_front, start, end), _START, 0, size - 1 - offsets[-1], WindowError)
    if not node.graph.expect(first):
        return None
    node.graph.extend(work)
    return map(lambda first, count: first + count * offsets.step, first, iota(node.graph, (len(offsets),), 0))


def window_checks(ops: Iterable[Op]) -> list[Op]:
    """The ops that check the starts of windows, also inside bodies."""
    return [op for op in all_ops(ops) if isinstance(op.primitive, Check) and op.primitive.error is WindowError]


def _constant(node: Node, total: _Sum) -> int | None:
    """The value of a sum, if its elements cancel. The latest is replaced by what it was computed from, until then."""
    while elements := [each for each in total if each]:
        latest = max(elements, key=lambda element: element[0].index)
        if (terms := _definition(node, *latest)) is None:
            return None
        factor = total.pop(latest)
        total = _added(total, terms, factor)
    return total.get(None, 0)


def _definition(node: Node, variable: Variable, position: int) -> _Sum | None:
    """An element as a sum of earlier ones, if it is one. Overflow is ignored."""
    if not (source := _source(node, variable, position)):
        return None
    (formula, operands), sums = source, list[_Sum]()
    for step in formula.instructions:
        match step.function, step.payload, [sums[number] for number in step.arguments]:
            case "input", int(number), []:
                sums.append(_term(node, operands[number]))
            case "literal", bytes(bits), []:
                sums.append({None: int(np.frombuffer(bits, step.dtype)[0])})
            case "cast", _, [a]:
                sums.append(a)
            case "add" | "subtract", _, [a, b]:
                sums.append(_added(a, b, 1 if step.function == "add" else -1))
            case "multiply", _, [a, b] if not (any(a) and any(b)):
                terms, factor = (a, b) if any(a) else (b, a)
                sums.append(_added({}, terms, factor.get(None, 0)))
            case _:
                return None
    return sums[-1]


def _source(node: Node, variable: Variable, position: int) -> tuple[Formula, list[Tensor]] | None:
    """If a map of whole numbers gives an element: its formula, and the elements that it reads."""
    _, op = node.graph.producers.get(variable, (0, None))
    if op is None or not isinstance(op.primitive, Map):
        return None
    if any(step.dtype.kind not in "iu" for step in op.primitive.formula.instructions):
        return None
    return op.primitive.formula, [x.flatten()[position] for x in node.graph.tensors(op.inputs)]


def _term(node: Node, scalar: Tensor) -> _Sum:
    return {_element(scalar): 1} if (value := _fixed(node, scalar)) is None else {None: int(value[0])}


def _element(scalar: Tensor) -> _Element:
    ((variable, boxes),) = scalar.view.pull_variables(Boxes.whole(()))
    _, start, _ = boxes.corners((variable.size,))
    return variable, int(start[0, 0])


def _added(a: _Sum, b: _Sum, factor: int) -> _Sum:
    """a + factor * b"""
    return {key: total for key in a | b if (total := a.get(key, 0) + factor * b.get(key, 0))}
