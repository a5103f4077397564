"""How an op's work divides into equal parts, each of which needs only its part of some operands.

A tensor is divided with a *stride*, as `ipusim.layout.strides` describes. A stride of `WHOLE` leaves it undivided.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ipusim.ir.builder import Builder
from ipusim.ir.operators import Op
from ipusim.layout.strides import REPEATED, axis_of, backwards, moved, part_shape, part_steps
from ipusim.layout.views import Part, Variable, View

WHOLE = REPEATED


class Sharding(NamedTuple):
    """The strides of an op's views."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    #: If each part gives a term of the whole result, the reduction that combines them.
    combining: str = ""

    @staticmethod
    def uniform(op: Op, stride: int) -> "Sharding":
        return Sharding((stride,) * len(op.inputs), (stride,) * len(op.outputs))


def sharding_for(
    graph: Builder, op: Op, position: int, stride: int, parts: int, *, on_chips: bool = False
) -> Sharding | None:
    """The one in which a view has this stride, if the op has one. `position` counts the inputs, then the outputs."""
    if op.primitive.is_elementwise:
        return Sharding.uniform(op, stride)
    views, inputs = (*op.inputs, *op.outputs), graph.tensors(op.inputs)
    if (axis := axis_of(shape := views[position].shape, stride, parts)) is None:
        return None
    ways = [("", (*axes, *[result] * len(op.outputs))) for result, axes in op.primitive.lanes(*inputs)]
    ways += [(combining, (*axes, None)) for combining, axes in op.primitive.reductions(*inputs)]
    ways += op.primitive.positional_lanes(*inputs) if on_chips else ()
    for combining, axes in ways:
        pairs = list(zip(views, axes, strict=True))
        if axes[position] == axis and all(own is None or view.shape[own] == shape[axis] for view, own in pairs):
            strides = [WHOLE if own is None else moved(stride, shape, axis, view.shape, own) for view, own in pairs]
            return Sharding(tuple(strides[: len(inputs)]), tuple(strides[len(inputs) :]), combining)
    return None


def source_strides(view: View, stride: int, parts: int) -> list[tuple[Variable, int]] | None:
    """The stride that each variable must have for the view to have this one. None if no strides would do."""
    found = [(source, backwards(steps, stride, parts)) for source, steps in view.parts]
    if any(own is None for _, own in found):
        return None
    return [(source, own or WHOLE) for source, own in found if isinstance(source, Variable)]


def part_of(view: View, stride: int, parts: int, held: Callable[[Variable, int], View]) -> View:
    """One part of a view that has `source_strides`, given that part of each variable for a stride."""
    found: list[Part] = []
    for source, steps in view.parts:
        own_steps, own_stride = part_steps(steps, stride, parts)
        inner = held(source, own_stride).parts if isinstance(source, Variable) else (Part(source),)
        found += [Part(each.source, each.steps + own_steps) for each in inner]
    return View(part_shape(view.shape, stride, parts), view.dtype, tuple(found))


def part_op(op: Op, inputs: tuple[View, ...], outputs: tuple[View, ...]) -> Op:
    """The op on one part of its views."""
    primitive = op.primitive
    if primitive.is_elementwise and hasattr(primitive, "shape"):
        primitive = replace(primitive, shape=outputs[0].shape)  # type: ignore[call-arg]
    return replace(op, primitive=primitive, inputs=inputs, outputs=outputs)
