"""Compute sets: the vertices of one superstep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from ipusim.eager.operands import Operand, Ragged, checked_workers, vertex_tiles
from ipusim.errors import Error
from ipusim.ir.operators import Origin
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.custom import Custom, Vertex
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import ExprFunction, Formula
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.regions import covered, stack
from ipusim.layout.views import Variable

if TYPE_CHECKING:
    from ipusim.eager.graph import Graph


class ComputeSet:
    """Vertices that run in one superstep. All of them read what memory held before any of them writes."""

    def __init__(self, graph: Graph, name: str, origin: Origin) -> None:
        self.graph = graph
        self.name = name
        self.origin = origin
        self.is_backward = graph.is_backward
        self.vertices: list[Vertices] = []
        self._written: dict[Variable, int] | None = None

    def map(self, function: ExprFunction, *inputs: Tensor, out: Tensor) -> None:
        """Adds vertices that store `function(*inputs)` in `out`, on the tiles that hold `out`.

        The inputs broadcast to the shape of `out`, and may be views of it.
        """
        graph = self.graph
        graph.check(*inputs, out)
        operands, views = [], []
        for tensor in inputs:
            view = tensor.broadcast_to(out.shape).view
            if (scalar := graph.scalar(tensor)) is not None:
                operands.append(expr.literal(scalar, tensor.dtype))
                continue
            if view not in views:
                views.append(view)
            operands.append(expr.Expr("input", tensor.dtype, payload=views.index(view)))
        formula, used = Formula.of(function(*operands)).compacted()
        views = [views[position] for position in used]
        if formula.dtype != out.dtype:
            raise Error(f"cannot store {formula.dtype} elements in a {out.dtype} tensor; convert them with expr.cast")
        if not out.size:
            return
        _check_writable(out)
        if not graph.mappings.is_mapped(out.view):
            graph.mappings.suggest(out.view, graph.mappings.best_spread(views, out.shape, out.view.storage))
        boxes = graph.mappings.of_view(out.view)
        for view in views:
            graph.mappings.suggest(view, boxes)
        self.add(Vertices(Map(formula), out.shape, boxes, tuple(views), (out.view,)))

    def add_vertices(
        self,
        vertex: Vertex,
        *inputs: Tensor | Ragged,
        out: Tensor | Ragged | Sequence[Tensor | Ragged],
        worker: ArrayLike | None = None,
    ) -> None:
        """Adds one vertex for each position `i` of the first axis. It reads `input[i]` and writes `out[i]`.

        It runs on the tile that holds its outputs, and there on one `worker` if that is given. Vertices whose outputs
        are all unmapped are dealt out evenly, and unmapped operands follow their vertices.
        """
        graph, several = self.graph, out if isinstance(out, tuple | list) else None
        operands = [Operand.of(each) for each in (*inputs, *((out,) if several is None else several))]
        reads, writes = operands[: len(inputs)], operands[len(inputs) :]
        graph.check(*(each.tensor for each in operands))
        count = writes[0].count if writes else None
        if not isinstance(vertex, Vertex) or count is None or any(each.count != count for each in operands):
            shapes = ", ".join(f"{x.tensor.shape}" if x.offsets is None else f"{x.count} uneven rows" for x in operands)
            raise Error(
                "add_vertices takes a Vertex, at least one output, "
                f"and tensors whose first axes have one size, not {shapes}"
            )
        workers = None if worker is None else checked_workers(worker, count, graph.target.tile.workers)
        if not any(each.tensor.size for each in writes):
            return
        for each in writes:
            _check_writable(each.tensor)
        boxes = vertex_tiles(writes, count, graph.mappings, graph.target.tiles)
        for each in reads:
            graph.mappings.suggest(each.view, each.boxes(boxes))
        kernel = Custom(vertex, tuple(each.offsets for each in operands), several is not None, workers)
        self.add(Vertices(kernel, (count,), boxes, tuple(x.view for x in reads), tuple(y.view for y in writes)))

    def add(self, vertices: Vertices) -> None:
        """Adds vertices of any kernel. An unmapped output goes where they run, and an unmapped input is linear."""
        mappings = self.graph.mappings
        for view, boxes in vertices.writes():
            mappings.suggest(view, boxes)
        for view in (*vertices.inputs, *vertices.outputs):
            mappings.settle(view)
        self.vertices.append(vertices)
        self._written = None
        self.graph.overwritten.update(variable for view in vertices.outputs for variable in view.variables)

    def again(self, names: Mapping[Variable, Variable], origin: Origin) -> ComputeSet:
        """The same vertices on other variables, which are mapped alike."""
        if self.origin.plan:
            origin = replace(origin, plan=(origin.product, self.origin.plan[1]))
        other = ComputeSet(self.graph, self.name, origin)
        other.vertices = [
            Vertices(
                each.kernel,
                each.shape,
                each.boxes,
                *(tuple(view.swapped(names) for view in views) for views in (each.inputs, each.outputs)),
            )
            for each in self.vertices
        ]
        other._written = {names[variable]: count for variable, count in self.written().items()}
        self.graph.overwritten.update(other._written)
        return other

    def written(self) -> dict[Variable, int]:
        """How many elements of each variable the vertices write. Two writes to one element would be a race."""
        if self._written is None:
            self._written = self._count_writes()
        return self._written

    def _count_writes(self) -> dict[Variable, int]:
        outputs = [view for vertices in self.vertices for view in vertices.outputs]
        if len(outputs) == 1 and outputs[0].whole:
            return {outputs[0].whole: outputs[0].size}
        pieces = defaultdict(list)
        for view in outputs:
            for variable, piece in view.pull_variables(Boxes.whole(view.shape).packed()):
                pieces[variable].append(piece)
        counts = {}
        for variable, tables in pieces.items():
            counts[variable] = covered(stack(tables))
            writes = sum(int(t.volumes @ t.address.repeats.prod(axis=0)) for t in tables if t.address)
            if writes > counts[variable]:
                raise Error(f"compute set {self.name} writes some elements of {variable.name} more than once")
        return counts


def _check_writable(out: Tensor) -> None:
    for part in out.view.parts:
        if not isinstance(part.source, Variable):
            raise Error("cannot write to padding, which is on no tile")
        if part.source in out.graph.constants:
            raise Error(f"cannot write to the constant {part.source.name}; make it a variable with an initial value")
