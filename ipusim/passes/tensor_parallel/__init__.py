"""Tensor parallelism: the program of one of several chips, with collectives where an op needs more than its share."""

from collections.abc import Iterator
from dataclasses import replace

from ipusim.errors import Error
from ipusim.ir.operators import Op, OperatorGraph, Ops
from ipusim.ir.sharding import WHOLE, part_of, part_op, source_strides
from ipusim.ir.tensor import Tensor
from ipusim.layout.cuts import Cut
from ipusim.layout.shares import Share
from ipusim.layout.strides import part_shape
from ipusim.layout.views import Variable, View
from ipusim.ops.primitives.collectives import gathered, own_share, reduced
from ipusim.options import Options
from ipusim.passes.dead_code import drop_dead_code
from ipusim.passes.tensor_parallel.choosing import Chooser, starts_sharding
from ipusim.passes.tensor_parallel.joining import join_all_reduces
from ipusim.tracing.tracer import Tracer


def share_tensors(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if (parts := int(options["tensor_parallel"])) == 1:
        return graph
    new, undivided = Tracer(options, graph), set[Variable]()
    while (chooser := Chooser(graph, new, undivided)).conflicts - undivided:
        undivided |= chooser.conflicts
    starts = {op: any(each.inputs) for op, each in chooser.shardings.items() if starts_sharding(op)}
    if not any(starts.values()):
        raise Error(
            f"the model cannot be spread over {parts} chips by tensor parallelism: "
            f"none of its matmuls, convolutions and lookups has a weight with an axis that is a multiple of {parts}"
        )
    shared = drop_dead_code(join_all_reduces(_Sharer(graph, new, chooser).graph(), options), options)
    if left := [op.origin.name for op, is_shared in starts.items() if op.primitive.has_plans and not is_shared]:
        note = f"Tensor parallelism leaves {len(left):,} product(s) whole on every chip; the first is in {left[0]}."
        return replace(shared, notes=(*shared.notes, note))
    return shared


class _Sharer:
    def __init__(self, graph: OperatorGraph, new: Tracer, chooser: Chooser) -> None:
        self._graph, self._new, self._chooser, self._parts = graph, new, chooser, new.deployment.tensor_parallel
        self._overwritten = {variable for op in chooser.shardings if op.overwrites for variable in op.writes}
        self._loaded = {*graph.constants, *graph.state, *(each.variable for each in graph.inputs.values())}
        #: Each value in each way that the ops so far have left it. A constant's are there from the start.
        self._held: dict[tuple[Variable, int], View] = {}
        self._constants: dict[tuple[Variable, int], View] = {}
        new.constants, new.state = {}, {self._own(variable): load for variable, load in graph.state.items()}

    def graph(self) -> OperatorGraph:
        old, new, own = self._graph, self._new, self._own
        ops, outputs, cuts = self._ops(old.ops), dict[str, View](), dict[str, Cut]()
        with new.body() as last, new.scope("outputs", "Output"):
            for name, view in old.outputs.items():
                stride = self._chooser.stride_of(view)
                outputs[name] = self._view(view, stride)
                cuts |= {name: Cut(view.shape, view.size // (stride * self._parts))} if stride else {}
        return replace(
            old,
            ops=(*ops, *last),
            inputs={name: each._replace(variable=own(each.variable)) for name, each in old.inputs.items()},
            carried={name: each._replace(variable=own(each.variable)) for name, each in old.carried.items()},
            outputs=outputs,
            shared_outputs=cuts,
            constants=new.constants,
            state=new.state,
            known={variable: value for variable, value in old.known.items() if variable in new.constants},
            totals={own(variable): of_replicas for variable, of_replicas in old.totals.items()},
            next_number=new.next_number(),
        )

    def _own(self, variable: Variable) -> Variable:
        return self._part(variable, self._chooser.strides.get(variable, WHOLE))

    def _part(self, variable: Variable, stride: int) -> Variable:
        if not stride:
            return variable
        seen = variable.size // (stride * self._parts), self._parts, stride
        shares = (*variable.shares, Share(variable.shape, seen, 1, 0, self._parts, "tensor_parallel"))
        shape = part_shape(variable.shape, stride, self._parts)
        return replace(variable, shape=shape, shares=shares if variable in self._loaded else ())

    def _ops(self, ops: Ops) -> Ops:
        outer, self._held = self._held, dict(self._held)  # What a body gathers may never be there after it.
        with self._new.body() as found:
            for op in ops:
                self._new.is_backward = op.is_backward
                with self._new.attributed(op.origin):
                    self._append(op)
        self._held = outer
        return tuple(found)

    def _append(self, op: Op) -> None:
        new = self._new
        if op.bodies:
            # A loop's condition is one element, so it is never gathered.
            inputs, outputs = tuple(self._view(view, WHOLE) for view in op.inputs), tuple(self._written(op))
            new.extend([replace(op, inputs=inputs, outputs=outputs).with_bodies(self._ops)])
            return
        sharding, outputs = self._chooser.shardings[op], tuple(self._written(op))
        inputs = tuple(map(self._view, op.inputs, sharding.inputs))
        if op.inputs and sharding.inputs[0]:
            op = replace(op, primitive=op.primitive.dealt(self._parts, sharding.inputs[0], op.inputs[0].shape))
        if not sharding.combining:
            new.extend([part_op(op, inputs, outputs)])
            return
        (result,) = new.tensors(outputs)
        term = new.new(result.shape, result.dtype, wide=result.view.variables[0].is_wide)
        new.extend([part_op(op, inputs, (term.view,))])
        reduced(term, "tensor_parallel", sharding.combining, result)

    def _written(self, op: Op) -> Iterator[View]:
        for view in op.outputs:
            stride = self._chooser.strides.get(view.whole, WHOLE) if view.whole else WHOLE
            yield part_of(view, stride, self._parts, self._variable) if stride else view

    def _view(self, view: View, stride: int) -> View:
        """This chip's part of a view that is shared with a stride."""
        if stride and source_strides(view, stride, self._parts) is not None:
            return part_of(view, stride, self._parts, self._variable)
        whole = view.substitute(lambda variable: self._variable(variable, WHOLE))
        return self._share(whole, stride) if stride else whole

    def _share(self, whole: View, stride: int) -> View:
        shape = part_shape(whole.shape, stride, self._parts)
        return own_share(Tensor(self._new, whole), "tensor_parallel", stride, shape).view

    def _variable(self, variable: Variable, stride: int) -> View:
        new, key, own = self._new, (variable, stride), self._chooser.strides.get(variable, WHOLE)
        if variable in self._graph.constants:
            if key not in self._constants:
                part = replace(self._part(variable, stride), index=new.next_number()) if stride else variable
                self._constants[key] = new.keep(new.constants, part, self._graph.constants[variable]).view
            return self._constants[key]
        if stride == own:
            return View.of(self._own(variable))
        if key not in self._held or variable in self._overwritten:
            self._held[key] = (
                self._share(self._variable(variable, WHOLE), stride)
                if stride
                else gathered(Tensor(new, self._variable(variable, own)), "tensor_parallel", own, variable.shape).view
            )
        return self._held[key]
