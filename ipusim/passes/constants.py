"""Constant folding. What follows from constants alone becomes a constant, which is worked out when it is loaded."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ipusim.ir.operators import Op, OperatorGraph, Ops
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import View
from ipusim.options import Options
from ipusim.tracing.tracer import Tracer


def fold_constants(graph: OperatorGraph, options: Options) -> OperatorGraph:
    source, constants = Tracer(options, graph), dict(graph.constants)

    def unfolded(ops: Ops) -> Iterator[Op]:
        for op in ops:
            if op.writes and not op.overwrites and all(map(source.is_constant, source.tensors(op.outputs))):
                constants.update({each: partial(source.value, Tensor(source, View.of(each))) for each in op.writes})
            else:
                yield op.with_bodies(unfolded)

    ops = tuple(unfolded(graph.ops))
    return replace(graph, ops=ops, constants=constants)
