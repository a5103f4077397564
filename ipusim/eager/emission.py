"""Puts an operator graph on tiles, op by op."""

from collections.abc import Iterable
from dataclasses import replace

from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import Variable, View
from ipusim.options import Options
from ipusim.support.progress import Progress, silent, track


class Emitter(Graph):
    """A graph whose ops were built beforehand. It keeps their variables, except where a plan gives other results."""

    def __init__(self, operators: OperatorGraph, options: Options) -> None:
        super().__init__(**options)
        self.open(self.options, replace(operators, ops=()))
        self.emitted = operators
        self._read = {variable for op in operators.ops for variable in op.reads}
        self._read.update(variable for view in operators.outputs.values() for variable in view.variables)
        self._replaced: dict[Variable, View] = {}

    def emit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.is_backward = op.is_backward
            inputs = tuple(map(self.current, op.inputs))
            try:
                found = self.emit(op if inputs == op.inputs else replace(op, inputs=inputs))
            except Error as error:
                if not op.bodies:
                    error.args = (f"{op.origin.type} node {op.origin.name}: {error}",)
                raise
            if found is not op.outputs:
                pairs = zip(op.outputs, found, strict=True)
                self._replaced.update(
                    {old.whole: new.reshape(old.whole.shape) for old, new in pairs if old.whole and new != old}
                )

    def is_read(self, tensor: Tensor) -> bool:
        return not self._read.isdisjoint(tensor.view.variables)

    def current(self, view: View) -> View:
        """A view of the operator graph, in the variables that hold it on the tiles."""
        return view.renamed(self._replaced)


def emitted(operators: OperatorGraph, options: Options, progress: Progress = silent) -> Graph:
    graph = Emitter(operators, options)
    graph.reserved_bytes = operators.resident_bytes // (graph.target.tiles * graph.deployment.chips)
    graph.emit_all(track(operators.ops, "Planning operators", progress))
    graph.is_backward = any(op.is_backward for op in operators.ops)
    graph.outputs = {name: graph.current(view) for name, view in operators.outputs.items()}
    return graph
