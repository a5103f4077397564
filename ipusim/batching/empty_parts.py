"""A model's own loss is often a sum over a count, which is 0 / 0 for a part whose labels are all ignored."""

from ipusim.dtypes import is_float
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import Formula
from ipusim.ops.primitives.map import Map, map
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten


def spare_empty_parts(graph: OperatorGraph, options: Options) -> OperatorGraph:
    """Makes such a quotient of single numbers 0."""

    def rule(new: Rewriter, op: Op) -> Tensor | None:
        primitive = op.primitive
        if not isinstance(primitive, Map) or op.outputs[0].size != 1 or not op.inputs:
            return None
        if not any(step.function in ("divide", "reciprocal") for step in primitive.formula.instructions):
            return None
        inputs = [new.tensor(view) for view in op.inputs]
        return map(lambda *each: _guarded(primitive.formula, each), *inputs, wide=primitive.wide)

    return rewritten(graph, options, rule)


def _guarded(formula: Formula, inputs: tuple[Expr, ...]) -> Expr:
    values: list[Expr] = []
    for function, dtype, arguments, payload in formula.instructions:
        operands = [values[number] for number in arguments]
        if function == "input":
            values.append(inputs[int(payload)])
        elif function == "divide" and is_float(dtype) and operands[1].function != "literal":
            total, count = operands
            values.append(total / expr.where((total == 0) & (count == 0), 1, count))
        elif function == "reciprocal":
            (count,) = operands
            values.append(expr.where(count == 0, 0, expr.reciprocal(expr.where(count == 0, 1, count))))
        else:
            values.append(Expr(function, dtype, tuple(operands), payload))
    return values[-1]
