"""Writes an ONNX model node by node, with names in the manner of PyTorch's exporter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_OPSET = 18
_IR_VERSION = 8  # The one that came with opset 18; onnx's default is often too new for onnxruntime.


class Builder:
    """Each method adds to `model` and returns the new value's name. A scope is a path like `/layer1.0/conv1`."""

    def __init__(self, name: str, seed: int) -> None:
        self.model = onnx.ModelProto(
            ir_version=_IR_VERSION,
            opset_import=[helper.make_opsetid("", _OPSET)],
            producer_name="ipusim",
            graph=onnx.GraphProto(name=name),
        )
        self._random = np.random.default_rng(seed)

    def input(self, name: str, shape: Sequence[int], element_type: int = TensorProto.FLOAT) -> str:
        """`shape` is that of one sample: the symbolic `batch` goes before it."""
        self.model.graph.input.append(helper.make_tensor_value_info(name, element_type, ["batch", *shape]))
        return name

    def output(self, name: str, shape: Sequence[int], element_type: int = TensorProto.FLOAT) -> str:
        """Makes the result of the latest node an output, under a new name."""
        self.model.graph.node[-1].output[0] = name
        self.model.graph.output.append(helper.make_tensor_value_info(name, element_type, ["batch", *shape]))
        return name

    def node(self, scope: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{scope}/{op_type}"
        result = f"{name}_output_0"
        self.model.graph.node.append(helper.make_node(op_type, inputs, [result], name, **attributes))
        return result

    def constant(self, scope: str, name: str, value: np.ndarray | np.generic) -> str:
        name = f"{scope}/{name}".lstrip("/").replace("/", ".")
        self.model.graph.initializer.add().CopyFrom(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, scope: str, name: str, shape: Sequence[int], deviation: float, mean: float = 0.0) -> str:
        """Random values; uniform ones, which are drawn several times faster than normal ones."""
        width = deviation * math.sqrt(12)
        values = self._random.random(shape, dtype=np.float32)
        values *= width
        values += mean - width / 2
        return self.constant(scope, name, values)

    def gemm(self, scope: str, x: str, inputs: int, outputs: int, gain: float = 1.0) -> str:
        """A fully connected layer that multiplies the root mean square of `x` by about `gain`."""
        weight = self.weight(scope, "weight", (outputs, inputs), gain / math.sqrt(inputs))
        return self.node(scope, "Gemm", x, weight, self.weight(scope, "bias", (outputs,), 0.02), transB=1)
