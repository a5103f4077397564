"""Which op gives each value of a graph, and which read it."""

from collections import defaultdict
from collections.abc import Iterable

from ipusim.ir.operators import Op, OperatorGraph
from ipusim.layout.views import Variable, View


class Uses:
    """An op with a body of its own, such as a softmax, stands for the ops in that body."""

    def __init__(self, graph: OperatorGraph) -> None:
        self._producers: dict[Variable, Op] = {}
        #: None is the host.
        self._readers: dict[Variable, set[Op | None]] = defaultdict(set)
        for view in graph.outputs.values():
            for variable in view.variables:
                self._readers[variable].add(None)
        self._add(graph.ops)

    def _add(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op.primitive.is_pure:
                self._producers.update(dict.fromkeys(op.writes, op))
            for variable in op.reads if op.primitive.is_pure else [v for view in op.inputs for v in view.variables]:
                self._readers[variable].add(op)
            for body in () if op.primitive.is_pure else op.bodies:
                self._add(body)

    def producer(self, variable: Variable | None) -> Op | None:
        """The op whose first result it is."""
        op = self._producers.get(variable) if variable else None
        return op if op and op.outputs[0].whole == variable else None

    def only_for(self, view: View, reader: Op) -> Op | None:
        """The op whose whole first result this is, if nothing else reads that."""
        return self.producer(view.whole) if view.whole and self._readers[view.whole] == {reader} else None
