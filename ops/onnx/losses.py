"""LogSoftmax, and the losses of classification."""

from ipusim.dtypes import INT64, compute_type
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.composites.softmax import log_softmax
from ipusim.ops.onnx.indexing import gather_elements
from ipusim.ops.onnx.normalization import softmax_axes
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.registry import Node, operator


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
    labels = checked(labels, "a label", 0, logs.shape[1] - 1)  # A gather would count a negative one from the end.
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
