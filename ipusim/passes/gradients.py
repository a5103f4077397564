"""Appends the backward pass, and what a session does with the gradients: output them, or update the weights."""

from dataclasses import replace

from ipusim.ir.operators import OperatorGraph
from ipusim.options import Options


def add_gradients(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if graph.backward is None:
        return graph
    builder, append = graph.backward
    builder.open(options, replace(graph, backward=None))
    append(builder)
    finished: OperatorGraph = builder.finished()
    return finished
