"""LogSoftmax, and the losses of classification."""

from ipusim.dtypes import INT64, compute_type
from ipusim.errors import Error
from ipusim.graph.tensor import Axes, Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.elementwise import map
from ipusim.ops.indexing import gather, gather_elements
from ipusim.ops.normalization import softmax_axes
from ipusim.ops.primitive import Gradients, composite, gradient_of, is_wide, primitive
from ipusim.ops.reductions import reduce
from ipusim.ops.registry import OWN_DOMAIN, Node, operator


@composite
def log_softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    return _log_softmax(x, axes)[0]


@primitive
def _log_softmax(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The result and, for the gradient, the two wide terms that are subtracted from `x`."""
    top = reduce(x, "max", axes, keepdims=True, wide=True)
    # The greatest element's exponential is 1. Summed with it, the small ones would be lost, and a loss near 0 too.
    others = map(lambda x, top: expr.where(x == top, 0, expr.exp(x - top)), x, top, wide=True)
    ties = map(lambda x, top: expr.cast(x == top, top.dtype), x, top, wide=True)
    others, ties = (reduce(each, "sum", axes, keepdims=True, wide=True) for each in (others, ties))
    excess = map(lambda others, ties: expr.log1p(others + (ties - 1)), others, ties, wide=True)
    return map(lambda x, top, excess: expr.cast(x - top - excess, x.dtype), x, top, excess), top, excess


@gradient_of(_log_softmax)
def _log_softmax_gradient(
    incoming: tuple[Tensor, ...], results: tuple[Tensor, ...], x: Tensor, axes: Axes
) -> Gradients:
    def change(dy: Expr, total: Expr, x: Expr, top: Expr, excess: Expr) -> Expr:
        return expr.cast(dy - total * expr.exp(x - top - excess), x.dtype)

    dy = incoming[0]
    return [map(change, dy, reduce(dy, "sum", axes, keepdims=True, wide=True), x, *results[1:], wide=is_wide(x))]


@operator("LogSoftmax", domain=OWN_DOMAIN)
def _joined_log_softmax(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return log_softmax(x, node.ints("axes", axes) or range(x.ndim))


@operator("LogSoftmax")
def _log_softmax_node(node: Node, x: Tensor) -> Tensor:
    return log_softmax(x, softmax_axes(node, x))


@operator("NegativeLogLikelihoodLoss")
def _likelihood_loss(node: Node, logs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Unlike ONNX's body it sums in float32, and adds no pass over the classes."""
    reduction, ignored = node.choice("reduction", "mean", "sum", "none"), node.get("ignore_index")
    if logs.ndim < 2 or labels.shape != logs.shape[:1] + logs.shape[2:]:
        raise Error(f"labels of shape {labels.shape} do not suit {logs.shape}, which must be (batch, class, ...)")
    if weights and weights.shape != logs.shape[1:2]:
        raise Error(f"the weights have the shape {weights.shape}, but there are {logs.shape[1]} classes")
    counts = node.graph.full(labels.shape, True, bool)
    if ignored is not None:
        counts = map(lambda label: expr.cast(label, INT64) != ignored, labels)
        labels = map(lambda counts, label: expr.where(counts, label, 0), counts, labels)
    weight = gather(weights, labels) if weights else node.graph.full((), 1, compute_type(logs.dtype))
    picked = gather_elements(logs, labels.unsqueeze(1), 1).squeeze(1)

    def loss(counts: Expr, log: Expr, weight: Expr) -> Expr:
        return expr.cast(expr.where(counts, -log * weight, 0), logs.dtype if reduction == "none" else weight.dtype)

    if reduction == "none":
        return map(loss, counts, picked, weight)
    total = reduce(map(loss, counts, picked, weight, wide=True), "sum", wide=True)
    if reduction == "sum":
        return map(lambda total: expr.cast(total, logs.dtype), total)
    mass = node.graph.full((), labels.size, total.dtype)
    if weights or ignored is not None:
        mass = reduce(map(lambda counts, weight: expr.where(counts, weight, 0), counts, weight), "sum", wide=True)
    return map(lambda total, mass: expr.cast(total / mass, logs.dtype), total, mass)


@operator("SoftmaxCrossEntropyLoss")
def _cross_entropy_loss(node: Node, scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> list[Tensor]:
    logs = log_softmax(scores, 1)
    return [_likelihood_loss(node, logs, labels, weights), logs]
