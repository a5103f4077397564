"""With the option `offload`, moves the weights or the state of `state` to off-chip memory.

The scheduler then streams them. An optimiser puts its own state there.
"""

from dataclasses import replace

from ipusim.ir.builder import is_small
from ipusim.ir.operators import OperatorGraph, all_ops
from ipusim.options import Options


def offload(graph: OperatorGraph, options: Options) -> OperatorGraph:
    cache = {each.variable for each in graph.carried.values()}
    moved = set(cache if "cache" in options["offload"] else ())
    if "weights" in options["offload"]:
        trained = {v for op in all_ops(graph.ops) if not op.is_backward for v in op.reads if v in graph.state} - cache
        moved.update(variable for variable in (*graph.constants, *trained) if not is_small(variable))
        moved -= graph.known.keys()
    if not moved:
        return graph
    return graph.with_variables(lambda variable: replace(variable, is_offchip=True) if variable in moved else variable)
