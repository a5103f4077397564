"""Follows the samples through the operator graph of the whole batch, and refuses what would mix them."""

import contextlib
import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ipusim.batching.holdings import Holdings
from ipusim.batching.lanes import Strides, along_lane, by_own_rows, trusted
from ipusim.batching.numbers import PartNumbers
from ipusim.batching.sameness import Sameness
from ipusim.dtypes import Array, is_float
from ipusim.errors import Error
from ipusim.ir.operators import Op, OperatorGraph, Origin, all_ops
from ipusim.layout.views import Variable, View
from ipusim.ops.primitives.assign import Assign
from ipusim.ops.primitives.draw import Draw
from ipusim.ops.primitives.lookup import Lookup, Scatter
from ipusim.ops.primitives.matmul import MatMul
from ipusim.ops.primitives.reduce import Reduce
from ipusim.options import Options
from ipusim.tracing.evaluation import evaluate
from ipusim.tracing.opaque import Opaque
from ipusim.tracing.tracer import Tracer

#: As on the chip, these take their statistics from each part alone.
PER_PART = ("BatchNormalization", "DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul")
# These take single indices, whereas each of a tuple is checked against its own axis.
_FLAT = ("Gather", "GatherElements", "Scatter", "ScatterElements")

MIXES, TEARS = "mixes the samples of the batch", "picks or moves samples of the batch"
PLACE, SIZE = "treats a sample by its place in the batch", "computes with the size of the batch"


class Fault(NamedTuple):
    """Why a value would differ if it were computed for one part."""

    origin: Origin
    deed: str


class FaultError(Error):
    """Its one argument is the fault."""

    def __str__(self) -> str:
        origin, deed = self.args[0]
        return f"{origin.type} node {origin.name} {deed}, so micro-batches and replicas would change the result"


class Setting(NamedTuple):
    options: Options
    samples: int
    #: The node that gives each of the graph's `names`.
    nodes: Mapping[str, Origin]
    #: Whether the output is a loss that the model computes, which may be reduced over the batch.
    has_own_loss: bool
    #: Whether the graph is that of one part already. Only mixing is then a fault.
    is_part: bool


