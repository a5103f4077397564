"""The operators that `from_torch` writes where PyTorch trains otherwise than ONNX can say."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.onnx.normalization import batch_normalization
from ipusim.ops.primitives.composite import with_gradient
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import Node, operator


@with_gradient(lambda dy, y, x: [None])
def detach(x: Tensor) -> Tensor:
    return x


@operator("Detach", domain="ipusim")
def _detach(node: Node, x: Tensor, where: Tensor) -> Tensor:
    """Gives x. No gradient passes through the elements at which `where` is true."""
    if not node.is_differentiated:
        return x
    return detach(x) if node.graph.scalar(where) else map(expr.where, where, detach(x), x)


@operator("BatchNormalization", domain="ipusim")
def _batch_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> list[Tensor]:
    """In training mode. PyTorch's running variance is the unbiased one, and ONNX's is not."""
    count = x.size // max(scale.size, 1)
    if count == 1:
        raise Error("in training mode it needs more than one value for each channel; call module.eval() for inference")
    return batch_normalization(node, x, scale, bias, mean, var, variance_gain=count / (count - 1))
