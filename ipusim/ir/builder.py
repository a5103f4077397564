"""Builds an operator graph. Every tensor belongs to a builder, and operations on tensors append ops to it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ipusim.deployment import Deployment
from ipusim.dtypes import FLOAT32, Array, DType, Shape, element_type, is_float
from ipusim.errors import Error
from ipusim.ir.operators import HostInput, Loader, Op, OperatorGraph, Origin, Pass, Primitive, Result, all_ops
from ipusim.ir.tensor import Axes, Tensor, integers
from ipusim.kernels.access import read_view
from ipusim.kernels.expr import literal
from ipusim.layout.boxes import Boxes
from ipusim.layout.cuts import Cut
from ipusim.layout.views import Fill, Role, Variable, View, check_size, numbers_from
from ipusim.options import Options

R = TypeVar("R")

#: Tensors up to this size may be read while a model compiles: they are shapes, axes and scalars, not weights.
SMALL_ELEMENTS = 1024
_FEW_FLOATS = 16


def is_small(value: View | Variable) -> bool:
    """Whether a constant is read while compiling. Floats that decide shapes, such as Resize's scales, are very few."""
    return value.size <= (_FEW_FLOATS if is_float(value.dtype) else SMALL_ELEMENTS)


class Builder:
    """Its tables are those of `OperatorGraph`. A `Tracer` only collects ops; a `Graph` also puts each on tiles."""

    def __init__(self, options: Options, start: OperatorGraph | None = None) -> None:
        self.open(options, start or OperatorGraph())

    def open(self, options: Options, start: OperatorGraph) -> None:
        """Starts again, to go on from the end of a graph."""
        self.options, self.deployment = options, Deployment.of(options)
        self.inputs, self.outputs, self.names = dict(start.inputs), dict(start.outputs), dict(start.names)
        self.constants: MutableMapping[Variable, Loader] = dict(start.constants)
        self.known: MutableMapping[Variable, Array] = dict(start.known)
        self.state, self.totals, self.deciding = dict(start.state), dict(start.totals), dict(start.deciding)
        self.cuts, self.carried, self.conditions = dict(start.cuts), start.carried, dict(start.conditions)
        #: The op that gives each value, with a number that is higher for later ops.
        self.producers: MutableMapping[Variable, tuple[int, Op]] = {}
        #: The variables that are written in place, so that no op stands for their value.
        self.overwritten: set[Variable] = set()
        self.is_backward, self.resident_bytes = False, start.resident_bytes
        self.is_crowded = start.is_crowded
        self._start, self._ops = start, list(start.ops)
        self._origin: Origin | None = None
        self._pass: Pass = "forward"
        #: By the name of a weight or an input, the node that reads it first.
        self.owners: dict[str, str] = {}
        self._numbers = numbers_from(start.next_number)
        for op in all_ops(start.ops):
            self._note(op)

    def finished(self) -> OperatorGraph:
        return replace(
            self._start,
            ops=tuple(self._ops),
            inputs=dict(self.inputs),
            outputs=dict(self.outputs),
            constants=dict(self.constants),
            state=dict(self.state),
            known=dict(self.known),
            cuts=dict(self.cuts),
            totals=dict(self.totals),
            names=dict(self.names),
            deciding=dict(self.deciding),
            conditions=dict(self.conditions),
            next_number=self.next_number(),
        )

    # Values

    def new(self, shape: Axes, dtype: DTypeLike, name: str | None = None, *, wide: bool = False) -> Tensor:
        """A variable that is zero until it is written. A `wide` one stays float32 in half precision."""
        return Tensor(self, View.of(self._variable(shape, dtype, name, wide=wide)))

    def _variable(self, shape: Axes, dtype: DTypeLike, name: str | None, *, wide: bool) -> Variable:
        element, number = element_type(dtype), self.next_number()
        name = name or self.scope_name or f"variable{number}"
        return Variable(number, name, _checked_shape(shape), element, element, wide)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """Adds a constant. Python floats are float32."""
        array = np.array(value, dtype)
        if dtype is None and array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(FLOAT32)
        tensor = self.lazy_constant(array.shape, array.dtype, lambda: array, name)
        if is_small(tensor.view):
            self.known.update(dict.fromkeys(tensor.view.variables, array))
        return tensor

    def lazy_constant(self, shape: Axes, dtype: DTypeLike, load: Loader, name: str | None = None) -> Tensor:
        """Adds a constant whose value is read only when it is put on the tiles, so never by an estimate."""
        return self.keep(self.constants, self._variable(shape, dtype, name, wide=False), load)

    def packed_constant(self, shape: Axes, dtype: DTypeLike, storage: DType, load: Loader, name: str | None) -> Tensor:
        """As `lazy_constant`, for the codes of a packed weight, which are rounded to the integers of `storage`."""
        variable = self._variable(shape, dtype, name, wide=False)
        return self.keep(self.constants, replace(variable, storage=storage), load)

    def new_state(
        self,
        shape: Axes,
        dtype: DTypeLike,
        load: Loader,
        name: str | None = None,
        *,
        wide: bool = False,
        role: Role | None = None,
    ) -> Tensor:
        """Adds a variable that stays on the tiles, where each run finds what the last one left."""
        return self.keep(self.state, replace(self._variable(shape, dtype, name, wide=wide), role=role), load)

    def keep(self, table: MutableMapping[Variable, Loader], variable: Variable, load: Loader) -> Tensor:
        """Makes a variable one of the constants, or of the state."""
        if variable.size:
            table[variable] = load
            self.resident_bytes += variable.chip_bytes * (not variable.is_offchip)
        return Tensor(self, View.of(variable))

    def full(self, shape: Axes, value: object, dtype: DTypeLike = "float32") -> Tensor:
        """A read-only tensor of one value. Like padding, it takes no memory."""
        element = element_type(dtype)
        literal(value, element)  # refuses what is no such number
        return Tensor(self, View.full(_checked_shape(shape), value, element))

    def input(
        self, name: str, shape: Axes, dtype: DTypeLike = "float32", *, default: float | None = None, wide: bool = False
    ) -> Tensor:
        """Adds a variable that the host fills before each run: with `default` throughout, if it is not fed."""
        if name in self.inputs:
            raise Error(f"the graph already has an input called {name}")
        self.inputs[name] = HostInput(self._variable(shape, dtype, name, wide=wide), default)
        return Tensor(self, View.of(self.inputs[name].variable))

    def batch_input(
        self, name: str, shape: Axes, dtype: DTypeLike, cut: Cut | None, *, default: float | None = None
    ) -> Tensor:
        """As `input`, for one part of an input that is cut so."""
        tensor = self.input(name, shape, dtype, default=default)
        self.inputs[name] = self.inputs[name]._replace(cut=cut)
        return tensor

    def whole_shape(self, name: str) -> Shape:
        """The shape in which the host gives an input."""
        variable, _, cut = self.inputs[name]
        return cut.shape if cut else variable.whole_shape

    def output(self, name: str, tensor: Tensor) -> None:
        """Has the host read a tensor after each run."""
        self.check(tensor)
        if name in self.outputs:
            raise Error(f"the graph already has an output called {name}")
        self.outputs[name] = tensor.view

    def tensors(self, views: Iterable[View]) -> tuple[Tensor, ...]:
        return tuple(Tensor(self, view) for view in views)

    def check(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise Error(f"expected a tensor, not a {type(tensor).__name__}; Graph.constant makes one from an array")
            if tensor.graph is not self:
                raise Error(f"{tensor} belongs to another graph")

    # What is known of values

    def is_constant(self, tensor: Tensor) -> bool:
        return all(variable in self.constants for variable in tensor.view.variables)

    def is_known(self, variable: Variable | None) -> bool:
        """Whether it is a small constant, whose value is cheap to ask for."""
        return variable in self.known

    def value(self, tensor: Tensor) -> Array:
        """The elements of a constant."""
        return read_view(tensor.view, lambda variable: self.constants[variable]())

    def read_size(self, tensor: Tensor, most: int | None = None, *, is_data: bool = False) -> Array:
        """As `value`, also if the tiles must compute it. It is at most `most` or, as a flag, true at most so often."""
        return self.value(tensor)

    def scalar(self, tensor: Tensor) -> Array | None:
        """The value of a tensor that is one known number throughout. A map holds it in its code, unrounded."""
        sources = {part.source for part in tensor.view.parts}
        if len(sources) != 1:
            return None
        (source,) = sources
        if isinstance(source, Fill):
            return source.value
        if source.size != 1 or not self.is_known(source):
            return None
        return self.known[source] if source in self.known else self.value(Tensor(self, View.of(source)))

    def mapping_of(self, view: View) -> Boxes:
        raise NotImplementedError

    def ancestors(
        self,
        variables: Iterable[Variable],
        stop: Collection[Variable] = (),
        sources: Callable[[Op], Iterable[Variable]] = lambda op: op.primitive.sources(op),
    ) -> list[Op | Variable]:
        """The ops that these variables follow from, and the variables at which those start, each after its inputs."""
        seen = set(variables)
        pending, found = list(seen), dict[int, Op | Variable]()
        while pending:
            variable = pending.pop()
            if variable in stop or variable in self.known or variable not in self.producers:
                found[variable.index] = variable
                continue
            number, op = self.producers[variable]
            if number not in found:
                found[number], new = op, set(sources(op)) - seen
                seen |= new
                pending += new
        return [found[number] for number in sorted(found)]

    # Ops

    def apply(self, primitive: Primitive, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Appends an op, and returns its results."""
        self.check(*inputs)
        found = primitive.results(*inputs)
        results = (found,) if isinstance(found, Result) else found
        outputs = [self.new(each.shape, each.dtype, wide=each.wide) for each in results]
        return self.tensors(self.append(self.op(primitive, inputs, outputs)).outputs)

    def op(
        self,
        primitive: Primitive,
        inputs: Iterable[Tensor],
        outputs: Iterable[Tensor] = (),
        *bodies: Iterable[Op],
        overwrites: bool = False,
    ) -> Op:
        """An op of the node at hand, which is yet to be appended."""
        reads, writes = tuple(x.view for x in inputs), tuple(x.view for x in outputs)
        return Op(primitive, reads, writes, self.origin(), tuple(map(tuple, bodies)), overwrites, self.is_backward)

    def append(self, op: Op) -> Op:
        """Returns the op as it stands in the graph."""
        self.record_op(op)
        return op

    def record_op(self, op: Op) -> None:
        """Appends an op whose work has been done, by the ops of its body."""
        self._ops.append(op)
        self._note(op)

    def revise(self, op: Op, primitive: Primitive) -> None:
        """Gives an op that was appended another primitive, which computes the same."""
        self._ops[self._ops.index(op)] = replace(op, primitive=primitive)

    def extend(self, ops: Iterable[Op]) -> None:
        """Appends what `body` collected."""
        self._ops += ops

    @contextlib.contextmanager
    def body(self) -> Iterator[list[Op]]:
        """Collects the ops of the block in a list of their own."""
        outer, self._ops = self._ops, []
        try:
            yield self._ops
        finally:
            self._ops = outer

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """Calls a function that a user may have written."""
        return function(*arguments)

    def require_tiles(self) -> None:
        """Makes the user's function that is being called one opaque op."""

    def _note(self, op: Op) -> None:
        if op.overwrites:
            self.overwritten.update(op.writes)
        elif not op.primitive.is_transparent:
            number = self.next_number()
            self.overwritten.difference_update(op.writes)
            self.producers.update({variable: (number, op) for variable in op.writes if not self._is_folded(variable)})

    def _is_folded(self, variable: Variable) -> bool:
        """Whether an op on constants has given it. The op around that one does not stand for it."""
        return False

    # Rows of the profile

    def next_number(self) -> int:
        return next(self._numbers)

    def scope(self, name: str, type: str = "Scope") -> contextlib.AbstractContextManager[None]:
        """Puts the work added inside the block in one row of the profile. The outermost scope names it."""
        return self.attributed(self.origin(name, type))

    def origin(self, name: str = "", type: str = "") -> Origin:
        """The row that work goes to now, or else a new one."""
        return self._origin or Origin(name, type, self.next_number(), pass_name=self._pass)

    def scope_for(self, value: str, work: str, type: str) -> contextlib.AbstractContextManager[None]:
        """As `scope`, for some work on the value of this name, such as a weight's update."""
        row = self._origin or replace(self.origin(f"{value}.{work}", type), owner=self.owners.get(value, value))
        return self.attributed(row)

    @contextlib.contextmanager
    def in_pass(self, name: Pass) -> Iterator[None]:
        """The rows that begin inside the block belong to this pass."""
        outer, self._pass = self._pass, name
        try:
            yield
        finally:
            self._pass = outer

    @contextlib.contextmanager
    def attributed(self, origin: Origin | None) -> Iterator[None]:
        """Puts the work added inside the block in this row, whatever scope is open. None closes the scopes."""
        outer, self._origin = self._origin, origin
        try:
            yield
        finally:
            self._origin = outer

    @property
    def scope_name(self) -> str | None:
        return self._origin.name if self._origin else None


def _checked_shape(shape: Axes) -> Shape:
    sizes = integers(shape, "sizes")
    if min(sizes, default=0) < 0:
        raise Error(f"shape {sizes} has a negative size")
    check_size(sizes)
    return sizes
