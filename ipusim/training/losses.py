"""The losses. Each is a mean of terms, and gives its own gradient, which is rounded only after it has been scaled."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ipusim import ops
from ipusim.dtypes import FLOAT32, INT64
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.cuts import Cut
from ipusim.ops.onnx.indexing import gather_elements
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.tables import iota

#: The name of the graph's input. The brackets keep it apart from a model's own.
LABELS = "(labels)"
IGNORED_LABEL = -100


@dataclass(frozen=True)
class Terms:
    values: Tensor
    #: Appends the gradient of their sum times a scalar, with respect to the model's output.
    gradient: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    #: What it compares the output with. Their last axis goes with the output's.
    labels: Tensor
    #: How many terms it has, and how many of them count, as a float32 scalar.
    size: int
    count: Tensor
    #: Takes the output and the labels, or some rows of both.
    terms: Callable[[Tensor, Tensor], Terms]


#: Takes the output and, if the batch runs in parts, how that is cut.
_Kind = Callable[[Tensor, Cut | None], Loss]


def _cross_entropy(logits: Tensor, cut: Cut | None) -> Loss:
    if not logits.ndim or logits.shape[-1] < 2:
        raise Error(
            f"cross-entropy needs two or more classes along the last axis, but the output is {list(logits.shape)}; "
            "for one logit, the loss is binary_cross_entropy"
        )
    if cut and (cut.shape[-1] != logits.shape[-1] or math.prod(logits.shape[:-1]) % cut.rounds):
        raise Error("cross-entropy would mix the samples: the output's last axis has the batch, and not the classes")
    labels = logits.graph.batch_input(LABELS, logits.shape[:-1], INT64, cut and Cut(cut.shape[:-1], cut.rounds))
    counts = ops.map(lambda label: expr.cast(label != IGNORED_LABEL, FLOAT32), labels, wide=True)
    terms = partial(_log_likelihoods, iota(logits.graph, logits.shape[-1:], 0))
    return Loss(labels[..., None], labels.size, ops.reduce(counts, "sum", wide=True), terms)


def _log_likelihoods(places: Tensor, logits: Tensor, labels: Tensor) -> Terms:
    chosen = ops.map(lambda label: expr.where(label != IGNORED_LABEL, label, 0), labels)
    chosen = checked(chosen, "a label", 0, logits.shape[-1] - 1)
    top = ops.reduce(logits, "max", -1, keepdims=True)
    powers = ops.map(lambda x, top: expr.exp(x - top), logits, top, wide=True)
    total = ops.reduce(powers, "sum", -1, keepdims=True, wide=True)
    values = ops.map(
        lambda total, top, picked, label: expr.where(label != IGNORED_LABEL, expr.log(total) + (top - picked), 0),
        *(total, top, gather_elements(logits, chosen, -1), labels),
        wide=True,
    )

    def slope(power: Expr, total: Expr, place: Expr, label: Expr, factor: Expr) -> Expr:
        share = power / total - expr.cast(place == label, FLOAT32)
        return expr.cast(expr.where(label == IGNORED_LABEL, 0, share * factor), logits.dtype)

    return Terms(values, lambda factor: ops.map(slope, powers, total, places, labels, factor))


def _elementwise(value: Callable[[Expr, Expr], Expr], slope: Callable[[Expr, Expr], Expr]) -> _Kind:
    def terms(y: Tensor, labels: Tensor) -> Terms:
        def gradient(factor: Tensor) -> Tensor:
            return ops.map(lambda x, label, factor: expr.cast(slope(x, label) * factor, y.dtype), y, labels, factor)

        return Terms(ops.map(value, y, labels, wide=True), gradient)

    def loss(y: Tensor, cut: Cut | None) -> Loss:
        return Loss(y.graph.batch_input(LABELS, y.shape, y.dtype, cut), y.size, y.graph.full((), y.size), terms)

    return loss


def _output(y: Tensor, _cut: Cut | None) -> Loss:
    return Loss(y.graph.full(y.shape, 0), y.size, y.graph.full((), y.size), _as_they_are)


def _as_they_are(y: Tensor, _labels: Tensor) -> Terms:
    def gradient(factor: Tensor) -> Tensor:
        return ops.map(lambda factor: expr.cast(factor, y.dtype), factor).broadcast_to(y.shape)

    return Terms(y, gradient)


LOSSES: dict[str, _Kind] = {
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _elementwise(
        lambda x, label: expr.maximum(x, 0) - x * label + expr.log1p(expr.exp(-abs(x))),
        lambda x, label: expr.sigmoid(x) - label,
    ),
    "mse": _elementwise(lambda x, label: expr.square(x - label), lambda x, label: 2 * (x - label)),
    "l1": _elementwise(lambda x, label: abs(x - label), lambda x, label: expr.sign(x - label)),
    "output": _output,
}
