"""Folds an inference BatchNormalization into the constant weights of the convolution before it."""

import math
from collections.abc import Sequence

from ipusim.ir.operators import Op, OperatorGraph, all_ops
from ipusim.ir.tensor import Tensor
from ipusim.ir.uses import Uses
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.views import View
from ipusim.ops.composites.arithmetic import add
from ipusim.ops.composites.norms import batch_norm
from ipusim.ops.composites.packed import dequantize
from ipusim.ops.primitives.composite import Composite, is_call_of
from ipusim.ops.primitives.convolution import Convolution
from ipusim.ops.primitives.map import Map, map
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten


def fold_batch_norms(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if not options["fold_batch_norm"] or not any(is_call_of(op, batch_norm) for op in all_ops(graph.ops)):
        return graph
    uses = Uses(graph)

    def rule(new: Rewriter, norm: Op) -> Tensor | None:
        if not is_call_of(norm, batch_norm) or not (last := uses.only_for(norm.inputs[0], norm)):
            return None
        # A Conv node is a convolution and, if it has a bias, a map that adds that.
        has_bias = isinstance(last.primitive, Map) and len(last.inputs) == 2
        conv = uses.only_for(last.inputs[0], last) if has_bias else last
        if not conv or not isinstance(conv.primitive, Convolution) or conv.origin != last.origin:
            return None
        if (source := uses.source(conv.inputs[1])) and is_call_of(source, dequantize):
            return None  # Folded weights would be floats on the tiles.
        return _folded(new, conv, norm, last.inputs[1:] if has_bias else ()) if conv.origin.type == "Conv" else None

    return rewritten(graph, options, rule)


def _folded(new: Rewriter, conv: Op, norm: Op, biases: Sequence[View]) -> Tensor | None:
    assert isinstance(norm.primitive, Composite)
    *_, epsilon = norm.primitive.arguments
    (x, weights), (y, *statistics) = ([new.tensor(view) for view in op.inputs] for op in (conv, norm))
    (batch, groups, filters, *_), channels = conv.outputs[0].shape, math.prod(weights.shape[:2])
    if y.shape[:2] != (batch, channels) or y.ndim < 3 or any(each.size != channels for each in statistics):
        return None
    # A long window is the sum of two convolutions, of which the second is no bias.
    if any(view.whole and view.size > channels for view in biases):
        return None
    vectors = [each.reshape(channels) for each in statistics]
    vectors += [new.tensor(view).reshape(batch, channels, -1)[0, :, 0] for view in biases]
    if not all(new.is_constant(each) and each.dtype == weights.dtype for each in (weights, *vectors)):
        return None

    def scaled(x: Expr, scale: Expr, variance: Expr) -> Expr:
        return x * (scale / expr.sqrt(variance + epsilon))

    def shifted(scale: Expr, shift: Expr, mean: Expr, variance: Expr, *bias: Expr) -> Expr:
        return scaled(sum(bias, -mean), scale, variance) + shift

    scale, variance = (each.reshape(groups, filters, *[1] * (weights.ndim - 2)) for each in (vectors[0], vectors[3]))
    with new.attributed(conv.origin.renamed(" weights", "")):
        weights, bias = map(scaled, weights, scale, variance), map(shifted, *vectors)
    with new.attributed(conv.origin):
        return add(new.apply(conv.primitive, x, weights)[0].reshape(y.shape), bias, axis=1)
