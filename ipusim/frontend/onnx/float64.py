"""A copy of a model that computes in float64, whose results stand for the true values."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ipusim.dtypes import Array
from ipusim.frontend.onnx.external import all_tensors
from ipusim.frontend.onnx.load import Model
from ipusim.frontend.onnx.order import model_nodes
from ipusim.frontend.onnx.tensors import read_tensor
from ipusim.support.host_memory import require_host_memory

# Narrower floats hold quantised values, whose rounding is part of what the model means.
_WIDENED = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16}
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype"}
# The model, and the arrays that an evaluator makes of it, each with 8 bytes for an element.
_BYTES_PER_ELEMENT = 16


def widened(array: Array) -> Array:
    return array.astype(np.float64) if helper.np_dtype_to_tensor_dtype(array.dtype) in _WIDENED else array


def in_float64(model: Model) -> onnx.ModelProto:
    """The copy has its external data inline. The declared types of its values stay as they were."""
    elements = sum(math.prod(tensor.dims) for tensor in all_tensors(model.proto))
    require_host_memory(elements * _BYTES_PER_ELEMENT, "the model in float64")
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for node in model_nodes(proto):
        _widen_attributes(node)
    for tensor in all_tensors(proto):
        tensor.CopyFrom(numpy_helper.from_array(widened(read_tensor(tensor, model.files)), tensor.name))
    return proto


def _widen_attributes(node: onnx.NodeProto) -> None:
    if node.op_type == "ConstantOfShape" and not node.attribute:
        node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1))))
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _WIDENED:
            attribute.i = TensorProto.DOUBLE
        elif node.op_type == "Constant" and attribute.name.startswith("value_float") and not attribute.ref_attr_name:
            value = np.array(helper.get_attribute_value(attribute), np.float64)
            attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(value)))
