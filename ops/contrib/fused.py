"""onnxruntime's products with the transposes before them, or the sum and the activation after them."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.composites.arithmetic import add, scale
from ipusim.ops.contrib.activations import biased_gelu
from ipusim.ops.contrib.signatures import contrib, floats, settings, shaped, split_settings
from ipusim.ops.contrib.standard import standard
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.registry import Node

# Each with its attributes, in the order of a FusedConv's `activation_params`.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_CLIP_WITH_ATTRIBUTES = 10


def _activated(node: Node, y: Tensor, attributes: dict[str, float]) -> Tensor:
    if not node.get("activation"):
        return y
    if (name := node.choice("activation", *_ACTIVATIONS)) == "Clip":
        return standard(node, name, attributes, y, opset=_CLIP_WITH_ATTRIBUTES)
    return standard(node, name, attributes, y)


@contrib("FusedConv")
def _fused_conv(node: Node, x: Tensor, w: Tensor, b: Tensor | None = None, z: Tensor | None = None) -> Tensor:
    floats(X=x, W=w, B=b, Z=z)
    given, others = split_settings(node, activation="", activation_params=[0.0])
    names, values = _ACTIVATIONS.get(given["activation"], ()), node.get("activation_params", [])
    if len(values) < len(names):
        raise Error(f"activation_params must give {' and '.join(names)} of {given['activation']}, but is {values}")
    y = standard(node, "Conv", others, x, w, b)
    return _activated(node, add(y, shaped("Z", z, *y.shape)) if z else y, dict(zip(names, values, strict=False)))


@contrib("NhwcConv")
def _channels_last_conv(node: Node, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    """The weights have their channels last too."""
    floats(X=x, W=w, B=b)
    return standard(node, "Conv", node.attributes, x.move_axis(-1, 1), w.move_axis(-1, 1), b).move_axis(1, -1)


@contrib("FusedGemm")
def _fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    floats(A=a, B=b, C=c)
    given, others = split_settings(node, activation="", activation_alpha=0.0, activation_beta=0.0, activation_gamma=0.0)
    names = _ACTIVATIONS.get(given["activation"], ())
    attributes = {name: node[f"activation_{name}"] for name in names if f"activation_{name}" in node.attributes}
    return _activated(node, standard(node, "Gemm", others, a, b, c), attributes)


@contrib("FusedMatMul", "TransposeMatMul")
def _fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    floats(A=a, B=b)
    given = settings(node, alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)

    def arranged(x: Tensor, name: str) -> Tensor:
        x = x.move_axis(0, -2) if given[f"transBatch{name}"] else x
        return x.move_axis(-1, -2) if given[f"trans{name}"] and x.ndim > 1 else x

    a, b, alpha = arranged(a, "A"), arranged(b, "B"), given["alpha"]
    # As in an attention, a factor below 1 goes first, so that the product overflows half precision later.
    if abs(alpha) < 1 and not node.graph.is_constant(a):
        return matmul(scale(a, alpha), b)
    return matmul(a, b) if alpha == 1 else scale(matmul(a, b), alpha)


@contrib("GemmFastGelu")
def _gemm_fast_gelu(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    settings(node)
    floats(X=x, W=w)
    return biased_gelu(matmul(x, w), bias, is_approximate=True)
