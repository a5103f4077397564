"""The program of one training step."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ipusim import ops
from ipusim.batching.empty_parts import spare_empty_parts
from ipusim.batching.parts import Job, lower_for_a_part
from ipusim.dtypes import BOOL, FLOAT32, Array, Shape, is_float
from ipusim.errors import Error
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Backward, OperatorGraph, Origin
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.layout.views import Variable, View
from ipusim.ops.autodiff.backward import backpropagate
from ipusim.ops.primitives.assign import assign, total_over_parts
from ipusim.ops.primitives.control import when
from ipusim.options import Options
from ipusim.sessions.sources import OnnxSource
from ipusim.support.progress import Progress
from ipusim.training.accumulation import Accumulation
from ipusim.training.head import Head
from ipusim.training.losses import LOSSES, Labels, Loss
from ipusim.training.optimizers import Optimizer
from ipusim.training.parameters import running_statistics, trainable_names
from ipusim.training.state import SharedWeight, Weight, has_half_state, is_sharded, over_shares, scalar
from ipusim.training.updates import update

RATE = "(learning rate)"

# The first two are those of PyTorch's GradScaler.
_FIRST_SCALE, _UPDATES_BEFORE_DOUBLING = 2.0**16, 2000
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-14, 2.0**32


@dataclass(frozen=True)
class Method:
    """How a model is trained."""

    optimizer: Optimizer
    loss: str
    output: str
    accumulate: int
    loss_scale: float | str
    trainable: tuple[str, ...]
    #: For each running statistic, the value that replaces it after a batch.
    statistics: Mapping[str, str]

    @staticmethod
    def of(
        model: OnnxModel,
        optimizer: Optimizer,
        loss: str,
        output: str | None = None,
        trainable: Iterable[str] | None = None,
        frozen: Iterable[str] = (),
        accumulate: int = 1,
        loss_scale: float | str = 1.0,
    ) -> "Method":
        """For the keywords of a `TrainingSession`."""
        if output is not None and output not in model.outputs:
            raise Error(f"the model has no output called {output}; its outputs are: {', '.join(model.outputs)}")
        names = trainable_names(model.model, trainable, frozen)
        statistics = {name: newer for name, newer in running_statistics(model.model.proto).items() if name not in names}
        return Method(optimizer, loss, output or model.outputs[0], accumulate, loss_scale, names, statistics)

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise Error(f"the optimizer must be an ipusim.SGD, Adam, AdamW, LAMB or LARS, not {self.optimizer!r}")
        if not isinstance(self.loss, str) or self.loss not in LOSSES:
            raise Error(f"the loss must be one of {', '.join(LOSSES)}, not {self.loss!r}")
        if not isinstance(self.accumulate, numbers.Integral) or not 1 <= self.accumulate < 2**31:
            raise Error(f"accumulate must be a whole number of batches, 1 or more, not {self.accumulate!r}")
        scale: object = self.loss_scale
        if scale != "dynamic" and not (
            isinstance(scale, numbers.Real) and _LEAST_SCALE <= float(scale) <= _GREATEST_SCALE
        ):
            raise Error(f"the loss scale must be dynamic or a number from 2**-14 to 2**32, not {scale!r}")


class TrainingSource(OnnxSource):
    """Its graphs have the outputs loss, loss_scale, is_due (the batch ends an accumulation) and updated."""

    def __init__(self, source: OnnxSource, method: Method) -> None:
        super().__init__(source.model, source.options, source.default_dims, ())
        self._method, self.changing = method, (*method.trainable, *method.statistics)
        self.inputs = {name: spec for name, spec in source.inputs.items() if name not in self.changing}

    def _lowered(
        self, options: Options, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress
    ) -> OperatorGraph:
        is_own = self._method.loss == "output"
        outputs = [self._method.output, *options["state"]]
        job = Job(self.model, options, shapes, feeds, progress, outputs, self.changing, is_own)
        graph, builder = lower_for_a_part(job, self._batch)
        graph = replace(graph, backward=Backward(builder, self._backward))
        return spare_empty_parts(graph, options) if is_own and job.parts > 1 else graph

    def _backward(self, graph: Builder) -> None:
        method, tensors = self._method, dict(zip(graph.names, graph.tensors(graph.names.values()), strict=True))
        graph.outputs.clear()
        is_dynamic = method.loss_scale == "dynamic"
        scale = scalar(graph, "loss scale", _FIRST_SCALE) if is_dynamic else graph.full((), method.loss_scale)
        row, y = graph.origin("loss", "Loss"), tensors[method.output]
        if not is_float(y.dtype) or not y.size:
            raise Error(f"the loss needs some floats, but the output {method.output} is {y.dtype}{list(y.shape)}")
        with graph.attributed(row):
            labels = LOSSES[method.loss].labels(y, graph.cuts.get(method.output))
        pieces = ((name, variable) for name in method.trainable for variable in tensors[name].view.variables)
        weights = {variable: Weight(name, Tensor(graph, View.of(variable))) for name, variable in pieces}
        is_in_parts, size, count = graph.deployment.parts > 1, labels.size, labels.count
        accumulation = Accumulation(graph, size) if method.accumulate > 1 and not is_in_parts else None
        backward = _BackwardPass(LOSSES[method.loss], y, labels, scale, row, weights)
        sums, total = _gradients(backward, labels, accumulation), backward.total()
        if not sums.gradients:
            raise Error(f"no gradient reaches a trainable weight from the output {method.output}")
        _update_statistics(method, tensors)
        if is_in_parts:
            with graph.scope("loss.accumulate", "Accumulate"):
                total, count = total_over_parts(total), total_over_parts(count)
            sums = Sums(_shared_out(sums.gradients) if is_sharded(graph) else sums.gradients, count, sums.unit)
        with graph.attributed(row):
            graph.output("loss", ops.map(lambda total, n: total / expr.maximum(n, 1), total, count, wide=True))
            graph.output("loss_scale", _wide(graph, "loss scale used", lambda x: x, scale))

        graph.output("updated", updated := graph.new((), BOOL, "(updated)"))
        if method.accumulate == 1:
            graph.output("is_due", graph.full((), True, BOOL))
            _update_if_finite(method, sums, scale, updated)
            return
        if accumulation is None:  # The batch's sums are complete only after its last part.
            accumulation = Accumulation(graph, size * graph.deployment.parts)
            for weight, gradient in sums.gradients.items():
                accumulation.add(weight, gradient, sums.unit)
        graph.output("is_due", is_due := accumulation.count(count, int(method.accumulate)))
        with graph.body() as body:
            _update_if_finite(method, Sums(accumulation.sums, accumulation.terms, accumulation.unit), scale, updated)
        accumulation.end_if(is_due, body)


class Sums(NamedTuple):
    """Each gradient is the sum of those of so many `terms` of the scaled loss, over `unit`."""

    gradients: Mapping[Weight, Tensor]
    terms: Tensor
    unit: Tensor


class _BackwardPass:
    """The loss, and the gradients of the scaled loss for the weights."""

    def __init__(
        self, loss: Loss, y: Tensor, labels: Labels, scale: Tensor, row: Origin, weights: Mapping[Variable, Weight]
    ) -> None:
        self._loss, self._y, self._labels, self._row, self._weights = loss, y, labels.values, row, weights
        self._sums: list[Tensor] = []
        with y.graph.scope("loss.grad", "LossGrad"):
            self.row = y.graph.origin()
            self._factor = _wide(y.graph, "loss factor", lambda s, n: s / expr.maximum(n, 1), scale, labels.count)

    def append(self, sink: Callable[[Weight, Tensor], None] | None = None) -> dict[Weight, Tensor]:
        """Returns the gradients, unless a `sink` takes each node's term of them as soon as there is one."""
        y, weights = self._y, self._weights

        def offer(variable: Variable, term: Tensor) -> bool:
            if sink and variable in weights:
                sink(weights[variable], term)
            return sink is not None and variable in weights

        if head := Head.of(y):
            labels = self._labels.reshape(head.slices, -1, self._labels.shape[-1])
            seeds = head.backward(lambda rows, number: self._seed(rows, labels[number]), offer)
        else:
            seeds = [(y, self._seed(y, self._labels))]
        found = backpropagate(y.graph, seeds, weights, sink=offer if sink else None)
        return {weight: found[variable] for variable, weight in weights.items() if variable in found}

    def total(self) -> Tensor:
        """The sum of the loss's terms."""
        with self._y.graph.attributed(self._row):
            return ops.reduce(concatenate(self._sums), "sum", wide=True) if self._sums[1:] else self._sums[0][0]

    def _seed(self, y: Tensor, labels: Tensor) -> Tensor:
        with y.graph.attributed(self._row):
            terms = self._loss.terms(y, labels)
            self._sums.append(ops.reduce(terms.values, "sum", wide=True)[None])
        with y.graph.attributed(self.row):
            return terms.gradient(self._factor)


