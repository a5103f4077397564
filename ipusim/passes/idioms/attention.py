"""Attention, written out. As in ONNX's operator, the queries are scaled and not the scores, which may overflow."""

from functools import partial

from ipusim.ir.operators import Op
from ipusim.ir.tensor import Tensor
from ipusim.ir.uses import Uses
from ipusim.ops.composites.arithmetic import scale
from ipusim.ops.composites.softmax import softmax
from ipusim.ops.primitives.composite import Composite, is_call_of
from ipusim.ops.primitives.map import Map
from ipusim.ops.primitives.matmul import MatMul
from ipusim.passes.idioms.matching import Build, Idiom, upstream
from ipusim.passes.idioms.polynomials import Algebra, X
from ipusim.tracing.rewriter import Rewriter


def find_attention(uses: Uses, last: Op) -> Idiom | None:
    """A product of two activations, a softmax and another product, with any maps between them."""
    if not isinstance(last.primitive, MatMul):
        return None
    weights = next((op for op in _before(uses, last) if is_call_of(op, softmax)), None)
    scores = weights and next((op for op in _before(uses, weights) if isinstance(op.primitive, MatMul)), None)
    if not scores or scores.origin == last.origin or any(map(uses.is_weight, scores.inputs)):
        return None
    members = [scores, *uses.between(scores.outputs, last)]
    if not all(isinstance(op.primitive, Map | MatMul) or is_call_of(op, softmax) for op in members):
        return None
    builds: dict[Op, Build] = {op: partial(_again, op) for op in members}
    scaling = members[1]  # The first op that reads the scores, which may be a multiplication by a constant.
    scaled = Algebra(uses, scores.outputs[0]).of(scaling.outputs[0])
    factor = scaled.factor_of(X)
    if scaled == X * factor and 0 < abs(factor) < 1 and uses.only_for(scaling.inputs[0], scaling):
        builds[scores] = partial(_scaled_product, scores, factor)
        builds[scaling] = lambda new: new.tensor(scores.outputs[0])
    return Idiom("Attention", members, builds, has_products=True)


def _before(uses: Uses, op: Op) -> list[Op]:
    """The ops that an op's first input follows from through maps."""
    return [found for view in upstream(uses, op.inputs[0]) if (found := uses.producer(view.whole))]


def _again(op: Op, new: Rewriter) -> Tensor:
    inputs = [new.tensor(view) for view in op.inputs]
    if isinstance(op.primitive, Composite):
        return softmax(*op.primitive.with_operands(inputs), **op.primitive.keywords)
    return new.apply(op.primitive, *inputs)[0]


def _scaled_product(op: Op, factor: float, new: Rewriter) -> Tensor:
    queries, keys = (new.tensor(view) for view in op.inputs)
    return new.apply(op.primitive, scale(queries, factor), keys)[0]
