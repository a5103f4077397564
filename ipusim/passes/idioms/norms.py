"""RMSNorm and LayerNorm, written out. In parts and in half precision, the square of 256 is infinite."""

import math
from itertools import product

from ipusim.ir.operators import Op
from ipusim.ir.tensor import Tensor
from ipusim.ir.uses import Uses
from ipusim.kernels import expr
from ipusim.layout.views import View
from ipusim.ops.composites.norms import normalize, rms_normalize
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import Reduce, reduce
from ipusim.passes.idioms.matching import Idiom, call_of, first, function_of, literal_of, longest, upstream
from ipusim.passes.idioms.polynomials import Algebra, Polynomial, X, moment, spread


def find_norm(uses: Uses, root: Op) -> Idiom | None:
    """Starts from the square root. Where no norm follows from that, the root of a sum of squares is still joined."""
    if not (sign := _exponent_sign(root)):
        return None
    sums = (uses.producer(each.whole) for each in upstream(uses, root.inputs[0]))
    algebras = [
        Algebra(uses, x, axes, {spread(root.outputs[0], x, axes): Polynomial.symbol("root", sign)})
        for op in sums
        if op and isinstance(op.primitive, Reduce) and (axes := op.primitive.axes) and op.inputs[0].size
        # The farthest first, since a LayerNorm is also the RMSNorm of its centred values.
        for x in reversed(upstream(uses, op.inputs[0], 2)[1:])
        if x.dtype == root.outputs[0].dtype
    ]
    norm = first(_norm(uses, root, algebra) for algebra in algebras)
    return norm or first(_root_of_squares(uses, root, algebra, sign) for algebra in algebras)


def _exponent_sign(op: Op) -> int:
    """1 for a square root, -1 for its reciprocal, and 0 for anything else."""
    if (function := function_of(op)) == "power":
        return {0.5: 1, -0.5: -1}.get(literal_of(op), 0)
    return 1 if function == "sqrt" else 0


def _radicand(root: Op, algebra: Algebra) -> tuple[Polynomial, float]:
    """What is under the root, apart from its epsilon, and that."""
    found = algebra.of(spread(root.inputs[0], algebra.x, algebra.axes))
    return found - found.factor_of(1), found.factor_of(1)


def _norm(uses: Uses, root: Op, algebra: Algebra) -> Idiom | None:
    (square, epsilon), x, axes = _radicand(root, algebra), algebra.x, algebra.axes
    is_centred = square.is_close(moment(2) - moment(1) * moment(1), x.dtype)
    if not is_centred and not square.is_close(moment(2), x.dtype):
        return None
    normalized = (X - moment(1) if is_centred else X) * Polynomial.symbol("root", -1)
    one, zero = (View.full(x.shape, value, x.dtype) for value in (1, 0))

    def joined(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return normalize(x, scale, bias, axes, epsilon)[0] if is_centred else rms_normalize(x, scale, axes, epsilon)

    def match(op: Op) -> Idiom | None:
        found = algebra.of(op.outputs[0])
        views = (each for each in found.symbols if isinstance(each, View))
        others = {each: Polynomial.symbol(each) for each in views if _is_parameter(each, algebra)}
        scales, biases = {one: 1.0} | others, {zero: 0.0} | (others if is_centred else {})
        for scale, bias in product(scales, biases):
            if op.outputs[0].dtype == x.dtype and found.is_close(normalized * scales[scale] + biases[bias], x.dtype):
                kind = "LayerNormalization" if is_centred else "RMSNormalization"
                return call_of(uses, kind, op, joined, x, scale.reshape(x.shape), bias.reshape(x.shape))
        return None

    return longest(uses, root, match)


def _is_parameter(view: View, algebra: Algebra) -> bool:
    """A scale or a bias is repeated, unless there is only one line. A gate or a residual is not."""
    x, line = algebra.x, math.prod(algebra.x.shape[axis] for axis in algebra.axes)
    is_repeated = sum(variable.size for variable in view.variables) < x.size
    return (view.size, view.dtype) == (x.size, x.dtype) and (is_repeated or x.size == line)


def _root_of_squares(uses: Uses, root: Op, algebra: Algebra, sign: int) -> Idiom | None:
    (square, epsilon), x, axes = _radicand(root, algebra), algebra.x, algebra.axes
    if not (factor := square.factor_of(moment(2))) or not square.is_close(moment(2) * factor, x.dtype):
        return None
    weight = factor / math.prod(x.shape[axis] for axis in axes)

    def finish(total: expr.Expr) -> expr.Expr:
        found = expr.sqrt((total if weight == 1 else total * weight) + epsilon)
        return expr.cast(found if sign > 0 else expr.reciprocal(found), x.dtype)

    def joined(x: Tensor) -> Tensor:
        return map(finish, reduce(map(expr.square, x, wide=True), "sum", axes, keepdims=True, wide=True))

    return call_of(uses, "RootOfSquares", root, joined, x)
