"""Builds an operator graph again, with new ops in place of some."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import Variable, View
from ipusim.options import Options
from ipusim.tracing.tracer import Tracer


class Rewriter(Tracer):
    """It goes through a graph's ops in order. The readers of an op that is replaced read the new results."""

    def __init__(self, graph: OperatorGraph, options: Options, replaced: Mapping[Variable, View]) -> None:
        super().__init__(options, replace(graph, ops=()))
        self._replaced = dict(replaced)

    def tensor(self, view: View) -> Tensor:
        """What now stands for a view of the old graph."""
        return Tensor(self, view.renamed(self._replaced))

    def go_through(self, ops: Iterable[Op], rule: "Rule") -> list[Op]:
        with self.body() as found:
            for op in ops:
                kept = op.with_bodies(lambda body: self.go_through(body, rule))
                if not self._replaced.keys().isdisjoint((*op.reads, *op.writes)):
                    kept = kept.with_views(lambda view: view.renamed(self._replaced))
                self.append(kept)
                self.is_backward = op.is_backward
                with self.attributed(op.origin):
                    result = rule(self, op)
                if result and (old := op.outputs[0].whole):
                    self._replaced[old] = result.view.reshape(old.shape)
        return found


#: Takes the rewriter and an op of the old graph. Returns what takes the place of its first result, or None.
Rule = Callable[[Rewriter, Op], Tensor | None]


def rewritten(
    graph: OperatorGraph, options: Options, rule: Rule, replaced: Mapping[Variable, View] | None = None
) -> OperatorGraph:
    """An op that is replaced stays in the graph until dead code is dropped. Variables can be `replaced` too."""
    new = Rewriter(graph, options, replaced or {})
    new.extend(new.go_through(graph.ops, rule))
    new.outputs = {name: new.tensor(view).view for name, view in graph.outputs.items()}
    new.names = {name: new.tensor(view).view for name, view in graph.names.items()}
    return new.finished()
