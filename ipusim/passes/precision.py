"""With `precision="float16"`, stores each float32 value in half precision, unless it is wide."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ipusim.dtypes import FLOAT32
from ipusim.ir.operators import Op, OperatorGraph, Ops
from ipusim.ir.precision import half_scalar, storage_of
from ipusim.kernels.formula import Formula, Instruction
from ipusim.layout.views import Variable, View
from ipusim.ops.primitives.assign import Assign
from ipusim.ops.primitives.map import Map
from ipusim.options import Options


def narrow_precision(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if options["precision"] != "float16":
        return graph

    @functools.cache
    def narrowed(variable: Variable) -> Variable:
        return replace(variable, storage=storage_of(variable.dtype, options, wide=variable.is_wide))

    def view(old: View) -> View:
        return old.swapped({variable: narrowed(variable) for variable in old.variables})

    return replace(
        graph,
        ops=tuple(op.with_views(view) for op in _with_half_literals(graph.ops)),
        inputs={name: each._replace(variable=narrowed(each.variable)) for name, each in graph.inputs.items()},
        carried={name: each._replace(variable=narrowed(each.variable)) for name, each in graph.carried.items()},
        outputs={name: view(old) for name, old in graph.outputs.items()},
        constants={narrowed(variable): load for variable, load in graph.constants.items()},
        state={narrowed(variable): load for variable, load in graph.state.items()},
        known={narrowed(variable): value for variable, value in graph.known.items()},
        totals=tuple(map(narrowed, graph.totals)),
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
