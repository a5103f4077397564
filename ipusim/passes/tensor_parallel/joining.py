"""Makes one all-reduce of several whose results go to the same op."""

import functools
import operator
from collections import Counter, defaultdict
from dataclasses import replace

from ipusim.ir.builder import SMALL_ELEMENTS
from ipusim.ir.operators import Op, OperatorGraph, all_ops
from ipusim.ir.tensor import Tensor, concatenate, is_wide
from ipusim.layout.views import Variable
from ipusim.ops.primitives.collectives import AllReduce, reduced
from ipusim.ops.primitives.map import Map, map
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten


def join_all_reduces(graph: OperatorGraph, options: Options) -> OperatorGraph:
    """Terms that are added up are added first, which saves their bytes. Small ones go together, which saves latency."""
    ops = [op for op in all_ops(graph.ops) if not op.bodies]
    reads = Counter(variable for op in ops for variable in op.reads)
    reads.update(variable for view in graph.outputs.values() for variable in view.variables)
    sources = {op.writes[0]: op for op in ops if isinstance(op.primitive, AllReduce) and reads[op.writes[0]] == 1}

    def rule(new: Rewriter, op: Op) -> Tensor | None:
        kinds: dict[object, list[Variable]] = defaultdict(list)
        for variable in op.reads if op.primitive.is_pure and len(op.outputs) == 1 else ():
            if variable in sources:
                kinds[sources[variable].primitive, variable.dtype, variable.is_wide].append(variable)
        if len(results := max(kinds.values(), key=len, default=[])) < 2:
            return None
        terms, how = [new.tensor(sources[each].inputs[0]) for each in results], sources[results[0]].primitive
        assert isinstance(how, AllReduce)
        others = [view for view in op.inputs if view.whole not in results]
        if how.operation == "sum" and _is_sum(op) and len(others) + len(results) == len(op.inputs):
            total = reduced(_added([term.reshape(op.outputs[0].shape) for term in terms], is_wide(terms[0])), how.group)
            return _added([total, *(new.tensor(view) for view in others)], op.writes[0].is_wide) if others else total
        if max(term.size for term in terms) > SMALL_ELEMENTS:
            return None
        together, names = reduced(concatenate([term.flatten() for term in terms]), how.group, how.operation), {}
        for variable in results:
            names[variable], together = together[: variable.size].view, together[variable.size :]
        inputs = tuple(new.tensor(view.renamed(names)).view for view in op.inputs)
        result = new.new(op.outputs[0].shape, op.outputs[0].dtype, wide=op.writes[0].is_wide)
        new.append(replace(op, inputs=inputs, outputs=(result.view,)))
        return result

    return rewritten(graph, options, rule)


def _is_sum(op: Op) -> bool:
    """Whether it adds each of its operands once, and does nothing else."""
    if not isinstance(op.primitive, Map):
        return False
    steps = op.primitive.formula.instructions
    used = Counter(argument for step in steps for argument in step.arguments)
    return all(step.function in ("input", "add") for step in steps) and set(used.values()) == {1}


def _added(terms: list[Tensor], wide: bool) -> Tensor:
    return map(lambda *each: functools.reduce(operator.add, each), *terms, wide=wide)
