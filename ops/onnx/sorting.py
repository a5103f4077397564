"""Finding the largest and smallest elements along an axis."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.operation import operation
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.sort import top_k
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator


@operation
def arg_extreme(x: Tensor, operation: str, axis: int, *, last: bool = False) -> Tensor:
    """Where the max or min stands along an axis, which is kept. As in NumPy, a NaN wins."""
    size = x.shape[normal_axis(axis, x.ndim)]
    if not size:
        raise Error(f"axis {axis} of {x.shape} has no elements to choose from")
    best, positions = reduce(x, operation, axis, keepdims=True, wide=True), iota(x.graph, x.shape, axis)
    found = map(lambda x, best, at: expr.where((x == best) | (x != x), at, -1 if last else size), x, best, positions)
    return reduce(found, "max" if last else "min", axis, keepdims=True)


@operator("ArgMax", "ArgMin")
def _arg_extreme(node: Node, x: Tensor) -> Tensor:
    y = arg_extreme(x, node.type[3:].lower(), node["axis"], last=bool(node.get("select_last_index")))
    return y if node["keepdims"] else y.squeeze(node["axis"])


@operator("Hardmax")
def _hardmax(node: Node, x: Tensor) -> Tensor:
    axis = normal_axis(node["axis"], x.ndim)
    if not x.size:
        return x
    lines = x if node.opset >= 13 else x.reshape(*x.shape[:axis], -1)
    positions, best = iota(node.graph, lines.shape, axis), arg_extreme(lines, "max", axis)
    return map(lambda at, best: expr.cast(at == best, x.dtype), positions, best).reshape(x.shape)


@operator("TopK")
def _top_k(node: Node, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count = node["k"] if k is None else int(node.value(single(k, "K")))
    return top_k(x, count, node["axis"], largest=bool(node.get("largest", 1)))
