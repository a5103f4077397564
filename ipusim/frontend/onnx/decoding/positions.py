"""Gives an export without position_ids the right positions, where it only looks them up in tables."""

import numpy as np
import onnx

from ipusim.dtypes import is_float
from ipusim.frontend.onnx.decoding.export import Export, Feeds, lower_with
from ipusim.frontend.onnx.lower import Frame, Lowering
from ipusim.ir.tensor import Tensor
from ipusim.tracing.tracer import Tracer


class StepLowering(Lowering):
    """Such an export counts on from the length of its past, which here is the whole context."""

    def __init__(self, export: Export, graph: Tracer, feeds: Feeds) -> None:
        super().__init__(export.model.model, graph, is_differentiated=False)
        self._feeds, self._counts_on = feeds, not export.has_positions and not export.shares_buffers

    def node(self, node: onnx.NodeProto, frame: Frame) -> None:
        if self._counts_on and self._looks_up_positions(node, frame):
            lower_with(super().node, node, frame, {node.input[1]: self._feeds.positions})
        else:
            super().node(node, frame)

    def _looks_up_positions(self, node: onnx.NodeProto, frame: Frame) -> bool:
        if node.op_type != "Gather" or len(node.input) != 2 or any(each.i for each in node.attribute):
            return False
        (table, indices), (rows, length) = map(frame.values.get, node.input), self._feeds.positions.shape
        if not isinstance(table, Tensor) or not isinstance(indices, Tensor) or not is_float(table.dtype):
            return False
        if indices.shape not in ((1, length), (rows, length)) or not all(map(self.graph.is_constant, (table, indices))):
            return False
        return bool((self.graph.value(indices) == self._feeds.room + np.arange(length)).all())
