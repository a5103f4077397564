"""Folds an inference BatchNormalization into the weights of the convolution before it."""

from collections import Counter
from collections.abc import Collection, MutableMapping, Sequence

import onnx

from ipusim import ops
from ipusim.frontend.onnx.order import node_inputs, node_label
from ipusim.graph.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.registry import Value

_DEFAULT_EPSILON = 1e-5


def fold_batch_norms(
    nodes: Sequence[onnx.NodeProto], values: MutableMapping[str, Value | None], outputs: Collection[str]
) -> list[onnx.NodeProto]:
    """Returns the nodes with each such pair as one Conv, whose new weights are added to `values`.

    A pair that is malformed in any way is left for its own lowerings to refuse.
    """
    uses = Counter([*outputs, *(name for node in nodes for name in node_inputs(node))])
    kept = dict(enumerate(nodes))
    convolutions = {node.output[0]: place for place, node in kept.items() if _is(node, "Conv") and node.output}
    for place, norm in enumerate(nodes):
        if not _is(norm, "BatchNormalization") or len(norm.input) != 5 or len(norm.output) != 1:
            continue
        if norm.input[0] in convolutions and uses[norm.input[0]] == 1:
            conv_place = convolutions[norm.input[0]]
            if folded := _folded(nodes[conv_place], norm, values):
                kept[conv_place] = folded
                del kept[place]
    return list(kept.values())


def _is(node: onnx.NodeProto, op_type: str) -> bool:
    return node.op_type == op_type and node.domain in ("", "ai.onnx")


def _folded(
    conv: onnx.NodeProto, norm: onnx.NodeProto, values: MutableMapping[str, Value | None]
) -> onnx.NodeProto | None:
    settings = {"epsilon": _DEFAULT_EPSILON, "momentum": None, "spatial": 1, "training_mode": 0}
    given = settings | {each.name: onnx.helper.get_attribute_value(each) for each in norm.attribute}
    if len(given) > len(settings) or given["training_mode"] or not given["spatial"]:
        return None
    names = [name for name in (*conv.input[1:2], *norm.input[1:], *conv.input[2:]) if name]
    tensors = [
        x for x in map(values.get, names) if isinstance(x, Tensor) and set(x.view.variables) <= x.graph.constants
    ]
    if not 5 <= len(tensors) == len(names) <= 6 or not isinstance(epsilon := given["epsilon"], float):
        return None
    weights, scale, shift, mean, variance, *bias = tensors
    if weights.ndim < 3 or any((x.shape, x.dtype) != (weights.shape[:1], weights.dtype) for x in tensors[1:]):
        return None

    def scaled(x: expr.Expr, scale: expr.Expr, variance: expr.Expr) -> expr.Expr:
        return x * (scale / expr.sqrt(variance + epsilon))

    label = node_label(conv)
    folded = onnx.NodeProto(op_type="Conv", name=label, attribute=conv.attribute, output=norm.output)
    folded.input[:] = [conv.input[0], f"{norm.output[0]}\0weights", f"{norm.output[0]}\0bias"]
    by_filter = [x.reshape(x.shape + (1,) * (weights.ndim - 1)) for x in (scale, variance)]
    with weights.graph.scope(f"{label} weights", "Conv"):
        values[folded.input[1]] = ops.map(scaled, weights, *by_filter)
        values[folded.input[2]] = ops.map(
            lambda scale, variance, shift, mean, *bias: scaled(sum(bias, -mean), scale, variance) + shift,
            *(scale, variance, shift, mean, *bias),
        )
    return folded