def _gradients(backward: _BackwardPass, labels: Labels, accumulation: Accumulation | None) -> Sums:
    """Where gradients are summed, each node's joins its sum at once, so that it is freed."""
    graph, one = labels.count.graph, labels.count.graph.full((), 1)
    if graph.deployment.parts > 1:
        # Sums in half precision are kept near the size of one part's gradient.
        unit = graph.full((), labels.size) if has_half_state(graph) else one
        return Sums(_over_parts(backward, labels.count, unit), labels.count, unit)
    if accumulation:
        backward.append(lambda weight, term: accumulation.add(weight, term, labels.count))
        return Sums(accumulation.sums, accumulation.terms, accumulation.unit)
    return Sums(backward.append(), one, one)


def _shared_out(gradients: Mapping[Weight, Tensor]) -> dict[Weight, Tensor]:
    """Each replica gets its share of the sum of the replicas' gradients."""
    found: dict[Weight, Tensor] = {}
    for weight, gradient in gradients.items():
        with gradient.graph.scope(f"{weight.name}.accumulate", "Accumulate"):
            shared = SharedWeight.of(weight, gradient)
        found[shared] = shared.gradient
    return found


def _update_statistics(method: Method, tensors: Mapping[str, Tensor]) -> None:
    for name, newer in method.statistics.items():
        with (old := tensors[name]).graph.scope(f"{name}.update", "RunningStatistic"):
            assign(old, lambda old, new: expr.where(expr.isfinite(new), new, old), old, tensors[newer])


