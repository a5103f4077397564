"""Checks the types of a node's inputs, and admits those that its opset lacks where only one result makes sense."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx.defs import OpSchema

from ipusim.dtypes import BOOL, FLOAT32, INT64, DType, is_float
from ipusim.errors import Error
from ipusim.frontend.onnx.schemas import history
from ipusim.ir.tensor import Tensor
from ipusim.ops.notes import Notes
from ipusim.ops.primitives.map import cast
from ipusim.ops.registry import TensorSequence, Value

Inputs = Sequence[Value | None]

#: These only select, add and multiply, so on integers of any width they need no rule for rounding.
_EXACT = frozenset(
    """
    Conv ConvTranspose MatMul Gemm MaxPool GlobalMaxPool Relu PRelu Sum CumSum CumProd
    ReduceMax ReduceMin ReduceSum ReduceProd ReduceL1 ReduceSumSquare
    """.split()  # noqa: SIM905
)
#: The inputs that are numbers to put among the elements of the first.
_FILLS = {("Clip", "min"), ("Clip", "max"), ("Pad", "constant_value")}
_INDEX_TYPES = {"tensor(int32)", "tensor(int64)"}
_KIND = "Types that the model's opset does not allow run all the same, and integers wrap if they overflow"


def typed_inputs(schema: OpSchema, inputs: Inputs, notes: Notes) -> Inputs:
    """The inputs, converted where the operator needs that. None is one that is left out."""
    if not (fault := _fault(schema, inputs)):
        return inputs
    later = [each for each in history(schema.domain, schema.name) if each.since_version > schema.since_version]
    versions = [schema, *(each for each in later if len(inputs) <= each.max_input)]
    converted = inputs
    if all(_fault(each, inputs) for each in versions):
        converted = [
            cast(x, _converted_type(versions[-1], position, x.dtype, inputs[0])) if isinstance(x, Tensor) else x
            for position, x in enumerate(inputs)
        ]
        if schema.domain or all(_fault(each, converted, is_lenient=True) for each in versions):
            raise Error(fault if schema.domain else _fault(schema, converted, is_lenient=True))
    types = dict.fromkeys(str(x.dtype) for x in inputs if isinstance(x, Tensor))
    notes.add(_KIND, f"{schema.name} of {' and '.join(types)}")
    return converted


def _converted_type(newest: OpSchema, position: int, dtype: DType, first: Value | None) -> DType:
    """No conversion here changes the type of a result."""
    formal = _formal(newest, position)
    if (newest.name, formal.name) in _FILLS and isinstance(first, Tensor) and is_float(first.dtype):
        return first.dtype
    if (newest.name, position) == ("Where", 0) and dtype.kind in "iu":
        return BOOL
    allowed = _allowed(newest, formal)
    if _is_result_type(newest, formal):
        return dtype
    if "tensor(int64)" in allowed and _INDEX_TYPES.issuperset(allowed) and dtype.kind in "iu":
        return INT64 if np.can_cast(dtype, INT64) else dtype
    return FLOAT32 if allowed == ["tensor(float)"] and is_float(dtype) and dtype.itemsize == 2 else dtype


def _fault(schema: OpSchema, inputs: Inputs, *, is_lenient: bool = False) -> str | None:
    bound: dict[str, DType] = {}
    for position, value in enumerate(inputs):
        if value is None:
            continue
        formal, mark = _formal(schema, position), _mark(value)
        is_allowed = any(
            mark in each and (not isinstance(value, Tensor) or "seq" not in each) for each in _allowed(schema, formal)
        )
        if not isinstance(value, Tensor):
            if not is_allowed:
                return f"at this opset its input {formal.name} cannot be a sequence or an empty optional"
        elif not is_allowed and not (is_lenient and _is_plain(schema, formal, value.dtype)):
            return f"at this opset its input {formal.name} cannot be {value.dtype}"
        elif formal.is_homogeneous and (first := bound.setdefault(formal.type_str, value.dtype)) != value.dtype:
            return f"its inputs must have one type, but are {first} and {value.dtype}"
    return None


def _is_plain(schema: OpSchema, formal: OpSchema.FormalParameter, dtype: DType) -> bool:
    """Whether a lowering takes this type as it is, although no opset may have it."""
    is_own = _is_result_type(schema, formal)
    if dtype.kind in "iu":
        return (is_own and schema.name in _EXACT) or formal.name == "sequence_lens"
    takes_floats = "tensor(float)" in _allowed(schema, formal) and (is_own or formal.name == "scales")
    return takes_floats and is_float(dtype) and dtype.itemsize > 1


def _is_result_type(schema: OpSchema, formal: OpSchema.FormalParameter) -> bool:
    return "(" not in formal.type_str and any(each.type_str == formal.type_str for each in schema.outputs)


def _formal(schema: OpSchema, position: int) -> OpSchema.FormalParameter:
    formals = schema.inputs
    return formals[min(position, len(formals) - 1)]


def _allowed(schema: OpSchema, formal: OpSchema.FormalParameter) -> Sequence[str]:
    constraints = (each for each in schema.type_constraints if each.type_param_str == formal.type_str)
    return next((each.allowed_type_strs for each in constraints), [formal.type_str])


def _mark(value: Value) -> str:
    """What the name of a type contains if it takes this value."""
    if isinstance(value, Tensor):
        return f"tensor({onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(value.dtype)).lower()})"
    return "seq(" if isinstance(value, TensorSequence) else "optional("