class Following:
    """`graph` has no composites and no dead code, and `inputs` are the strides of those that hold the batch.

    Without `part`, it does not notice the batch's size among the numbers.
    """

    def __init__(
        self, graph: OperatorGraph, setting: Setting, inputs: Mapping[Variable, int], part: PartNumbers | None = None
    ) -> None:
        self._graph, self._setting, self._samples, self._part = graph, setting, setting.samples, part
        self._values, self.holdings = Tracer(setting.options, graph), Holdings(setting.samples, inputs)
        ops = [each for op in all_ops(graph.ops) if not op.bodies for each in _one_result_each(op)]
        self.sameness = Sameness(self._values, ops, self.holdings)
        #: Values that would be wrong for a part. They are harmless if they only lead each sample to its own rows.
        self._faults: dict[Variable, Fault] = {}
        #: Values that sum up the samples of one part, each with the node that took them together.
        self._pooled: dict[Variable, Origin] = {}
        #: The nodes that see one part at a time, and those whose work cannot be looked into.
        self.per_part: dict[Origin, None] = {}
        self.opaque: dict[Origin, None] = {}
        #: The nodes whose indices only a run can check, with the rows and the indices in a row for one sample.
        self.flat_indices: dict[str, tuple[int, int]] = {}
        #: The nodes that work on one sample at a time, with the samples that each sees.
        self._seen: dict[Origin, set[int]] = defaultdict(set)
        # What a loop carries may reach a variable only in a later trip.
        settled, repeats = -1, any(op.overwrites for op in ops)
        while settled < (
            settled := len(self.holdings.strides) + len(self.holdings.owners) + len(self._faults) + len(self._pooled)
        ):
            for op in ops:
                self._follow(op)
            if not repeats:
                break

    def check(self) -> None:
        """Each output can be joined, and a node that works on single samples does so for all of them."""
        for name, view in self._graph.outputs.items():
            self.check_output(name, self.holdings.stride(view))
        for origin, samples in self._seen.items():
            if len(samples) < self._samples:
                raise FaultError(Fault(origin, PLACE))

    def check_output(self, name: str, stride: int | None) -> None:
        """`stride` is the one by which the output is to be joined from the parts, if it is."""
        view, origin = self._graph.outputs[name], self._setting.nodes.get(name) or Origin(name, "Output", 0)
        if not self._checked_stride(view, origin) and self.holdings.owner(view) is not None:
            raise FaultError(Fault(self._picker(view, origin), TEARS))
        if pooling := self._pooling([view]):
            if pooling.type in PER_PART or not self._setting.has_own_loss:
                raise FaultError(Fault(pooling, f"{MIXES} for the output {name}"))
        elif not self._setting.is_part and (fault := self._fault(origin, [view], [stride], node="")):
            raise FaultError(fault)

    def _checked_stride(self, view: View, reader: Origin) -> int | None:
        if self.holdings.is_torn(view):
            raise FaultError(Fault(self._picker(view, reader), TEARS))
        return self.holdings.stride(view)

    def _picker(self, view: View, reader: Origin) -> Origin:
        """A view is no op, so the node that made it is looked for among the model's own values."""
        near = ((name, each) for name, each in self._graph.names.items() if set(each.variables) & set(view.variables))
        return self._setting.nodes.get(
            next((name for name, each in near if not self.holdings.stride(each)), ""), reader
        )

    def _pooling(self, views: Iterable[View]) -> Origin | None:
        """A node that took the samples together for one of these values: a loss, if any is."""
        found = (self._pooled[v] for view in views for v in view.variables if v in self._pooled)
        return min(found, key=lambda origin: origin.type in PER_PART, default=None)

    def _follow(self, op: Op) -> None:
        if isinstance(op.primitive, Draw):  # Of its operand it takes only the shape.
            self._set(op, [self.holdings.stride(op.inputs[0])])
            return
        found, pooling = [self._checked_stride(view, op.origin) for view in op.inputs], self._pooling(op.inputs)
        owners = {owner: view for view in op.inputs if (owner := self.holdings.owner(view)) is not None}
        # Once a loss is reduced, it can only be combined with other such figures.
        is_plain = op.primitive.is_elementwise or isinstance(op.primitive, Reduce)
        if pooling and pooling.type not in PER_PART and (any(found) or owners or not is_plain):
            raise FaultError(Fault(pooling, MIXES))
        if owners:
            self._follow_sample(op, found, owners)
        elif any(found):
            self._follow_batch(op, found)
        elif pooling:
            self._pooled.update(dict.fromkeys(op.writes, pooling))
        elif not all(map(self._values.is_known, op.writes)):  # A small constant is looked at where it is used.
            self._blame(op, self._fault(op.origin, op.inputs, found, op))

    def _follow_sample(self, op: Op, found: list[int | None], owners: Mapping[int, View]) -> None:
        """For an op on one sample, as in a loop over the batch."""
        (owner, view), *others = owners.items()
        if any(found) or others or any(self.holdings.owners.setdefault(each, owner) != owner for each in op.writes):
            raise FaultError(Fault(self._picker(view, op.origin) if any(found) else op.origin, MIXES))
        self._seen[op.origin].add(owner)
        self._blame(op, self._fault(op.origin, op.inputs, found, op))

    def _follow_batch(self, op: Op, found: list[int | None]) -> None:
        if isinstance(op.primitive, Opaque):
            strides, self.opaque[op.origin] = trusted(op, found), None
        else:
            strides = along_lane(self._values, op, found, self._samples)
        own_rows = isinstance(op.primitive, Lookup | Scatter) and self._own_rows(op, found, strides)
        if not (strides := own_rows or strides):
            self._pool(op, found)
            return
        if any(own and own != wanted for own, wanted in zip(found, strides.inputs, strict=True)):
            raise FaultError(Fault(op.origin, MIXES))
        self._set(op, strides.results)
        if own_rows:  # The indices and the number of rows rightly differ for a part.
            table_stride, run, *_ = own_rows.inputs
            if found[1] and table_stride and run and op.origin.type in _FLAT:
                self.flat_indices[op.origin.name] = table_stride // op.inputs[0].shape[2], run
            self._blame(op, self._fault(op.origin, op.inputs[::2], strides.inputs[::2]))
        else:
            self._blame(op, self._fault(op.origin, op.inputs, strides.inputs, op))

    def _pool(self, op: Op, found: list[int | None]) -> None:
        is_loss = self._setting.has_own_loss and isinstance(op.primitive, Reduce)
        if not is_loss and (op.origin.type not in PER_PART or isinstance(op.primitive, MatMul)):
            raise FaultError(Fault(op.origin, MIXES))
        # A mean may divide its terms by their number before it adds them.
        fault = self._fault(op.origin, op.inputs, found)
        if fault and not self._setting.is_part and not (is_loss and fault.deed == SIZE):
            raise FaultError(fault)
        self.per_part[op.origin] = None
        self._pooled.update(dict.fromkeys(op.writes, op.origin))

    def _set(self, op: Op, strides: Sequence[int | None]) -> None:
        for view, stride in zip(op.outputs, strides, strict=True):
            if stride and view.whole and self.holdings.strides.setdefault(view.whole, stride) != stride:
                raise FaultError(Fault(op.origin, MIXES))

    def _fault(
        self,
        origin: Origin,
        views: Sequence[View],
        strides: Sequence[int | None],
        op: Op | None = None,
        node: str | None = None,
    ) -> Fault | None:
        """Of some operands, if they are to hold the batch with these strides, and of the op itself if that is given."""
        faults = [self._faults[v] for view in views for v in view.variables if v in self._faults]
        if any(stride and not self.sameness.holds(view, stride) for view, stride in zip(views, strides, strict=True)):
            faults.append(Fault(origin, PLACE))
        node = origin.name if node is None else node
        if (part := self._part) and origin.type not in PER_PART:
            pairs = zip(self._values.tensors(views), strides, strict=True)
            if part.differ(self._values, node, views, op) or any(
                part.changes(self._values, node, x, stride, self._samples) for x, stride in pairs
            ):
                faults.append(Fault(origin, SIZE))
        return min(faults, key=lambda fault: fault.deed == SIZE, default=None)

    def _blame(self, op: Op, fault: Fault | None) -> None:
        """A fault passes on through indices and through maps, as far as a lookup or a loss that may excuse it."""
        if not fault:
            return
        is_data = any(is_float(variable.dtype) and variable in self.holdings for variable in op.writes)
        if is_data and not op.primitive.is_elementwise and not self._setting.is_part:
            raise FaultError(fault)
        self._faults.update(dict.fromkeys(op.writes, fault))

    def _own_rows(self, op: Op, found: list[int | None], regular: Strides | None) -> Strides | None:
        """What the indices take from the data is not known, so they are tried with small numbers in its place."""
        indices = op.inputs[1]
        if regular and (found[0] or not self._fault(op.origin, [indices], [found[1]])):
            return None
        tried: list[Strides | None] = []
        for number in range(3):
            # Exporters add an index to the start of the sample's rows, so 2 would lead out of two rows.
            if number == 2 and tried and tried[0] and tried[0].inputs[0] == 2 * op.inputs[0].shape[2]:
                break
            with contextlib.suppress(Error):  # The number is out of range, or the indices come out of a loop.
                tried.append(by_own_rows(op, found[0], self._value_with(indices, number), self._samples))
        return tried[0] if tried and all(each == tried[0] for each in tried) else None

    def _value_with(self, view: View, number: int) -> Array:
        values = copy.copy(self._values)
        values.producers = {v: op for v, op in values.producers.items() if v in self._faults or v not in self.holdings}
        return evaluate(values, view, lambda variable: np.full(variable.shape, number, variable.dtype))


def _one_result_each(op: Op) -> Iterator[Op]:
    if not isinstance(op.primitive, Assign):
        yield op
        return
    inputs = iter(op.inputs)
    for formula, output in zip(op.primitive.formulas, op.outputs, strict=True):
        own = tuple(itertools.islice(inputs, len(formula.input_types)))
        yield replace(op, primitive=replace(op.primitive, formulas=(formula,)), inputs=own, outputs=(output,))
