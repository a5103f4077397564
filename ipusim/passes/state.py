"""With the option `state`, an output stays on the tiles, and is an input of the next run."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from ipusim.errors import Error
from ipusim.ir.operators import HostInput, Op, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import Variable, View
from ipusim.ops.primitives.assign import copy_into
from ipusim.ops.primitives.lookup import Scatter
from ipusim.ops.primitives.map import copy
from ipusim.ops.primitives.update import Update
from ipusim.options import Options
from ipusim.tracing.tracer import Tracer


def keep_state(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if not (pairs := options["state"]):
        return graph
    new, carried = Tracer(options, graph), {name: _carried(graph, output, name) for output, name in pairs.items()}
    variables = {each.variable for each in carried.values()}

    def apart(view: View) -> View:
        """A view of the old state is copied first, since the state is about to be overwritten."""
        return view if variables.isdisjoint(view.variables) else copy(Tensor(new, view)).view

    with new.body() as ops, new.scope("old state", "State"):
        outputs = {name: apart(view) for name, view in graph.outputs.items() if name not in pairs}
        values = {name: apart(graph.names[output]) for output, name in pairs.items()}
    ops += graph.ops
    last_reads = {variable: n for n, op in enumerate(ops) for variable in op.reads}
    last_writes = {variable: n for n, op in enumerate(ops) for variable in op.writes}
    in_place: dict[Variable, View] = {}
    #: By the position of the op that they follow.
    stores: dict[int, list[Op]] = defaultdict(list)
    for name, value in values.items():
        state = carried[name].variable
        last = max([last_reads.get(state, -1), *(last_writes.get(variable, -1) for variable in value.variables)])
        if last >= 0 and _is_update(op := ops[last], state, value):
            assert isinstance(op.primitive, Scatter)
            assert value.whole
            ops[last] = replace(op, primitive=Update(op.primitive.operation), outputs=op.inputs[:1], overwrites=True)
            in_place[value.whole] = View.of(state).reshape(value.whole.shape)
        elif state.size:
            new.is_backward = last >= 0 and ops[last].is_backward
            with new.body() as store, new.scope(f"{name}.state", "State"):
                copy_into(Tensor(new, View.of(state)), Tensor(new, value))
            stores[last][:0] = store
    ops = [*stores[-1], *(each for n, op in enumerate(ops) for each in (op, *stores[n]))]
    return replace(
        graph,
        ops=tuple(op.with_views(lambda view: view.renamed(in_place)) for op in ops),
        inputs={name: each for name, each in graph.inputs.items() if name not in carried},
        outputs={name: view.renamed(in_place) for name, view in outputs.items()},
        state={**graph.state, **{each: partial(np.zeros, each.shape, each.dtype) for each in variables}},
        carried=carried,
        next_number=new.next_number(),
    )


def _is_update(op: Op, state: Variable, value: View) -> bool:
    """Whether the op gives the new state by changing some rows of the old one."""
    if not isinstance(op.primitive, Scatter) or op.primitive.wide or not op.inputs[2].size:
        return False
    return op.inputs[0].whole == state and op.outputs[0].whole == value.whole


def _carried(graph: OperatorGraph, output: str, name: str) -> HostInput:
    """The input, cut as the output is. A model with a fixed batch shows only by that where the state holds it."""
    view, (variable, _, cut), output_cut = graph.names[output], graph.inputs[name], graph.cuts.get(output)
    if (view.shape, view.dtype) != (variable.shape, variable.dtype):
        raise Error(
            f"the output {output} is {view.dtype}{list((output_cut or view).shape)}, so it cannot be the state for the "
            f"input {name}, which is {variable.dtype}{list((cut or variable).shape)}"
        )
    if cut and cut != output_cut:
        raise Error(f"the output {output} and the input {name} do not hold the batch alike, so it cannot run in parts")
    return HostInput(variable, cut=output_cut)
