"""Puts the body of each composite in its place, once its gradient is no longer needed."""

from collections.abc import Iterator
from dataclasses import replace

from ipusim.ir.operators import Op, OperatorGraph, Ops
from ipusim.ops.primitives.composite import Composite
from ipusim.options import Options


def expand_composites(graph: OperatorGraph, options: Options) -> OperatorGraph:
    return replace(graph, ops=tuple(_expanded(graph.ops)))


def _expanded(ops: Ops) -> Iterator[Op]:
    for op in ops:
        if isinstance(op.primitive, Composite):
            yield from _expanded(*op.bodies)
        else:
            yield op.with_bodies(_expanded)
