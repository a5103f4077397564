"""The operator with which `from_torch` marks where PyTorch stops a gradient."""

from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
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
