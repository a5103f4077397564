"""onnxruntime's normalisations: RMSNorm under another name, group norms, and norms of a sum with the residual."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.ops.composites.norms import normalize, rms_normalize
from ipusim.ops.contrib.signatures import MICROSOFT, contrib, floats, needed, settings, shaped
from ipusim.ops.contrib.standard import standard
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import Node, operator


@operator("SimplifiedLayerNormalization")
def _simplified(node: Node, x: Tensor | None, scale: Tensor) -> Tensor:
    given = settings(node, axis=-1, epsilon=1e-5, stash_type=1)
    x = needed("X", x)
    floats(X=x)
    floats(scale=scale)
    return rms_normalize(x, scale, tuple(range(normal_axis(given["axis"], x.ndim), x.ndim)), given["epsilon"])


def _sum(x: Tensor | None, skip: Tensor | None, gamma: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """What is normalised, and the scale."""
    floats(input=x, skip=skip, gamma=gamma, bias=bias)
    x = needed("input", x)
    terms = [needed("skip", skip).broadcast_to(x.shape), *([shaped("bias", bias, *x.shape[-1:])] if bias else [])]
    return map(lambda x, *terms: sum(terms, x), x, *terms), shaped("gamma", gamma, *x.shape[-1:])


@operator("SkipLayerNormalization", domain=MICROSOFT, since=1)
def _skip(
    node: Node, x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor | None]:
    total, gamma = _sum(x, skip, gamma, bias)
    floats(gamma=gamma, beta=beta)
    beta = shaped("beta", beta, *gamma.shape) if beta else node.graph.full((), 0, x.dtype)
    epsilon = settings(node, epsilon=1e-12)["epsilon"]
    y = normalize(total, gamma.broadcast_to(x.shape), beta.broadcast_to(x.shape), (x.ndim - 1,), epsilon)[0]
    return [y, None, None, total]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT, since=1)
def _skip_simplified(
    node: Node, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None
) -> list[Tensor | None]:
    total, gamma = _sum(x, skip, gamma, bias)
    return [rms_normalize(total, gamma, (x.ndim - 1,), settings(node, epsilon=1e-12)["epsilon"]), None, None, total]


@contrib("GroupNorm")
def _group_norm(node: Node, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    given = settings(node, groups=0, epsilon=1e-5, activation=0, channels_last=1)
    floats(X=x)
    floats(gamma=gamma, beta=beta)
    if given["activation"] not in (0, 1):
        raise Error(f"activation is {given['activation']}, but must be 0 for none or 1 for SiLU")
    channels, attributes = (
        -1 if given["channels_last"] else 1,
        {"num_groups": node["groups"], "epsilon": given["epsilon"]},
    )
    y = standard(node, "GroupNormalization", attributes, x.move_axis(channels, 1), gamma, beta).move_axis(1, channels)
    return map(lambda y: y * expr.sigmoid(y), y) if given["activation"] else y


@contrib("SkipGroupNorm")
def _skip_group_norm(
    node: Node, x: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    floats(X=x, skip=skip, bias=bias)
    channels = shaped("X", x, None, None, None, None).shape[3 if (is_last := node.get("channels_last", 1)) else 1]
    field = (1, 2) if is_last else (2, 3)
    terms = [skip, *([shaped("bias", bias, channels)[None]] if bias else [])]
    terms = [(each.unsqueeze(field) if each.ndim == 2 else each).broadcast_to(x.shape) for each in terms]
    total = map(lambda x, *terms: sum(terms, x), x, *terms)
    return [_group_norm(node, total, gamma, beta), total]
