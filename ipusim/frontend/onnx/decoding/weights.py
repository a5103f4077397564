"""Which of an export's constants are weights, and how many parameters those hold."""

import math
from collections import defaultdict

import onnx

from ipusim.frontend.onnx.lower import initializers_of
from ipusim.frontend.onnx.order import all_nodes, subgraphs

# The inputs of each operator that hold rotary angles, masks or frequencies, and those that hold scales and zero points.
_TABLES = {"GroupQueryAttention": (7, 8), "RotaryEmbedding": (1, 2, 3), "Slice": (0,), "Expand": (0,), "MatMul": (0,)}
_SCALES = {
    **dict.fromkeys(("DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulBnb4"), (2, 3)),
    "DequantizeLinear": (1, 2),
    "MatMulInteger": (3,),
    "MatMulIntegerToFloat": (3, 5),
    "MatMulNBits": (2, 3, 4),
}
_INDICES = onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def weights_of(model: onnx.ModelProto) -> dict[str, int]:
    """The parameters in each weight. Scales and zero points are weights that hold none."""
    nodes, readers = list(all_nodes(model.graph.node)), defaultdict(list)
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    for node in nodes:
        for number, name in enumerate(node.input):
            readers[name].append((node, number))
    found = {}
    for name, tensor in (each for graph in graphs for each in initializers_of(graph).items()):
        kind = (tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor).data_type
        uses = [(node, number) for node, number in readers[name] if number not in _TABLES.get(node.op_type, ())]
        if any(number in _SCALES.get(node.op_type, ()) for node, number in uses):
            found[name] = 0
        elif uses and (size := math.prod(tensor.dims)) > 1 and kind not in _INDICES:
            found[name] = max(_codes(node, number, size, kind) for node, number in uses)
    return found


def _codes(reader: onnx.NodeProto, number: int, size: int, kind: int) -> int:
    """How many parameters a weight of `size` elements holds. A byte may hold several."""
    given: dict[str, int] = {each.name: each.i for each in reader.attribute}
    if reader.op_type in ("MatMulNBits", "MatMulBnb4") and number == 1:
        return given.get("K", 0) * given.get("N", 0)
    is_packed = reader.op_type == "GatherBlockQuantized" and kind == onnx.TensorProto.UINT8
    return size * 8 // (given.get("bits") or 4) if is_packed else size
