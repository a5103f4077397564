"""Random operators."""

import numpy as np

from ipusim.dtypes import BOOL, FLOAT32, DType, compute_type, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.primitives.draw import draw
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, onnx_type, operator


def _draw(node: Node, like: Tensor, *, is_normal: bool = False) -> Tensor:
    return draw(like, node.get("seed"), is_normal=is_normal)


def _result_type(node: Node, default: DType) -> DType:
    return onnx_type(node["dtype"]) if "dtype" in node.attributes else default


@operator("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(node: Node, like: Tensor | None = None) -> Tensor:
    dtype, is_normal = _result_type(node, like.dtype if like else FLOAT32), "Normal" in node.type
    if not is_float(dtype):
        raise Error(f"it draws floats, not {dtype}; set the attribute dtype")
    start, width = (node["mean"], node["scale"]) if is_normal else (node["low"], node["high"] - node["low"])
    noise = _draw(node, node.graph.full(like.shape if like else node["shape"], 0, dtype), is_normal=is_normal)
    return map(lambda noise: expr.cast(start + width * noise, dtype), noise)


@operator("Bernoulli")
def _bernoulli(node: Node, chance: Tensor) -> Tensor:
    dtype = _result_type(node, chance.dtype)
    return map(lambda noise, chance: expr.cast(noise < chance, dtype), _draw(node, chance), chance)


@operator("Multinomial")
def _multinomial(node: Node, logits: Tensor) -> Tensor:
    """The class whose logit is greatest after Gumbel noise is added is a sample of their softmax."""
    dtype, samples = onnx_type(node["dtype"]), node["sample_size"]
    if dtype not in (np.int32, np.int64):
        raise Error(f"dtype must be int32 or int64, not {dtype}")
    if logits.ndim != 2 or not logits.shape[1] or samples < 0:
        raise Error(f"cannot draw {samples} sample(s) from {logits.shape}, which must be (batch, classes)")
    batch, classes = logits.shape
    logits = logits[:, None].broadcast_to((batch, samples, classes))
    scores = map(lambda x, noise: x - expr.log(-expr.log(noise)), logits, _draw(node, logits), wide=True)
    best, positions = reduce(scores, "max", 2, keepdims=True, wide=True), iota(node.graph, scores.shape, 2, dtype)
    return reduce(map(lambda x, best, at: expr.where(x == best, at, classes - 1), scores, best, positions), "min", 2)


@operator("Dropout")
def _dropout(node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    graph = node.graph
    ratio = single(ratio, "ratio") if ratio else graph.full((), 0.5)
    known, mask_type = graph.scalar(ratio), BOOL if node.opset >= 10 else x.dtype
    if not training or not node.value(single(training, "training_mode")) or known == 0:
        return [x, graph.full(x.shape, 1, mask_type)]
    if known is not None and not 0 <= known.item() < 1:
        raise Error(f"ratio is {known.item()}, but must be at least 0 and less than 1")
    node.note_training_mode()
    mask = map(lambda noise, ratio: noise >= ratio, _draw(node, x), ratio)
    factor = map(lambda ratio: 1 / (1 - expr.cast(ratio, compute_type(x.dtype))), ratio, wide=True)
    y = map(lambda x, kept, factor: expr.cast(expr.where(kept, x * factor, 0), x.dtype), x, mask, factor)
    return [y, cast(mask, mask_type)]
