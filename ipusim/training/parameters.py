"""Tells a model's parameters from its other constants. ONNX does not mark them, so this goes by how each is used."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.frontend.onnx.coverage import function_key, local_functions
from ipusim.frontend.onnx.hints import hints_of
from ipusim.frontend.onnx.load import Model
from ipusim.frontend.onnx.order import all_nodes, node_inputs, sorted_nodes
from ipusim.frontend.onnx.tensors import read_tensor
from ipusim.ir.tensor import Tensor
from ipusim.support.listing import listed
from ipusim.support.patterns import matches

_ALL = range(8)
# These hand on the elements of their first input (Concat: of any), so what counts is the use of their results.
_CARRIERS = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "FusedConv", "FusedGemm", "FusedMatMul")
_NORMS = ("Batch", "Group", "Instance", "Layer", "RMS")
# By operator, the inputs that are parameters whatever their size, and those that are settings.
_LEARNT: dict[str, Sequence[int]] = {
    **dict.fromkeys(_PRODUCTS, _ALL),
    **{f"{kind}Normalization": (1, 2) for kind in _NORMS},
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2, 3, 7)),
    "PRelu": (1,),
}
_FIXED: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Clip", "Dropout", "GridSample", "Pad", "Pow", "Resize", "RotaryEmbedding", "Upsample"), _ALL[1:]),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), (2,)),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), (1, 2)),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _ALL),
    **dict.fromkeys(("OneHot", "QLinearConv", "QLinearMatMul", "Range", "Trilu"), _ALL),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (5, 6)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulBnb4", "MatMulNBits"), (2, 3)),
    **dict.fromkeys(("MatMulIntegerToFloat", "QAttention"), (3, 4)),
    "DynamicQuantizeLSTM": (5, 6, 8, 10),
    "QGemm": _ALL,
    "Attention": (3,),
    "BatchNormalization": (3, 4),
}
# What PyTorch's users call their buffers: masks, tables of positions, and the statistics of the input.
_TABLE_NAME = re.compile(r"(^|[./_])(mask|(cos|sin)(_cached?)?|pe|inv_freq|mean|std)$")
_MASKED = 1e4


def trainable_names(model: Model, trainable: Iterable[str] | None, frozen: Iterable[str]) -> tuple[str, ...]:
    """Names may be patterns, as in a shell."""
    floats = {tensor.name: tensor for tensor in model.proto.graph.initializer if _holds_floats(tensor)}
    if trainable is None and (declared := hints_of(model.proto).parameters) is not None:
        chosen = floats.keys() & declared
    elif trainable is None:
        uses = _Uses(model.proto, sorted_nodes(model.proto.graph))
        chosen = {name for name, tensor in floats.items() if _is_parameter(tensor, uses, model)}
    else:
        chosen = _matching(trainable, floats)
    chosen -= _matching(frozen, floats)
    if not chosen:
        raise Error("there is no weight to train; name some of the model's float initializers as trainable")
    return tuple(name for name in floats if name in chosen)


def running_statistics(proto: onnx.ModelProto) -> dict[str, str]:
    """The means and variances of BatchNormalization in training mode, each with the output that is its next value.

    A model from PyTorch names its own: all the buffers that its forward pass changes.
    """
    if (hints := hints_of(proto)).parameters is not None:
        return {
            tensor.name: hints.updates[tensor.name]
            for tensor in proto.graph.initializer
            if tensor.name in hints.updates
        }
    initializers = {tensor.name for tensor in proto.graph.initializer if _holds_floats(tensor)}
    norms = (node for node in sorted_nodes(proto.graph) if node.op_type == "BatchNormalization")
    pairs = (pair for node in norms for pair in zip(node.input[3:5], node.output[1:3], strict=False))
    return {name: newer for name, newer in pairs if newer and name in initializers}


def leading_to(proto: onnx.ModelProto, output: str, tensors: Mapping[str, Tensor]) -> set[str]:
    """The values from which floats lead to an output. Unlike ops, nodes show that for empty tensors too."""
    found = {output}
    for node in reversed(sorted_nodes(proto.graph)):
        names = node_inputs(node)
        # With a mask for its second input, a Detach lets some of the gradient pass.
        stops = node.op_type == "Detach" and not any(tensors[name].shape for name in names[1:])
        if not stops and not found.isdisjoint(node.output):
            found.update(name for name in names if name not in tensors or is_float(tensors[name].dtype))
    return found


def _holds_floats(tensor: onnx.TensorProto) -> bool:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return False
    return is_float(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)) and math.prod(tensor.dims) > 0


def _matching(patterns: Iterable[str], floats: dict[str, onnx.TensorProto]) -> set[str]:
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        names = [pattern] if pattern in floats else [name for name in floats if matches(name, pattern)]
        if not names:
            raise Error(f"no float initializer matches {pattern!r}; the model has: {listed(floats, 8)}")
        found.update(names)
    return found


class _Uses:
    """Who reads what in a graph, its subgraphs and the functions that it calls."""

    def __init__(self, proto: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> None:
        self._proto, self._functions = proto, local_functions(proto)
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self.products: set[str] = set()
        for node in all_nodes(nodes):
            self.products.update(node.output if node.op_type in _PRODUCTS else ())
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))

    def of(self, name: str, callers: tuple[object, ...] = ()) -> Iterator[tuple[onnx.NodeProto, int]]:
        """The nodes that compute with a value, and which of their inputs it is."""
        pending, seen = [name], {name, ""}
        while pending:
            for node, position in self._readers[pending.pop()]:
                key = function_key(node)
                if (function := self._functions.get(key)) and key not in callers and position < len(function.input):
                    yield from _Uses(self._proto, function.node).of(function.input[position], (*callers, key))
                elif node.op_type in _CARRIERS and (position == 0 or node.op_type == "Concat"):
                    pending += set(node.output) - seen
                    seen.update(node.output)
                    if node.op_type in ("Concat", "Gather"):
                        yield node, position
                elif node.op_type not in ("CastLike", "Shape", "Size"):
                    yield node, position


def _is_parameter(tensor: onnx.TensorProto, uses: _Uses, model: Model) -> bool:
    found = list(uses.of(tensor.name))
    if not found or any(position in _FIXED.get(node.op_type, ()) for node, position in found):
        return False
    if any(position in _LEARNT.get(node.op_type, ()) for node, position in found):
        return True
    if math.prod(tensor.dims) == 1:
        # Only as the bias of a layer with one output.
        return bool(tensor.dims) and all(n.op_type == "Add" and uses.products & set(n.input) for n, _ in found)
    is_embedding = any(node.op_type == "Gather" for node, _ in found)
    return not _TABLE_NAME.search(tensor.name) and (is_embedding or not _is_mask(tensor, model))


def _is_mask(tensor: onnx.TensorProto, model: Model) -> bool:
    """Whether it has just two values, of which one is 0 and the other 1 or huge."""
    try:
        values = np.unique(np.abs(read_tensor(tensor, model.files).astype(np.float64)))
    except Error:  # An estimate needs no weights, and a step will report what is wrong with them.
        return False
    return bool(len(values) == 2 and values[0] == 0 and (values[1] == 1 or values[1] >= _MASKED))
