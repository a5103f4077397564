"""Which op gives each value of a graph, and which read it."""

from collections import defaultdict
from collections.abc import Iterable

from ipusim.ir.operators import Op, OperatorGraph
from ipusim.layout.views import Variable, View


class Uses:
    """An op with a body of its own, such as a softmax, stands for the ops in that body."""

    def __init__(self, graph: OperatorGraph) -> None:
        self.graph = graph
        #: Each op with its position, those in branches and loops too.
        self.ops: dict[Op, int] = {}
        self._producers: dict[Variable, Op] = {}
        #: In order. None is the host.
        self._readers: dict[Variable, dict[Op | None, None]] = defaultdict(dict)
        self._add(graph.ops)
        for view in graph.outputs.values():
            for variable in view.variables:
                self._readers[variable][None] = None

    def _add(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.ops[op], is_pure = len(self.ops), op.primitive.is_pure
            for variable in op.writes:
                if is_pure and not op.overwrites:
                    self._producers[variable] = op
                else:
                    self._producers.pop(variable, None)
            for variable in op.reads if is_pure else [v for view in op.inputs for v in view.variables]:
                self._readers[variable][op] = None
            for body in () if is_pure else op.bodies:
                self._add(body)

    def producer(self, variable: Variable | None) -> Op | None:
        """The op whose first result it is."""
        op = self._producers.get(variable) if variable else None
        return op if op and op.outputs[0].whole == variable else None

    def source(self, view: View) -> Op | None:
        """The op whose first result has all the view's elements, in whatever order."""
        return self.producer(view.variables[0]) if len(view.parts) == len(view.variables) == 1 else None

    def only_for(self, view: View, reader: Op) -> Op | None:
        """The op whose whole first result this is, if nothing else reads that."""
        return self.producer(view.whole) if view.whole and list(self._readers[view.whole]) == [reader] else None

    def readers(self, op: Op) -> list[Op | None]:
        """The ops that read its first result, in order, and None if that is an output."""
        return [reader for variable in op.outputs[0].variables for reader in self._readers[variable]]

    def between(self, views: Iterable[View], last: Op) -> list[Op]:
        """The ops on the ways from these values to an op, and that op, in order."""
        reached = {variable for view in views for variable in view.variables}
        oldest, behind = min((variable.index for variable in reached), default=0), [last]
        for op in behind:
            sources = (self._producers.get(v) for v in op.reads if v not in reached and v.index > oldest)
            behind += [each for each in dict.fromkeys(sources) if each and each not in behind]
        found = []
        for op in sorted(behind, key=self.ops.__getitem__):
            if not reached.isdisjoint(op.reads):
                reached.update(op.writes)
                found.append(op)
        return found

    def is_weight(self, view: View) -> bool:
        return all(variable in self.graph.constants or variable in self.graph.state for variable in view.variables)
