"""PopART's own operators."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.composites.arithmetic import scale
from ipusim.ops.registry import Node, operator


@operator("Scale", domain="ai.graphcore", since=1)
def _scale(node: Node, x: Tensor) -> Tensor:
    if not isinstance(node["scale"], float | int):
        raise Error(f"the attribute scale must be a number, not {node['scale']!r}")
    return scale(x, node["scale"])
