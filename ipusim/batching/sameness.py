"""Whether a value that does not hold the batch is the same for every sample, as a broadcast bias or a zero state is."""

from collections import defaultdict

from ipusim.batching.holdings import Holdings
from ipusim.ir.operators import Op
from ipusim.ir.tensor import Tensor
from ipusim.layout.strides import REPEATED, axis_of, backwards, moved
from ipusim.layout.views import Variable, View
from ipusim.ops.primitives.draw import Draw
from ipusim.tracing.tracer import Tracer


class Sameness:
    """It asks backwards, from a value to what that follows from."""

    def __init__(self, values: Tracer, ops: list[Op], holdings: Holdings) -> None:
        self._values, self._holdings, self._samples = values, holdings, holdings.samples
        self._inputs = {each.variable for each in values.inputs.values()}
        self._writers: dict[Variable, list[Op]] = defaultdict(list)
        for op in ops:
            for variable in op.writes:
                self._writers[variable].append(op)
        self._same: set[tuple[Variable, int]] = set()
        #: The inputs that proved to have a value for each sample, with their strides.
        self.varying_inputs: dict[Variable, int] = {}

    def holds(self, view: View, stride: int) -> bool:
        """For the parts of the view that do not hold the batch, if the view had it with this stride."""
        seen: set[tuple[Variable, int]] = set()
        pending = [(view, stride)]
        while pending:
            if (behind := self._behind(*(asked := pending.pop()), seen)) is None and not self._has_equal_values(*asked):
                return self._has_equal_values(view, stride)
            pending += behind or []
        self._same |= seen
        return True

    def _behind(self, view: View, stride: int, seen: set[tuple[Variable, int]]) -> list[tuple[View, int]] | None:
        """What must be the same for the view to be. None if its form does not show that."""
        found = []
        for source, steps in view.parts:
            if source in self._holdings:
                continue
            if (own := backwards(steps, stride, self._samples)) is None:
                return None
            if (
                own == REPEATED
                or not isinstance(source, Variable)
                or (key := (source, own)) in seen
                or key in self._same
            ):
                continue
            seen.add(key)
            if source in self._inputs:
                self.varying_inputs[source] = own
            elif not self._writers[source] and not self._has_equal_values(View.of(source), own):
                return None
            for op in self._writers[source]:
                if (operands := self._operands(op, source, own)) is None:
                    return None
                found += operands
        return found

    def _operands(self, op: Op, result: Variable, stride: int) -> list[tuple[View, int]] | None:
        if isinstance(op.primitive, Draw):
            return []
        if op.primitive.is_elementwise:
            return [(view, stride) for view in op.inputs]
        axis = axis_of(result.shape, stride, self._samples)
        for result_axis, axes in op.primitive.lanes(*self._values.tensors(op.inputs)):
            pairs = [(view, own) for view, own in zip(op.inputs, axes, strict=True) if own is not None]
            if result_axis == axis and all(view.shape[own] == result.shape[axis] for view, own in pairs):
                return [(view, moved(stride, result.shape, axis, view.shape, own)) for view, own in pairs]
        return None

    def _has_equal_values(self, view: View, stride: int) -> bool:
        if not self._values.is_constant(x := Tensor(self._values, view)):
            return False
        load = view.whole and self._values.constants.get(view.whole)
        array = load() if load else self._values.value(x)
        if not any(array.strides):  # One value throughout, which may be far too many elements to look at.
            return True
        by_sample = array.reshape(-1, self._samples, stride)
        return all(by_sample[:, sample].tobytes() == by_sample[:, 0].tobytes() for sample in range(1, self._samples))
