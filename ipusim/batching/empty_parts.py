"""A model's own loss is often a sum over a count, which is 0 / 0 for a part whose labels are all ignored."""

from collections.abc import Iterator, Sequence

from ipusim.dtypes import is_float
from ipusim.ir.operators import Op, OperatorGraph, all_ops
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import Formula
from ipusim.layout.views import Variable
from ipusim.ops.primitives.map import Map, map
from ipusim.ops.primitives.reduce import Reduce
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten


def spare_empty_parts(graph: OperatorGraph, options: Options) -> OperatorGraph:
    """In the arithmetic on sums that ends a loss, 0 / 0 is 0, and the root of 0 has the gradient 0."""
    ending = set(_ending(graph))

    def rule(new: Rewriter, op: Op) -> Tensor | None:
        if op not in ending or not isinstance(primitive := op.primitive, Map):
            return None
        guarded = Formula.trace(lambda *each: _guarded(primitive.formula, each), *(view.dtype for view in op.inputs))
        is_same = len(guarded.instructions) == len(primitive.formula.instructions)
        return None if is_same else map(guarded, *(new.tensor(view) for view in op.inputs), wide=primitive.wide)

    return rewritten(graph, options, rule)


def _ending(graph: OperatorGraph) -> Iterator[Op]:
    """The maps and reductions that lead to an output and read nothing but sums, constants and each other."""
    ops = [op for op in all_ops(graph.ops) if isinstance(op.primitive, Map | Reduce)]
    summed: set[Variable] = {*graph.constants, *graph.state}
    for op in ops:
        if isinstance(op.primitive, Reduce) or summed.issuperset(op.reads):
            summed.update(op.writes)
    needed = {variable for view in graph.outputs.values() for variable in view.variables}
    for op in reversed(ops):
        if summed.issuperset(op.reads) and not needed.isdisjoint(op.writes):
            needed.update(op.reads)
            yield op


def _guarded(formula: Formula, inputs: Sequence[Expr]) -> Expr:
    values: list[Expr] = []
    for function, dtype, arguments, payload in formula.instructions:
        operands = [values[number] for number in arguments]
        if function == "input":
            values.append(inputs[int(payload)])
        elif function == "divide" and is_float(dtype) and operands[1].function != "literal":
            total, count = operands
            values.append(total / expr.where((total == 0) & (count == 0), 1, count))
        elif function in ("reciprocal", "sqrt"):
            (x,) = operands
            values.append(expr.where(x == 0, 0, Expr(function, dtype, (expr.where(x == 0, 1, x),))))
        else:
            values.append(Expr(function, dtype, tuple(operands), payload))
    return values[-1]
