"""Random operators. Each run, and each trip of a loop, draws afresh; a new session repeats the draws."""

import hashlib
from weakref import WeakKeyDictionary

import numpy as np

from ipusim.dtypes import FLOAT32, DType, compute_type, is_float
from ipusim.errors import Error
from ipusim.graph.compute_set import Origin
from ipusim.graph.graph import Graph
from ipusim.graph.programs import Copy
from ipusim.graph.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.generate import Generate
from ipusim.kernels.vertices import Vertices
from ipusim.layout.views import View
from ipusim.ops.constants import iota
from ipusim.ops.elementwise import map, single
from ipusim.ops.primitive import launch
from ipusim.ops.reductions import reduce
from ipusim.ops.registry import Node, onnx_type, operator

# The variable in which each random node counts its draws. The copies of a node in an unrolled loop share one.
_COUNTERS: WeakKeyDictionary[Graph, dict[Origin, View]] = WeakKeyDictionary()


def _stream(node: Node) -> tuple[int, Tensor]:
    """A node's key, and its count of draws."""
    graph, origin = node.graph, node.graph.origin()
    counters = _COUNTERS.setdefault(graph, {})
    if origin not in counters:
        counters[origin] = graph.variable(1, np.uint64, f"{origin.name} draws", initial=0).view
    # The origin's own number would change with the count of tiles.
    name = f"seed {node['seed']}" if "seed" in node.attributes else f"node {list(counters).index(origin)}"
    digest = hashlib.blake2b(f"{graph.seed} {name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little"), Tensor(graph, counters[origin])


def _draw(node: Node, like: Tensor, *, is_normal: bool = False) -> Tensor:
    """Wide floats that lie beside a tensor: uniform in (0, 1), or standard normal."""
    graph, shape, dtype = node.graph, like.shape or (1,), compute_type(like.dtype)
    noise = graph.variable(shape, dtype, full_precision=True)
    if noise.size:
        key, draws = _stream(node)
        boxes = graph.mappings.best_spread([like.view.reshape(shape)], shape, dtype)
        launch(graph, "random", Vertices(Generate(key, shape, is_normal), shape, boxes, (draws.view,), (noise.view,)))
        graph.add(Copy(map(lambda draws: draws + 1, draws), draws))
        # To a gradient the noise is like an input: nothing lies behind it.
        del graph.recipes.writers[noise.view.variables[0]]
    return noise.reshape(like.shape)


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
    known = graph.scalar(ratio)
    if not training or not node.value(single(training, "training_mode")) or known == 0:
        return [x, graph.full(x.shape, 1, bool if node.opset >= 10 else x.dtype)]
    if known is not None and not 0 <= known.item() < 1:
        raise Error(f"ratio is {known.item()}, but must be at least 0 and less than 1")
    mask = map(lambda noise, ratio: noise >= ratio, _draw(node, x), ratio)
    factor = map(lambda ratio: 1 / (1 - expr.cast(ratio, compute_type(x.dtype))), ratio, wide=True)
    return [map(lambda x, kept, factor: expr.cast(expr.where(kept, x * factor, 0), x.dtype), x, mask, factor), mask]
