"""The map: a fused expression applied to each element."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import DTypeLike

from ipusim.dtypes import Shape, compute_type, element_type
from ipusim.eager.graph import Graph
from ipusim.eager.programs import Execute
from ipusim.ir.operators import Primitive, Result
from ipusim.ir.tensor import Tensor, broadcast_shape, is_wide
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction, Formula
from ipusim.ops.autodiff.formulas import change_of
from ipusim.ops.primitives.operation import Gradients, operation


@dataclass(frozen=True)
class Map(Primitive):
    """Its inputs all have `shape`. An operand that is one known number is a literal of the formula instead."""

    formula: Formula
    shape: Shape = field(repr=False)
    wide: bool = field(repr=False)

    is_elementwise = True

    @property
    def code(self) -> object:
        return tuple(step.function for step in self.formula.operations), self.formula.dtype

    def results(self, *inputs: Tensor) -> Result:
        return Result(self.shape, self.formula.dtype, self.wide)

    def gradient(self, dy: Tensor, y: Tensor, *inputs: Tensor) -> Gradients:
        def gradient(position: int) -> Tensor | None:
            x = inputs[position]
            *operands, change = (Expr("input", each.dtype, payload=n) for n, each in enumerate([*inputs, dy]))
            if (found := change_of(self.formula, operands, position, change)) is None:
                return None
            result = Formula.of(expr.cast(found, x.dtype))
            return dy if result.is_copy else map(result, *inputs, dy, wide=is_wide(x))

        return [functools.partial(gradient, position) for position in range(len(inputs))]

    def emit(self, graph: Graph, y: Tensor, *inputs: Tensor) -> None:
        _execute(self.formula, inputs, y)


def traced(function: ExprFunction, inputs: Sequence[Tensor], shape: Shape) -> tuple[Formula, list[Tensor]]:
    """A function's formula, and the inputs that it reads, broadcast to a shape."""
    scalars = [x.graph.scalar(x) for x in inputs]
    operands = (
        Expr("input", x.dtype, payload=number) if scalar is None else expr.literal(scalar, x.dtype)
        for number, (x, scalar) in enumerate(zip(inputs, scalars, strict=True))
    )
    formula, used = Formula.of(function(*operands)).compacted(in_order=True)
    return formula, [inputs[position].broadcast_to(shape) for position in used]


@operation
def map(function: ExprFunction, *inputs: Tensor, out: Tensor | None = None, wide: bool = False) -> Tensor:
    """Applies an expression to the inputs' elements, broadcast as in NumPy, in one compute set.

    The result goes to a new variable, or to `out`, which may be an input. A `wide` result is not rounded to half
    precision.
    """
    if out is not None:
        _execute(function, inputs, out)
        return out
    graph = inputs[0].graph
    graph.check(*inputs)
    shape = broadcast_shape(*(x.shape for x in inputs))
    formula, operands = traced(function, inputs, shape)
    if wide and (dtype := compute_type(formula.dtype)) != formula.dtype:
        formula = Formula.trace(lambda *each: expr.cast(formula(*each), dtype), *(x.dtype for x in operands))
    return graph.apply(Map(formula, shape, wide), *operands)[0]


def _execute(function: ExprFunction, inputs: Sequence[Tensor], out: Tensor) -> None:
    graph: Any = out.graph
    compute_set = graph.compute_set("map")
    compute_set.map(function, *inputs, out=out)
    graph.add(Execute(compute_set))


def copy(x: Tensor) -> Tensor:
    """The same elements in a variable of their own."""
    return map(lambda x: x, x, wide=is_wide(x))


def map_to_type_of(x: Tensor, function: ExprFunction, *inputs: Tensor) -> Tensor:
    """A map whose result has the type of `x`, and is wide if that is, as the gradient of `x` must be."""
    return map(lambda *each: expr.cast(function(*each), x.dtype), *inputs, wide=is_wide(x))


def zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A new variable of zeros: the sum of no products."""
    return map(lambda zero: zero, like.graph.full(shape, 0, like.dtype))


@operation
def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    return x if x.dtype == element_type(dtype) else map(lambda x: expr.cast(x, dtype), x)
