"""The builder that only collects ops."""

import copy
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from ipusim.dtypes import Array
from ipusim.eager.graph import Graph
from ipusim.errors import Error, MissingInputError, NotStaticError
from ipusim.ir.builder import SMALL_ELEMENTS, Builder, is_small
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import Variable, View
from ipusim.options import Options
from ipusim.tracing.evaluation import evaluate
from ipusim.tracing.opaque import call_opaquely

R = TypeVar("R")


class _NeedsTiles(BaseException):
    """A user's function wants what only a `Graph` has. It is no `Exception`, so that their own handlers let it by."""


class Tracer(Builder):
    """What follows from constants alone counts as a constant, and is worked out if its value is asked for."""

    def open(self, options: Options, start: OperatorGraph) -> None:
        #: The values of the inputs that are at hand, on which a shape may depend.
        self.feeds: Mapping[str, Array] = {}
        self._folded: set[Variable] = set()
        self._small: set[Variable] = set()
        super().open(options, start)

    def is_constant(self, tensor: Tensor) -> bool:
        return all(variable in self.constants or variable in self._folded for variable in tensor.view.variables)

    def is_known(self, variable: Variable | None) -> bool:
        return variable in self.known or variable in self._small

    def value(self, tensor: Tensor) -> Array:
        """The elements of a tensor that follows from constants, and from small inputs whose values are at hand."""
        return evaluate(self, tensor.view, self.fed)

    def fed(self, variable: Variable) -> Array:
        name = variable.name
        if not self._is_small_input(variable):
            raise NotStaticError(
                f"a shape depends on the values in {name}, but an IPU's shapes are fixed when it compiles"
            )
        if name not in self.feeds:
            raise MissingInputError(f"a shape depends on the value of the input {name}; give that input")
        return self.deciding.setdefault(name, np.array(self.feeds[name]))

    def expect(self, check: Tensor) -> bool:
        """Takes the result of a run-time check. False if the inputs at hand fail it, so that another way is needed.

        Where small inputs decide the check, the graph is only for those that pass it.
        """
        for each in self.ancestors(check.view.variables):
            if each.primitive.why_not_static if isinstance(each, Op) else not self._can_read(each):
                return True
        # The builder goes on to the passes, and numbers taken from it would change the draws of random nodes.
        snapshot = copy.copy(self)
        snapshot._numbers = itertools.count(self.next_number())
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
        try:
            with self.body() as ops:
                results = function(*arguments)
        except _NeedsTiles:
            return call_opaquely(self, function, arguments, self.fed)
        self.extend(ops)
        return results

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
