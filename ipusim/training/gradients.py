"""The backward pass of a training step: the loss, and the sums of the weights' gradients."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ipusim import ops
from ipusim.ir.operators import Origin
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.layout.views import Variable
from ipusim.ops.autodiff.backward import backpropagate
from ipusim.ops.primitives.assign import total_over_parts
from ipusim.training.accumulation import Accumulation
from ipusim.training.head import Head
from ipusim.training.losses import Loss
from ipusim.training.state import SharedWeight, Weight, has_half_state, is_sharded, wide_scalar


class Sums(NamedTuple):
    """Each gradient is the sum of those of so many `terms` of the scaled loss, over `unit`."""

    gradients: Mapping[Weight, Tensor]
    terms: Tensor
    unit: Tensor


class BackwardPass:
    """The loss, and the gradients of the scaled loss for the weights.

    The weights named in `always` have a gradient of zeros if none reaches them.
    """

    def __init__(
        self,
        loss: Loss,
        y: Tensor,
        scale: Tensor,
        row: Origin,
        weights: Mapping[Variable, Weight],
        always: Collection[str],
    ) -> None:
        self.loss, self._y, self._row, self._weights, self._always = loss, y, row, weights, always
        self._sums: list[Tensor] = []
        with y.graph.scope_for("loss", "grad", "LossGrad"):
            self.row = y.graph.origin()
            self._factor = wide_scalar(y.graph, "loss factor", lambda s, n: s / expr.maximum(n, 1), scale, loss.count)

    def append(self, sink: Callable[[Weight, Tensor], None] | None = None) -> dict[Weight, Tensor]:
        """Returns the gradients, unless a `sink` takes each node's term of them as soon as there is one."""
        y, labels, weights = self._y, self.loss.labels, self._weights
        sunk: set[Variable] = set()

        def offer(variable: Variable, term: Tensor) -> bool:
            if sink and variable in weights:
                sink(weights[variable], term)
                sunk.add(variable)
            return sink is not None and variable in weights

        if head := Head.of(y):
            labels = labels.reshape(head.slices, -1, labels.shape[-1])
            seeds = head.backward(lambda rows, number: self._seed(rows, labels[number]), offer)
        else:
            seeds = [(y, self._seed(y, labels))]
        found = backpropagate(y.graph, seeds, weights, sink=offer if sink else None)
        for variable, weight in weights.items():
            if weight.name in self._always and variable not in found and variable not in sunk:
                zeros = y.graph.full(variable.shape, 0, variable.dtype)
                if not offer(variable, zeros):
                    found[variable] = zeros
        return {weight: found[variable] for variable, weight in weights.items() if variable in found}

    def total(self) -> Tensor:
        """The sum of the loss's terms."""
        with self._y.graph.attributed(self._row):
            return ops.reduce(concatenate(self._sums), "sum", wide=True) if self._sums[1:] else self._sums[0][0]

    def _seed(self, y: Tensor, labels: Tensor) -> Tensor:
        with y.graph.attributed(self._row):
            terms = self.loss.terms(y, labels)
            self._sums.append(ops.reduce(terms.values, "sum", wide=True)[None])
        with y.graph.attributed(self.row):
            return terms.gradient(self._factor)


def summed_gradients(backward: BackwardPass, accumulation: Accumulation | None) -> Sums:
    """Where gradients are summed, each node's joins its sum at once, so that it is freed."""
    loss = backward.loss
    graph, one = loss.count.graph, loss.count.graph.full((), 1)
    if graph.deployment.parts > 1:
        # Sums in half precision are kept near the size of one part's gradient.
        unit = graph.full((), loss.size) if has_half_state(graph) else one
        return Sums(_over_parts(backward, loss.count, unit), loss.count, unit)
    if accumulation:
        backward.append(lambda weight, term: accumulation.add(weight, term, loss.count))
        return Sums(accumulation.sums, accumulation.terms, accumulation.unit)
    return Sums(backward.append(), one, one)


def shared_out(gradients: Mapping[Weight, Tensor]) -> dict[Weight, Tensor]:
    """Each replica gets its share of the sum of the replicas' gradients."""
    found: dict[Weight, Tensor] = {}
    for weight, gradient in gradients.items():
        with gradient.graph.scope_for(weight.name, "accumulate", "Accumulate"):
            shared = SharedWeight.of(weight, gradient)
        found[shared] = shared.gradient
    return found


def _over_parts(backward: BackwardPass, count: Tensor, unit: Tensor) -> dict[Weight, Tensor]:
    """The sums over the parts of the batch, in which a part weighs its count of terms over `unit`."""
    graph, sums, share = count.graph, dict[Weight, Tensor](), count
    if has_half_state(graph):
        with graph.attributed(backward.row):
            share = wide_scalar(graph, "share of the part", lambda count, unit: count / unit, count, unit)

    def add(weight: Weight, term: Tensor) -> None:
        with graph.scope_for(weight.name, "accumulate", "Accumulate"):
            if weight not in sums:
                sums[weight] = weight.temporary("gradient of the batch", may_be_half=True)
            total_over_parts(term, share, sums[weight], of_replicas=not is_sharded(graph))

    backward.append(add)
    return sums
