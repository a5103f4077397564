"""Finds a LogSoftmax that was written out in parts. In parts, a probability near 1 gets the logarithm 0."""

from collections.abc import Sequence

import onnx

from ipusim.frontend.onnx.order import node_label
from ipusim.ops.registry import OWN_DOMAIN


def join_log_softmax(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Replaces the last Sub of `z - Log(ReduceSum(Exp(z)))`, where `z = x - ReduceMax(x)`.

    The scheduler drops the parts if nothing else reads them.
    """
    producers = {name: node for node in nodes for name in node.output if node.domain in ("", "ai.onnx")}

    def source(node: onnx.NodeProto | None, position: int, op_type: str) -> onnx.NodeProto | None:
        found = producers.get(node.input[position]) if node and position < len(node.input) else None
        return found if found and found.op_type == op_type else None

    def joined(last: onnx.NodeProto) -> onnx.NodeProto | None:
        shifted, total = source(last, 0, "Sub"), source(source(last, 1, "Log"), 0, "ReduceSum")
        powers, top = source(total, 0, "Exp"), source(shifted, 1, "ReduceMax")
        if not (shifted and total and powers and top) or last.op_type != "Sub" or len(last.input) != 2:
            return None
        if powers.input[:] != last.input[:1] or top.input[:1] != shifted.input[:1]:
            return None
        if any((each.name, each.i) in (("keepdims", 0), ("noop_with_empty_axes", 1)) for each in total.attribute):
            return None
        inputs, name = [last.input[0], *total.input[1:]], node_label(last)
        return onnx.NodeProto(
            op_type="LogSoftmax",
            domain=OWN_DOMAIN,
            name=name,
            input=inputs,
            output=last.output,
            attribute=total.attribute,
        )

    return [(node.domain in ("", "ai.onnx") and joined(node)) or node for node in nodes]
