"""With `precision="float16"`, stores each float32 value in half precision, unless it is wide."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ipusim.dtypes import FLOAT32
from ipusim.ir.operators import Op, OperatorGraph, Ops
from ipusim.ir.precision import half_scalar, storage_of
from ipusim.kernels.formula import Formula, Instruction
from ipusim.ops.primitives.assign import Assign
from ipusim.ops.primitives.map import Map
from ipusim.options import Options


def narrow_precision(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if options["precision"] != "float16":
        return graph
    return replace(graph, ops=tuple(_with_half_literals(graph.ops))).with_variables(
        lambda variable: replace(variable, storage=storage_of(variable.dtype, options, wide=variable.is_wide))
    )


def _with_half_literals(ops: Ops) -> Iterator[Op]:
    for op in ops:
        match op.primitive:
            case Map(formula):
                yield replace(op, primitive=replace(op.primitive, formula=_half_formula(formula)))
            case Assign(formulas, label):
                yield replace(op, primitive=Assign(tuple(map(_half_formula, formulas)), label))
            case _:
                yield op.with_bodies(_with_half_literals)


def _half_formula(formula: Formula) -> Formula:
    def half(step: Instruction) -> Instruction:
        if step.dtype != FLOAT32 or not isinstance(step.payload, bytes):
            return step
        return step._replace(payload=half_scalar(np.frombuffer(step.payload, FLOAT32)).tobytes())

    return Formula(tuple(map(half, formula.instructions)))
