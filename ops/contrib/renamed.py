"""onnxruntime's operators that ONNX has taken over since, or has under another name."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.contrib.signatures import contrib, floats, integers, settings
from ipusim.ops.contrib.standard import standard
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.onnx.quantization import integer_matmul
from ipusim.ops.registry import Node


@contrib("Trilu")
def _trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    integers(k=k)
    return standard(node, "Trilu", node.attributes, x, k)


@contrib("GridSample")
def _grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    floats(X=x, grid=grid)
    return standard(node, "GridSample", node.attributes, x, grid, opset=16)


@contrib("GatherND")
def _gather_nd(node: Node, data: Tensor, indices: Tensor) -> Tensor:
    integers(indices=indices)
    return standard(node, "GatherND", node.attributes, data, indices)


@contrib("ExpandDims")
def _expand_dims(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    integers(axis=axis)
    return standard(node, "Unsqueeze", node.attributes, x, single(axis, "axis")[None])


@contrib("Range")
def _range(node: Node, start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    delta = delta or node.graph.full((), 1, start.dtype)
    if start.dtype.kind not in "if" or not start.dtype == limit.dtype == delta.dtype:
        raise Error(f"its inputs must have one type of number, but are {start.dtype}, {limit.dtype} and {delta.dtype}")
    return standard(node, "Range", node.attributes, start, limit, delta)


@contrib("MatMulInteger16")
def _matmul_integer(node: Node, a: Tensor, b: Tensor) -> Tensor:
    settings(node)
    if not a.dtype == b.dtype == "int16":
        raise Error(f"its inputs must be int16, but are {a.dtype} and {b.dtype}")
    return integer_matmul(a, b, None, None)


@contrib("MemcpyFromHost", "MemcpyToHost", domain="")
def _memcpy(node: Node, x: Tensor) -> Tensor:
    """A model that was optimised for a GPU has these around the nodes that stayed on its host."""
    settings(node)
    return x
