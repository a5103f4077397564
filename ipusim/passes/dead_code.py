"""Drops the ops and constants that no output, no state and no size depends on."""

from dataclasses import replace

from ipusim.ir.operators import OperatorGraph, Ops, all_ops
from ipusim.layout.views import Variable
from ipusim.ops.primitives.control import Loop
from ipusim.ops.primitives.host_read import HostRead
from ipusim.options import Options


def drop_dead_code(graph: OperatorGraph, options: Options) -> OperatorGraph:
    needed = {*graph.state, *(variable for view in graph.outputs.values() for variable in view.variables)}
    needed |= {op.writes[0] for op in graph.ops if isinstance(op.primitive, HostRead)}
    ops = _live(graph.ops, needed)
    constants = {variable: load for variable, load in graph.constants.items() if variable in needed}
    known = {variable: value for variable, value in graph.known.items() if variable in needed}
    return replace(graph, ops=ops, constants=constants, known=known, names={})


def _live(ops: Ops, needed: set[Variable]) -> Ops:
    """Adds what the live ops use to `needed`."""
    kept = []
    for op in reversed(ops):
        if not any(variable in needed for each in all_ops([op]) for variable in each.writes):
            continue
        if isinstance(op.primitive, Loop):  # A later trip may read what an earlier one wrote.
            needed.update(variable for each in all_ops([op]) for variable in each.reads)
        live = replace(op, bodies=tuple(_live(body, needed) for body in op.bodies[::-1])[::-1]) if op.bodies else op
        if op.bodies:  # Beside a condition, its inputs only list what the bodies read.
            live = replace(live, inputs=op.inputs[:1])
        else:
            needed.update(op.writes)
        needed.update(variable for view in live.inputs for variable in view.variables)
        kept.append(live)
    return tuple(reversed(kept))
