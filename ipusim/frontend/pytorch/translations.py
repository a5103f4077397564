"""The operators that the exporter writes otherwise than PyTorch computes them, mostly since it serves inference."""

import math
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch
from onnx.defs import OpSchema
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

#: The first whose convolutions take bfloat16.
OPSET = 22
_DOMAIN = "ipusim"

op, aten = onnxscript.opset22, torch.ops.aten
_FLOATS = [f"tensor({name})" for name in ("float16", "bfloat16", "float", "double")]


def _own_operator(name: str, inputs: dict[str, str], outputs: int, *attributes: str) -> Any:
    schema = OpSchema(
        name,
        _DOMAIN,
        1,
        inputs=[OpSchema.FormalParameter(each, kind) for each, kind in inputs.items()],
        outputs=[OpSchema.FormalParameter(f"y{number}", "T") for number in range(outputs)],
        type_constraints=[("T", _FLOATS, ""), ("U", _FLOATS, ""), ("B", ["tensor(bool)"], "")],
        attributes=[OpSchema.Attribute(each, OpSchema.AttrType.FLOAT) for each in attributes],
    )
    return onnxscript.values.Op(onnxscript.values.Opset(_DOMAIN, 1), name, schema)


_DETACH = _own_operator("Detach", {"x": "T", "where": "B"}, 1)
_BATCH_NORM = _own_operator(
    "BatchNormalization", {"x": "T", "scale": "U", "bias": "U", "mean": "U", "variance": "U"}, 3, "epsilon", "momentum"
)
# For other runtimes, which take no gradients and keep no statistics. ipusim has lowerings in their places.
_DEFINITIONS = {
    "Detach": "(x, where) => (y) { y = Identity(x) }",
    # In training mode, onnxruntime's own overwrites its statistics, and with them any weights that equal those.
    "BatchNormalization": """<epsilon, momentum> (x, scale, bias, mean, variance) => (y, new_mean, new_variance) {
        shape = Constant <value_ints = [0, 0, -1]> ()
        axes = Constant <value_ints = [0, 2]> ()
        flat = Reshape(x, shape)
        centre = ReduceMean(flat, axes)
        centred = Sub(flat, centre)
        squares = Mul(centred, centred)
        new_mean = Squeeze(centre, axes)
        new_variance = ReduceMean <keepdims = 0> (squares, axes)
        y = BatchNormalization <epsilon: float = @epsilon> (x, scale, bias, new_mean, new_variance)
    }""",
}


def _detach(x: Any) -> Any:
    return _DETACH(x, True) if x.dtype.is_floating_point() else op.Identity(x)


def _embedding(weight: Any, indices: Any, padding_idx: int = -1, by_freq: bool = False, sparse: bool = False) -> Any:
    rows = op.Gather(weight, indices)
    return rows if padding_idx < 0 else _DETACH(rows, op.Unsqueeze(op.Equal(indices, padding_idx), [-1]))


def _squeeze(x: Any, axes: int | Sequence[int]) -> Any:
    """PyTorch leaves an axis that is not 1 alone, and ONNX refuses it."""
    ones = [axis for axis in ([axes] if isinstance(axes, int) else axes) if len(x.shape) and x.shape[axis] == 1]
    return op.Squeeze(x, ones) if ones else op.Identity(x)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query whose keys are all masked gives zeros in PyTorch, and NaN or the values' mean in the exporter."""
    settings = dropout_p, is_causal, scale, enable_gqa
    if attn_mask is None:
        return aten_scaled_dot_product_attention(query, key, value, None, *settings)
    has_keys = op.ReduceMax(attn_mask, [-1])
    if attn_mask.dtype != ir.DataType.BOOL:
        has_keys = op.Not(op.Equal(has_keys, op.CastLike(-math.inf, attn_mask)))
        attn_mask = op.Where(has_keys, attn_mask, op.CastLike(0.0, attn_mask))
    result = aten_scaled_dot_product_attention(query, key, value, attn_mask, *settings)
    return op.Where(has_keys, result, op.CastLike(0.0, query))


def _log_sigmoid(x: Any) -> Any:
    """The exporter takes the logarithm of a sigmoid, which is 0 far below zero."""
    return op.Neg(op.Softplus(op.Neg(x)))


def _log_add_exp(a: Any, b: Any) -> Any:
    """The exporter's exponentials overflow."""
    is_first = op.Greater(a, b)
    high, low = op.Where(is_first, a, b), op.Where(is_first, b, a)
    return op.Add(high, op.Softplus(op.Where(op.IsInf(high), op.CastLike(0.0, a), op.Sub(low, high))))


def _channels(x: Any, value: float, like: Any) -> Any:
    return op.Expand(op.CastLike(value, like), op.Shape(x, start=1, end=2))


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: bool, momentum: float, eps: float) -> Any:
    """In training mode, which the exporter would leave if nothing read the statistics."""
    weight = _channels(x, 1.0, mean) if weight is None else weight
    bias = _channels(x, 0.0, mean) if bias is None else bias
    y, mean, variance = _BATCH_NORM(x, weight, bias, mean, variance, epsilon=eps, momentum=1 - momentum)
    # The two in the middle are for PyTorch's backward pass, and nothing reads them.
    return y, op.Identity(mean), op.Identity(variance), mean, variance


def _batch_norm_without_statistics(x: Any, weight: Any, bias: Any, _: bool, momentum: float, eps: float) -> Any:
    like = x if weight is None else weight
    return _batch_norm(x, weight, bias, _channels(x, 0.0, like), _channels(x, 1.0, like), True, momentum, eps)[:3]


TRANSLATIONS = {
    aten.detach.default: _detach,
    aten.embedding.default: _embedding,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: _log_add_exp,
    aten.scaled_dot_product_attention.default: _attention,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: _batch_norm_without_statistics,
}


def finish_translations(model: ir.Model) -> None:
    """Defines the operators that are ipusim's own, and switches on attention's dropout, which would drop nothing."""
    model.opset_imports.pop(_DOMAIN, None)
    for name in sorted({node.op_type for node in model.graph.all_nodes() if node.domain == _DOMAIN}):
        text = f'<domain: "{_DOMAIN}", opset_import: ["": {OPSET}]> {name} {_DEFINITIONS[name]}'
        function = ir.from_proto(onnx.parser.parse_function(text))
        model.functions[function.identifier()], model.opset_imports[_DOMAIN] = function, 1
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Dropout" and len(node.inputs) == 2:
            node.prepend(training := ir.node("Constant", [], {"value": ir.tensor(True)}))
            training.metadata_props.update(node.metadata_props)
            node.resize_inputs(3)
            node.replace_input_with(2, training.outputs[0])
