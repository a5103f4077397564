"""With `precision="float16"`, stores each float32 value in half precision, unless it is wide or spared."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ipusim.dtypes import FLOAT32
from ipusim.errors import Error
from ipusim.ir.operators import Op, OperatorGraph, Ops, all_ops
from ipusim.ir.precision import half_scalar, storage_of
from ipusim.kernels.formula import Formula, Instruction
from ipusim.layout.views import Variable
from ipusim.ops.primitives.assign import Assign
from ipusim.ops.primitives.map import Map
from ipusim.options import Options
from ipusim.support.patterns import matches
from ipusim.tracing.tracer import Tracer


def narrow_precision(graph: OperatorGraph, options: Options) -> OperatorGraph:
    kept = _kept_ops(graph, options["keep_float32"])
    if options["precision"] != "float16":
        return graph
    loaded = {*graph.constants, *graph.state, *(each.variable for each in graph.inputs.values())}
    wide = {variable for op in kept for variable in (*op.writes, *loaded.intersection(op.reads))}

    def narrowed(variable: Variable) -> Variable:
        is_wide = variable.is_wide or (variable in wide and variable.storage == FLOAT32)
        return replace(variable, storage=storage_of(variable.storage, options, wide=is_wide), is_wide=is_wide)

    new = Tracer(options, graph) if kept else None
    ops = tuple(_narrowed(graph.ops, kept, wide, new))
    number = new.next_number() if new else graph.next_number
    return replace(graph, ops=ops, next_number=number).with_variables(narrowed)


def _kept_ops(graph: OperatorGraph, patterns: Collection[str]) -> set[Op]:
    """Those of the nodes that `keep_float32` names, and of their gradients."""
    origins = dict.fromkeys(op.origin for op in all_ops(graph.ops)) if patterns else {}
    numbers: set[int] = set()
    for pattern in patterns:
        found = {origin.number for origin in origins if origin.answers_to(pattern)}
        if not found and not graph.is_probe and not any(matches(name, pattern) for name in graph.idle_nodes):
            close = ", ".join(difflib.get_close_matches(pattern, {origin.name for origin in origins}, cutoff=0))
            raise Error(f"no node that computes matches {pattern!r} of keep_float32; the closest names are {close}")
        numbers |= found
    return {op for op in all_ops(graph.ops) if op.origin.number in numbers and not op.bodies} if numbers else set()


def _narrowed(ops: Ops, kept: set[Op], wide: set[Variable], new: Tracer | None) -> Iterator[Op]:
    for op in ops:
        if op in kept:
            assert new
            yield from _in_float32(op, wide, new)
            continue
        match op.primitive:
            case Map(formula):
                yield replace(op, primitive=replace(op.primitive, formula=_half_formula(formula)))
            case Assign(formulas, label):
                yield replace(op, primitive=Assign(tuple(map(_half_formula, formulas)), label))
            case _:
                yield op.with_bodies(lambda body: _narrowed(body, kept, wide, new))


def _in_float32(op: Op, wide: set[Variable], new: Tracer) -> Iterator[Op]:
    """The matrix unit takes operands of one type, so a product first widens those that other nodes have narrowed."""
    inputs = list(op.inputs)
    new.is_backward = op.is_backward
    with new.body() as copies, new.attributed(op.origin):
        for position, x in enumerate(new.tensors(op.inputs) if op.primitive.has_plans else ()):
            if x.view.storage == FLOAT32 and not all(v.is_wide or v in wide for v in x.view.variables):
                inputs[position] = new.apply(Map(Formula.trace(lambda x: x, FLOAT32), x.shape, wide=True), x)[0].view
    yield from copies
    yield replace(op, inputs=tuple(inputs), is_float32=True)


def _half_formula(formula: Formula) -> Formula:
    def half(step: Instruction) -> Instruction:
        if step.dtype != FLOAT32 or not isinstance(step.payload, bytes):
            return step
        return step._replace(payload=half_scalar(np.frombuffer(step.payload, FLOAT32)).tobytes())

    return Formula(tuple(map(half, formula.instructions)))
