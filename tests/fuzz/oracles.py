"""What onnx.reference and onnxruntime make of one operator, and how closely a result must agree with them."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property

import ml_dtypes
import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ipusim.dtypes import compute_type, is_float
from support.no_telemetry import onnxruntime

ORACLES = ("reference", "onnxruntime")
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)

# What these do depends on the type of their inputs, which therefore cannot be widened.
_TYPED = {"BitCast", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_TYPED |= {"QLinearConv", "QLinearMatMul"}
# These give the very same result for the same inputs, so rounding cannot excuse them.
_EXACT = """Abs ArgMax ArgMin BitCast Cast CastLike Ceil CenterCropPad Clip Compress Concat ConcatFromSequence
DepthToSpace Dropout Equal Expand Flatten Floor Gather GatherElements GatherND GlobalMaxPool Greater GreaterOrEqual
Hardmax Identity IsInf IsNaN Less LessOrEqual Max MaxPool MaxUnpool Min Neg OneHot Pad ReduceMax ReduceMin Relu Reshape
ReverseSequence Round Scatter SequenceAt Sign Slice SpaceToDepth Split Squeeze TensorScatter Tile TopK Transpose Trilu
NonZero Range Unique Unsqueeze Where"""
EXACT = set(_EXACT.split())


class NoAnswerError(Exception):
    """The specification does not define the result for these values, or no oracle can compute it."""


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def value_info(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_model(graph, opset):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


@dataclass(eq=False)
class Step:
    """One node, or a few that pass a sequence. `inputs` has the type and shape of each name that they read."""

    nodes: list
    opset: int
    inputs: dict
    #: Says whether the specification defines the result for the inputs' values.
    defined: object
    _runners: dict = field(default_factory=dict)

    @property
    def type(self):
        return self.nodes[-1].op_type

    @property
    def outputs(self):
        return list(self.nodes[-1].output)

    @cached_property
    def output_types(self):
        """Raises if the nodes are not valid at this opset."""
        model = onnx.shape_inference.infer_shapes(
            self._model(lambda _, dtype: dtype), check_type=True, strict_mode=True
        )
        return [helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in model.graph.output]

    def evaluate(self, values, oracle):
        """The outputs, not yet rounded to their types, and the float type that the oracle worked in."""
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            if not self.defined(*(values[name] for name in self.nodes[0].input if name)):
                raise NoAnswerError
            if oracle == "onnxruntime" and self.type == "Einsum" and not all(values[x].size for x in self.inputs):
                raise NoAnswerError  # It divides by zero, which ends the process.
            for width in (F64,) if oracle == "reference" else (F64, F32):
                try:
                    return self._run(values, oracle, width), width
                except Exception:  # noqa: BLE001  Each oracle lacks operators and types, and says so in its own way.
                    continue
        raise NoAnswerError

    def _run(self, values, oracle, width):
        def widen(name, dtype):
            is_typed = self.type in _TYPED or (self.type == "CastLike" and name == self.nodes[0].input[1])
            return width if is_float(dtype) and not is_typed else dtype

        if (oracle, width) not in self._runners:
            self._runners[oracle, width] = None
            self._runners[oracle, width] = _runner(self._model(widen), oracle)
        feeds = {
            name: np.array(values[name], widen(name, dtype), order="C") for name, (dtype, _) in self.inputs.items()
        }
        return [np.asarray(each) for each in self._runners[oracle, width].run(None, feeds)]

    def _model(self, widen):
        inputs = [value_info(name, widen(name, dtype), shape) for name, (dtype, shape) in self.inputs.items()]
        graph = helper.make_graph(self.nodes, "step", inputs, map(helper.make_empty_tensor_value_info, self.outputs))
        # onnxruntime lags behind the newest opsets, in which most operators are unchanged.
        return make_model(
            graph, max(7, *(onnx.defs.get_schema(n.op_type, self.opset).since_version for n in self.nodes))
        )


def _runner(model, oracle):
    if oracle == "reference":
        return ReferenceEvaluator(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def agree(found, wanted, dtype, *, storage=None, slack=0.0):
    """For each element: the same, or within the rounding of `storage` and a few of the type it is computed in."""
    if not is_float(dtype):
        return (found == wanted) | (np.abs(found.astype(F64) - wanted.astype(F64)) < slack)
    storage = storage or dtype
    with np.errstate(all="ignore"):
        found, exact, rounded = found.astype(F64), wanted.astype(F64), wanted.astype(storage).astype(F64)
        relative = epsilon(storage) + 8 * epsilon(compute_type(dtype))
        room = relative * np.abs(np.where(np.isfinite(exact), exact, 0)) + ml_dtypes.finfo(storage).smallest_subnormal
        return (found == rounded) | (np.isnan(found) & np.isnan(rounded)) | (np.abs(found - exact) <= room + slack)
