"""Running sums and products."""

from ipusim.ir.tensor import Tensor
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.primitives.scan import scan
from ipusim.ops.registry import Node, operator


@operator("CumSum", "CumProd")
def _cumulative(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    operation, along = "sum" if node.type == "CumSum" else "product", int(node.value(single(axis, "axis")))
    return scan(x, operation, along, exclusive=bool(node["exclusive"]), reverse=bool(node["reverse"]))


@operator("LogCumSumExp")
def _log_cum_sum_exp(node: Node, x: Tensor) -> Tensor:
    return scan(x, "log_sum_exp", node["axis"])
