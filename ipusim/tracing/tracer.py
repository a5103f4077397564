"""The builder that only collects ops."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from ipusim.dtypes import Array, is_float
from ipusim.eager.graph import Graph
from ipusim.errors import Error, MissingInputError, NotStaticError
from ipusim.ir.builder import SMALL_ELEMENTS, Builder, is_small
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.sizes import CLAMPING
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import Variable, View, numbers_from
from ipusim.options import Options
from ipusim.tracing.evaluation import NO_CUT, evaluate
from ipusim.tracing.opaque import call_opaquely
from ipusim.tracing.sizes import SizeReader

R = TypeVar("R")


class _NeedsTiles(BaseException):
    """A user's function wants what only a `Graph` has. It is no `Exception`, so that their own handlers let it by."""


class Tracer(Builder):
    """What follows from constants alone counts as a constant, and is worked out if its value is asked for."""

    def open(self, options: Options, start: OperatorGraph) -> None:
        #: The values of the inputs that are at hand, on which a shape may depend.
        self.feeds: Mapping[str, Array] = {}
        #: While there is one, a shape may depend on any data.
        self.reader: SizeReader | None = None
        #: The values that the host has read from the tiles, or worked out from those.
        self._read: dict[Variable, Array] = {}
        #: How many bodies are open that may run more or less often than once.
        self._bodies = 0
        self._folded: set[Variable] = set()
        self._small: set[Variable] = set()
        super().open(options, start)

    def is_constant(self, tensor: Tensor) -> bool:
        return all(variable in self.constants or variable in self._folded for variable in tensor.view.variables)

    def is_known(self, variable: Variable | None) -> bool:
        return variable in self.known or variable in self._small

    def value(self, tensor: Tensor) -> Array:
        """The elements of a tensor that follows from constants, and from small inputs whose values are at hand."""
        return evaluate(self, tensor.view, self.fed, self._read)

    def read_size(self, tensor: Tensor, most: int | None = None, *, is_data: bool = False) -> Array:
        """Shape arithmetic on small inputs is left to the host, unless the result `is_data`."""
        view, reader = tensor.view, self.reader
        if not reader or self._bodies or not view.size or self.is_constant(tensor):
            return self.value(tensor)
        if not is_data and all(map(self.is_static, view.variables)):
            return self.value(tensor)
        if is_data or not (starts := reader.starts(view)):
            value = reader.read(view, self.origin(), most)
        else:
            for start in starts:
                origin = self.producers[start][1].origin if start in self.producers else self.origin()
                self._read[start] = reader.read(View.of(start), origin)
            value = self.value(tensor)
        if view.whole:
            self._read[view.whole] = value.reshape(view.whole.shape)
        return value

    def is_static(self, variable: Variable) -> bool:
        """Whether it follows from constants, small inputs and sizes that were read, by arithmetic on shapes alone."""

        def is_arithmetic(op: Op) -> bool:
            varying = [v for v in (*op.reads, *op.writes) if v not in self.constants and v not in self._folded]
            takes_floats = op.primitive.is_elementwise or not any(is_float(v.dtype) for v in varying)
            return not op.primitive.why_not_static and takes_floats and all(map(is_small, varying))

        found = self.ancestors([variable], self._read, lambda op: op.primitive.sources(op) if is_arithmetic(op) else ())
        return all(
            is_arithmetic(each) if isinstance(each, Op) else each in self._read or self._can_read(each)
            for each in found
        )

    def fed(self, variable: Variable) -> Array:
        name = variable.name
        if variable in self._read:
            return self._read[variable]
        if not self._is_small_input(variable):
            raise NotStaticError(f"a shape depends on the values in {name}, {NO_CUT}")
        if name not in self.feeds:
            raise MissingInputError(f"a shape depends on the value of the input {name}; give that input")
        return self.deciding.setdefault(name, np.array(self.feeds[name]))

    def expect(self, check: Tensor) -> bool:
        """Takes the result of a run-time check. False if the inputs at hand fail it, so that another way is needed.

        Where small inputs decide the check, the graph is only for those that pass it.
        """
        for each in self.ancestors(check.view.variables):
            if each.primitive.why_not_static if isinstance(each, Op) else not self._can_read(each):
                return not (self.reader and CLAMPING in self.deciding)
        # The builder goes on to the passes, and numbers taken from it would change the draws of random nodes.
        snapshot = copy.copy(self)
        snapshot._numbers = numbers_from(self.next_number())
        passes = partial(snapshot._passes, check.view)
        if not passes(self.feeds):
            return False
        self.conditions[check.view.variables[0]] = passes
        return True

    def _passes(self, check: View, feeds: Mapping[str, Array]) -> bool:
        def given(variable: Variable) -> Array:
            if variable.name not in feeds or feeds[variable.name].shape != variable.shape:
                raise MissingInputError(variable.name)
            return feeds[variable.name]

        try:
            evaluate(self, check, given)
        except Error as error:
            return isinstance(error, MissingInputError)
        return True

    def _can_read(self, variable: Variable) -> bool:
        return variable in self.constants or variable in self.known or self._is_small_input(variable)

    def _is_small_input(self, variable: Variable) -> bool:
        name = variable.name
        is_fed = name in self.inputs and name not in self.options["state"].values()
        return is_fed and self.inputs[name].variable == variable and variable.size <= SMALL_ELEMENTS

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """A function that sets mappings, adds vertices or asks about the target becomes one opaque op."""
        reader, read, sizes = self.reader, len(self._read), len(self.reader.sizes) if self.reader else 0
        try:
            with super().body() as ops:
                results = function(*arguments)
        except _NeedsTiles:
            self._read = dict(itertools.islice(self._read.items(), read))
            if reader:
                reader.forget(sizes)
            return call_opaquely(self, function, arguments, self.fed)
        except Error:
            if reader and len(reader.sizes) > sizes:  # The work so far computes those sizes.
                self.extend(ops)
            raise
        self.extend(ops)
        return results

    @contextlib.contextmanager
    def body(self) -> Iterator[list[Op]]:
        self._bodies += 1
        try:
            with super().body() as ops:
                yield ops
        finally:
            self._bodies -= 1

    def require_tiles(self) -> NoReturn:
        raise _NeedsTiles

    def mapping_of(self, view: View) -> NoReturn:
        raise _NeedsTiles

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if not name.startswith("_") and (hasattr(Graph, name) or name in ("mappings", "program")):
                raise _NeedsTiles
            raise AttributeError(f"'Graph' object has no attribute {name!r}")

    def _is_folded(self, variable: Variable) -> bool:
        return variable in self._folded

    def _note(self, op: Op) -> None:
        super()._note(op)
        if op.primitive.is_pure and not op.bodies:
            reads, writes = op.reads, op.writes
            if all(variable in self.constants or variable in self._folded for variable in reads):
                self._folded.update(writes)
                if all(map(self.is_known, reads)) and all(map(is_small, writes)):
                    self._small.update(writes)


def lowering_tracer(options: Options) -> Tracer:
    """What it collects suits any number of chips, since cutting large weights is left to its pass."""
    return Tracer({**options, "ipus": 1, "pins": {}, "offload": ()})
