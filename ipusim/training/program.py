"""The program of one training step."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ipusim import ops
from ipusim.batching.empty_parts import spare_empty_parts
from ipusim.batching.parts import Job, lower_for_a_part
from ipusim.dtypes import BOOL, FLOAT32, Array, Shape, is_float
from ipusim.errors import Error
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Backward, OperatorGraph, Origin
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.autodiff.backward import backpropagate
from ipusim.ops.primitives.assign import Store, assign, assign_all, total_over_parts
from ipusim.ops.primitives.control import when
from ipusim.options import Options
from ipusim.sessions.sources import OnnxSource
from ipusim.support.progress import Progress
from ipusim.training.losses import LOSSES
from ipusim.training.optimizers import Optimizer
from ipusim.training.state import Weight, scalar
from ipusim.training.updates import update

RATE, FLUSH = "(learning rate)", "(flush)"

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

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise Error(f"the optimizer must be an ipusim.SGD, Adam or AdamW, not {self.optimizer!r}")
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
        job = Job(self.model, options, shapes, feeds, progress, [self._method.output], self.changing, is_own)
        graph, builder = lower_for_a_part(job, self._batch)
        graph = replace(graph, backward=Backward(builder, self._backward))
        return spare_empty_parts(graph, options) if is_own and job.parts > 1 else graph

    def _backward(self, graph: Builder) -> None:
        method, tensors = self._method, dict(zip(graph.names, graph.tensors(graph.names.values()), strict=True))
        graph.outputs.clear()
        is_dynamic = method.loss_scale == "dynamic"
        scale = scalar(graph, "loss scale", _FIRST_SCALE) if is_dynamic else graph.full((), method.loss_scale)
        row = graph.origin("loss", "Loss")
        gradients, total, count = _backward(method, tensors, scale, row)
        for name, newer in method.statistics.items():
            with graph.scope(f"{name}.update", "RunningStatistic"):
                old = tensors[name]
                assign(old, lambda old, new: expr.where(expr.isfinite(new), new, old), old, tensors[newer])

        # A gradient is that of the mean loss, until the parts' are added up: then it is that of the sum.
        mean_of = count
        if graph.deployment.parts > 1:
            gradients, total, count = _over_parts(gradients, total, count)
            mean_of = graph.full((), 1)
        with graph.attributed(row):
            graph.output("loss", ops.map(lambda total, n: total / expr.maximum(n, 1), total, count, wide=True))
            graph.output("loss_scale", _wide(graph, "loss scale used", lambda x: x, scale))

        updated = graph.new((), BOOL, "(updated)")
        graph.output("updated", updated)
        if method.accumulate > 1:
            _accumulate(method, gradients, mean_of, count, scale, updated)
        else:
            graph.output("is_due", graph.full((), True, BOOL))
            _update_if_finite(method, gradients, graph.full((), 1) if mean_of is count else count, scale, updated)


def _backward(
    method: Method, tensors: Mapping[str, Tensor], scale: Tensor, row: Origin
) -> tuple[dict[Weight, Tensor], Tensor, Tensor]:
    """The gradients of the scaled loss, and the sum and the number of the terms that the loss is the mean of."""
    graph, y = scale.graph, tensors[method.output]
    if not is_float(y.dtype) or not y.size:
        raise Error(f"the loss needs some floats, but the output {method.output} is {y.dtype}{list(y.shape)}")
    with graph.attributed(row):
        terms = LOSSES[method.loss](y, graph.cuts.pop(method.output, None))
        total = ops.reduce(terms.values, "sum", wide=True)
    with graph.scope("loss.grad", "LossGrad"):
        seed = terms.gradient(_wide(graph, "loss factor", lambda s, n: s / expr.maximum(n, 1), scale, terms.count))
    weights = [Weight(name, tensors[name]) for name in method.trainable]
    found = backpropagate(graph, [(y, seed)], [weight.tensor.view.variables[0] for weight in weights])
    gradients = {
        weight: found[variable] for weight in weights if (variable := weight.tensor.view.variables[0]) in found
    }
    if not gradients:
        raise Error(f"no gradient reaches a trainable weight from the output {method.output}")
    return gradients, total, terms.count


def _over_parts(
    gradients: dict[Weight, Tensor], total: Tensor, count: Tensor
) -> tuple[dict[Weight, Tensor], Tensor, Tensor]:
    """The sums over micro-batches and replicas. A part weighs as much as it has terms."""
    graph, sums = total.graph, {}
    for weight, gradient in gradients.items():
        with graph.scope(f"{weight.name}.accumulate", "Accumulate"):
            sums[weight] = total_over_parts(gradient, count, weight.temporary("gradient of the batch"))
    with graph.scope("loss.accumulate", "Accumulate"):
        return sums, total_over_parts(total), total_over_parts(count)


def _wide(graph: Builder, name: str, function: ExprFunction, *scalars: Tensor) -> Tensor:
    """Unlike `ops.map`, this is never folded to a constant, which would be stored in half precision."""
    return assign(graph.new((), FLOAT32, f"({name})", wide=True), function, *scalars)


def _accumulate(
    method: Method, gradients: dict[Weight, Tensor], mean_of: Tensor, count: Tensor, scale: Tensor, updated: Tensor
) -> None:
    """A batch weighs as much as it has terms, so that batches of any sizes add up to one large one."""
    graph = scale.graph
    sums = {weight: weight.zeros("accumulated gradient") for weight in gradients}
    batches, terms = scalar(graph, "accumulated batches", dtype="int32"), scalar(graph, "accumulated terms")
    for weight, gradient in gradients.items():
        with graph.scope(f"{weight.name}.accumulate", "Accumulate"):
            assign(sums[weight], lambda total, gradient, n: total + gradient * n, sums[weight], gradient, mean_of)
    with graph.scope("accumulation", "Accumulate"):
        row = graph.origin()
        assign(batches, lambda batches: batches + 1, batches)
        assign(terms, lambda terms, count: terms + count, terms, count)
        flush = graph.input(FLUSH, (), BOOL)
        is_due = ops.map(lambda batches, flush: (batches >= int(method.accumulate)) | flush, batches, flush)
        graph.output("is_due", is_due)
    with graph.body() as body:
        _update_if_finite(method, sums, terms, scale, updated)
        with graph.attributed(row):
            cleared = (*sums.values(), batches, terms)
            assign_all("clear", *(Store(x, lambda zero: zero, [graph.full((), 0, x.dtype)]) for x in cleared))
    with graph.attributed(row):
        when(is_due, body)


def _update_if_finite(
    method: Method, gradients: dict[Weight, Tensor], count: Tensor, scale: Tensor, updated: Tensor
) -> None:
    """The gradients are sums of `count` terms, times `scale`."""
    graph = scale.graph
    rate = graph.input(RATE, (), FLOAT32, wide=True)
    with graph.scope("finite gradients", "CheckFinite"):
        row = graph.origin()
        flags = [ops.reduce(ops.map(expr.isfinite, gradient), "and")[None] for gradient in gradients.values()]
        assign(updated, lambda x: x, ops.reduce(concatenate(flags), "and"))
        factor = _wide(graph, "gradient factor", lambda scale, n: 1 / (scale * expr.maximum(n, 1)), scale, count)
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
