"""Appends the backward pass, and what a session does with the gradients: output them, or update the weights."""

from dataclasses import replace

from ipusim.ir.operators import OperatorGraph, all_ops
from ipusim.options import Options


def add_gradients(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if graph.backward is None:
        return graph
    builder, append = graph.backward
    builder.open(options, replace(graph, backward=None))
    given = {*graph.state, *(each.variable for each in graph.inputs.values())}
    latest_first = reversed([*all_ops(graph.ops)])
    builder.owners = {each.name: op.origin.node for op in latest_first for each in op.reads if each in given}
    append(builder)
    finished: OperatorGraph = builder.finished()
    return finished