def _over_parts(backward: _BackwardPass, count: Tensor, unit: Tensor) -> dict[Weight, Tensor]:
    """The sums over the parts of the batch, in which a part weighs its count of terms over `unit`."""
    graph, sums, share = count.graph, dict[Weight, Tensor](), count
    if has_half_state(graph):
        with graph.attributed(backward.row):
            share = _wide(graph, "share of the part", lambda count, unit: count / unit, count, unit)

    def add(weight: Weight, term: Tensor) -> None:
        with graph.scope(f"{weight.name}.accumulate", "Accumulate"):
            if weight not in sums:
                sums[weight] = weight.temporary("gradient of the batch", may_be_half=True)
            total_over_parts(term, share, sums[weight], of_replicas=not is_sharded(graph))

    backward.append(add)
    return sums


def _wide(graph: Builder, name: str, function: ExprFunction, *scalars: Tensor) -> Tensor:
    """Unlike `ops.map`, this is never folded to a constant, which would be stored in half precision."""
    return assign(graph.new((), FLOAT32, f"({name})", wide=True), function, *scalars)


def _update_if_finite(method: Method, sums: Sums, scale: Tensor, updated: Tensor) -> None:
    graph, (gradients, count, unit) = scale.graph, sums
    rate = graph.input(RATE, (), FLOAT32, wide=True)
    with graph.scope("finite gradients", "CheckFinite"):
        row = graph.origin()
        flags = [ops.reduce(ops.map(expr.isfinite, gradient), "and")[None] for gradient in gradients.values()]
        assign(updated, lambda x: x, over_shares(ops.reduce(concatenate(flags), "and"), "and"))
        factor = _wide(graph, "gradient factor", lambda s, n, unit: unit / (s * expr.maximum(n, 1)), scale, count, unit)
    with graph.body() as body:
        update(method.optimizer, gradients, factor, rate)
    with graph.attributed(row):
        when(updated, body)
    if method.loss_scale == "dynamic":
        with graph.scope("loss scale", "LossScale"):
            _adapt(scale, updated)


def _adapt(scale: Tensor, updated: Tensor) -> None:
    """Halves the scale after an overflow, and doubles it after a long run without one."""

    def adapted(scale: Expr, streak: Expr, updated: Expr) -> Expr:
        factor = expr.where(updated, expr.where(streak == 0, 2.0, 1.0), 0.5)
        return expr.minimum(expr.maximum(scale * factor, _LEAST_SCALE), _GREATEST_SCALE)

    streak = scalar(scale.graph, "updates at this loss scale", dtype="int32")
    assign(streak, lambda n, updated: expr.where(updated, (n + 1) % _UPDATES_BEFORE_DOUBLING, 0), streak, updated)
    assign(scale, adapted, scale, streak, updated)
