"""Ops that are written with others, which are their body."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from ipusim.eager.emission import Emitter
from ipusim.errors import Error
from ipusim.ir.operators import Op, Ops, Primitive
from ipusim.ir.tensor import Tensor
from ipusim.ops.primitives.map import copy
from ipusim.ops.primitives.operation import Gradients, P, R, operation


class _Operand:
    """Stands for a tensor among a composite's arguments."""

    def __repr__(self) -> str:
        return "_"


@dataclass(frozen=True, eq=False)
class Composite(Primitive):
    """A call of a function of tensors. Its outputs are values that the ops of its body give."""

    function: Callable[..., Any] = field(repr=False)
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(repr=False)
    #: As `with_gradient` takes it.
    rule: Callable[..., Gradients] | None = field(repr=False)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def is_transparent(self) -> bool:
        return self.rule is None

    def with_operands(self, inputs: Iterable[Tensor]) -> list[Any]:
        """The function's positional arguments."""
        tensors = iter(inputs)
        return [next(tensors) if isinstance(each, _Operand) else each for each in self.arguments]

    def gradient(self, dy: Any, y: Any, *inputs: Tensor, bodies: tuple[Ops, ...]) -> Gradients:
        assert self.rule
        return inputs[0].graph.call(partial(self.rule, **self.keywords), dy, y, *self.with_operands(inputs))

    def emit(self, graph: Emitter, *_: Tensor, bodies: tuple[Ops, ...]) -> None:
        graph.emit_all(*bodies)


def with_gradient(rule: Callable[..., Gradients] | None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a function of tensors, so that `rule(dy, y, *arguments)` gives its arguments' gradients.

    The function takes its tensors by position, and returns a tensor or a tuple of two or more. With several results
    `dy` and `y` are tuples, in which a gradient that is zero is None.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
            if not inputs:
                raise Error(f"{function.__name__} takes its tensors by position")
            graph = inputs[0].graph
            # A closure may hold its lowering's tensors and add vertices, so it must run on the same graph as that.
            if getattr(rule, "__closure__", None):
                graph.require_tiles()
            first_new = graph.next_number()
            with graph.body() as body:
                found = function(*arguments, **keywords)
                results = in_own_variables(found if isinstance(found, tuple) else (found,), first_new)
            others = tuple(_Operand() if isinstance(argument, Tensor) else argument for argument in arguments)
            graph.record_op(graph.op(Composite(function, others, keywords, rule), inputs, results, body))
            return cast("R", results if isinstance(found, tuple) else results[0])

        return operation(call)

    return decorate


def composite(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps a function's ops together as one, which a pass can recognise. Its gradient follows from theirs."""
    return with_gradient(None)(function)


def is_call_of(op: Op, function: Callable[..., Any]) -> bool:
    return isinstance(op.primitive, Composite) and op.primitive.function is inspect.unwrap(function)


def in_own_variables(results: Sequence[Tensor], first_new: int) -> tuple[Tensor, ...]:
    """A gradient belongs to a variable, so a result that is a view of something else is copied."""
    own: list[Tensor] = []
    for result in results:
        variable = result.view.whole
        is_taken = variable in result.graph.constants or any(x.view.whole == variable for x in own)
        own.append(copy(result) if result.size and (not variable or variable.index < first_new or is_taken) else result)
    return tuple(own)
