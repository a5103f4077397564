"""The program of one training step."""

import functools
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ipusim import ops
from ipusim.batching.empty_parts import spare_empty_parts
from ipusim.batching.parts import Job, lower_for_a_part
from ipusim.dtypes import BOOL, FLOAT32, Array, Shape, is_float
from ipusim.errors import Error
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Backward, OperatorGraph
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.views import View
from ipusim.ops.primitives.assign import assign, total_over_parts
from ipusim.ops.primitives.control import when
from ipusim.ops.primitives.map import copy
from ipusim.options import Options
from ipusim.sessions.sources import OnnxSource
from ipusim.support.progress import Progress
from ipusim.training.accumulation import Accumulation
from ipusim.training.gradients import BackwardPass, Sums, shared_out, summed_gradients
from ipusim.training.losses import LOSSES
from ipusim.training.optimizers import Optimizer
from ipusim.training.parameters import leading_to, running_statistics, trainable_names
from ipusim.training.state import Weight, is_sharded, over_shares, scalar, wide_scalar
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
        model.hints.check_gradients()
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
        graph = replace(graph, backward=Backward(builder, functools.partial(self._backward, is_cut=bool(graph.sizes))))
        return spare_empty_parts(graph, options) if is_own and job.parts > 1 else graph

    def _backward(self, graph: Builder, *, is_cut: bool = False) -> None:
        method, tensors = self._method, dict(zip(graph.names, graph.tensors(graph.names.values()), strict=True))
        graph.outputs.clear()
        is_dynamic = method.loss_scale == "dynamic"
        scale = scalar(graph, "loss scale", _FIRST_SCALE) if is_dynamic else graph.full((), method.loss_scale)
        row, y = graph.origin("loss", "Loss"), tensors[method.output]
        if not is_float(y.dtype) or not y.size:
            raise Error(f"the loss needs some floats, but the output {method.output} is {y.dtype}{list(y.shape)}")
        with graph.attributed(row):
            loss = LOSSES[method.loss](y, graph.cuts.get(method.output))
        pieces = ((name, variable) for name in method.trainable for variable in tensors[name].view.variables)
        weights = {variable: Weight(name, Tensor(graph, View.of(variable))) for name, variable in pieces}
        is_in_parts, size, count = graph.deployment.parts > 1, loss.size, loss.count
        accumulation = Accumulation(graph, size) if method.accumulate > 1 and not is_in_parts else None
        # The programs for all sizes must update the same weights, also one in which a weight has no rows to work on.
        always = leading_to(self.model.model.proto, method.output, tensors) if is_cut else set()
        with graph.in_pass("backward"):
            backward = BackwardPass(loss, y, scale, row, weights, always)
            sums, total = summed_gradients(backward, accumulation), backward.total()
        if not sums.gradients:
            raise Error(f"no gradient reaches a trainable weight from the output {method.output}")
        _update_statistics(method, tensors)
        if is_in_parts:
            with graph.in_pass("backward"), graph.scope_for("loss", "accumulate", "Accumulate"):
                total, count = total_over_parts(total), total_over_parts(count)
            with graph.in_pass("optimizer"):
                sums = Sums(shared_out(sums.gradients) if is_sharded(graph) else sums.gradients, count, sums.unit)
        with graph.attributed(row):
            graph.output("loss", ops.map(lambda total, n: total / expr.maximum(n, 1), total, count, wide=True))
            graph.output("loss_scale", wide_scalar(graph, "loss scale used", lambda x: x, scale))

        with graph.in_pass("optimizer"):
            _update_if_due(method, sums, scale, accumulation, count, size)


def _update_if_due(
    method: Method, sums: Sums, scale: Tensor, accumulation: Accumulation | None, count: Tensor, size: int
) -> None:
    """The batch's loss has `count` terms, and that of one of its parts at most `size`."""
    graph = scale.graph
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


def _update_statistics(method: Method, tensors: Mapping[str, Tensor]) -> None:
    news = {name: tensors[newer] for name, newer in method.statistics.items()}
    olds = {variable for name in news for variable in tensors[name].view.variables}
    for name, new in news.items():
        if not olds.isdisjoint(new.view.variables):  # It shows a statistic that is about to be overwritten.
            with new.graph.scope_for(name, "update", "RunningStatistic"):
                news[name] = copy(new)
    for name, new in news.items():
        with (old := tensors[name]).graph.scope_for(name, "update", "RunningStatistic"):
            assign(old, _if_finite, old, new)


def _if_finite(old: Expr, new: Expr) -> Expr:
    return expr.where(expr.isfinite(new), new, old) if is_float(new.dtype) else new


def _update_if_finite(method: Method, sums: Sums, scale: Tensor, updated: Tensor) -> None:
    graph, (gradients, count, unit) = scale.graph, sums
    rate = graph.input(RATE, (), FLOAT32, wide=True)
    with graph.scope("finite gradients", "CheckFinite"):
        row = graph.origin()
        flags = [ops.reduce(ops.map(expr.isfinite, gradient), "and")[None] for gradient in gradients.values()]
        assign(updated, lambda x: x, over_shares(ops.reduce(concatenate(flags), "and"), "and"))
        factor = wide_scalar(
            graph, "gradient factor", lambda s, n, unit: unit / (s * expr.maximum(n, 1)), scale, count, unit
        )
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
