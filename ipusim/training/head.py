"""Runs a large output layer and its loss in slices of rows, each with its backward pass, so that no logits wait."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ipusim.dtypes import FLOAT32, is_float
from ipusim.ir.operators import Op
from ipusim.ir.sharding import WHOLE, Sharding, part_of, part_op, sharding_for, source_strides
from ipusim.ir.tensor import Tensor
from ipusim.layout.strides import part_shape
from ipusim.layout.views import Variable, View
from ipusim.ops.autodiff.backward import backpropagate
from ipusim.ops.primitives.assign import assign
from ipusim.ops.primitives.map import Map
from ipusim.ops.primitives.matmul import MatMul
from ipusim.options import target_of

# A slice's logits take at most about this share of a chip in float32. Its loss and gradient hold a few such tensors.
_SLICE_SHARE = 1 / 16
_MAX_SLICES = 256


@dataclass(frozen=True)
class Head:
    """The matmuls that give an output, and the maps between them and it, with how each divides into slices."""

    y: Tensor
    slices: int
    ops: Mapping[Op, Sharding]

    @staticmethod
    def of(y: Tensor) -> "Head | None":
        """None if the output is small, or is not of that kind."""
        graph, rows = y.graph, y.size // y.shape[-1] if y.ndim else 1
        room_bytes = _SLICE_SHARE * target_of(graph.options).memory_bytes * graph.deployment.tensor_parallel
        counts = [count for count in range(1, min(rows, _MAX_SLICES) + 1) if rows % count == 0]
        slices = next((count for count in counts if y.size * FLOAT32.itemsize <= count * room_bytes), counts[-1])
        if slices == 1 or (found := source_strides(y.view, y.size // slices, slices)) is None:
            return None
        strides, others, ops = dict(found), set[Variable](), dict[Op, Sharding]()
        for op in (each for each in reversed(graph.ancestors(y.view.variables)) if isinstance(each, Op)):
            result = op.outputs[0].whole
            stride = strides.get(result) if result and result not in others else None
            is_part = stride and isinstance(op.primitive, Map | MatMul)
            if sharding := is_part and sharding_for(graph, op, len(op.inputs), stride or WHOLE, slices):
                ops[op] = sharding
            for view, own in zip(op.inputs, sharding.inputs if sharding else [WHOLE] * len(op.inputs), strict=True):
                behind = source_strides(view, own, slices) if own and isinstance(op.primitive, Map) else None
                others.update(view.variables if behind is None else ())
                others.update(variable for variable, each in behind or () if strides.setdefault(variable, each) != each)
        has_product = any(isinstance(op.primitive, MatMul) for op in ops)
        return Head(y, slices, dict(reversed(ops.items()))) if has_product else None

    def backward(
        self, seed_of: Callable[[Tensor, int], Tensor], sink: Callable[[Variable, Tensor], bool]
    ) -> list[tuple[Tensor, Tensor]]:
        """`seed_of` appends the loss of a slice, given that and its number, and returns its gradient.

        `sink` is offered each term of the gradients of what the head reads. Those that it declines are returned.
        """
        graph, seeds, sums = self.y.graph, list[tuple[Tensor, Tensor]](), dict[Variable, Tensor]()
        written = {variable for op in self.ops for variable in op.writes}
        read = dict.fromkeys(v for view in (self.y.view, *self._inputs()) for v in view.variables if v not in written)
        wanted = [v for v in read if is_float(v.dtype) and not graph.is_constant(Tensor(graph, View.of(v)))]

        def take(variable: Variable, term: Tensor) -> None:
            if sink(variable, term):
                return
            if len(term.view.parts) > 1:  # A slice between zeros, which only needs joining.
                seeds.append((Tensor(graph, View.of(variable)), term))
                return
            with graph.scope_for(variable.name, "grad", "GradSum"):
                if variable not in sums:
                    sums[variable] = graph.new(term.shape, term.dtype, wide=True)
                assign(sums[variable], lambda total, term: total + term, sums[variable], term)

        for number in range(self.slices):
            y = self._slice(number)
            backpropagate(graph, [(y, seed_of(y, number))], wanted, read, take)
        return [*seeds, *((Tensor(graph, View.of(variable)), term) for variable, term in sums.items())]

    def _inputs(self) -> Iterator[View]:
        return (view for op in self.ops for view in op.inputs)

    def _slice(self, number: int) -> Tensor:
        """Appends the ops for one slice, and returns that as rows."""
        graph, results = self.y.graph, dict[Variable, View]()

        def part(view: View, stride: int) -> View:
            if not stride:
                return view
            if not results.keys().isdisjoint(view.variables):
                return part_of(view, stride, self.slices, lambda v, own: results.get(v) or part(View.of(v), own))
            rounds = view.reshape((view.size // (stride * self.slices), self.slices, stride))
            return rounds.slice(1, range(number, number + 1)).reshape(part_shape(view.shape, stride, self.slices))

        for op, sharding in self.ops.items():
            (old,), shape = op.writes, part_shape(op.outputs[0].shape, sharding.outputs[0], self.slices)
            inputs = tuple(map(part, op.inputs, sharding.inputs))
            results[old] = graph.new(shape, old.dtype, old.name, wide=old.is_wide).view
            graph.append(replace(part_op(op, inputs, (results[old],)), is_backward=graph.is_backward))
        return Tensor(graph, part(self.y.view, self.y.size // self.slices)).reshape(-1, self.y.shape[-1])
