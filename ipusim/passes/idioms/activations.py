"""GELU, softmax and its logarithm, written out."""

import math
from functools import partial

from ipusim.dtypes import Shape
from ipusim.ir.operators import Op
from ipusim.ir.uses import Uses
from ipusim.layout.views import View
from ipusim.ops.composites.arithmetic import GELU_CUBIC, gelu
from ipusim.ops.composites.softmax import log_softmax, softmax
from ipusim.ops.primitives.composite import Composite, is_call_of
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import Reduce
from ipusim.passes.idioms.matching import Idiom, call_of, first, function_of, longest, upstream
from ipusim.passes.idioms.polynomials import Algebra, Polynomial, X, is_reduction, spread

_Y = Polynomial.symbol("y")
_GELU_ARGUMENTS = {"erf": X * math.sqrt(0.5), "tanh": (X + X * X * X * GELU_CUBIC) * math.sqrt(2 / math.pi)}


def find_gelu(uses: Uses, op: Op) -> Idiom | None:
    """x (1 + erf(x / √2)) / 2, or its approximation by tanh."""
    if (function := function_of(op)) not in _GELU_ARGUMENTS:
        return None

    def of(x: View) -> Idiom | None:
        algebra = Algebra(uses, x, known={op.outputs[0]: _Y})
        if not algebra.of(op.inputs[0]).is_close(_GELU_ARGUMENTS[function], x.dtype):
            return None
        last = _giving(uses, op, algebra, X * (_Y + 1) * 0.5)
        joined = partial(map, partial(gelu, is_approximate=function == "tanh"))
        return call_of(uses, "Gelu", last, joined, x) if last else None

    return first(of(x) for x in upstream(uses, op.inputs[0]) if x.dtype == op.inputs[0].dtype)


def find_softmax(uses: Uses, op: Op) -> Idiom | None:
    """exp(z) / sum(exp(z)), or z - log(sum(exp(z))), where z may be x - max(x)."""
    if not isinstance(op.primitive, Reduce) or op.primitive.operation != "sum":
        return None
    (terms,), axes = op.inputs, op.primitive.axes
    if not (powers := uses.producer(terms.whole)) or function_of(powers) != "exp":
        return None
    z = powers.inputs[0].reshape(terms.shape)
    x, known = first(_shifted(uses, z, x, axes) for x in upstream(uses, z, 1)) or (z, {})
    for log in uses.readers(op):
        if log and function_of(log) == "log" and log.inputs[0].whole:
            algebra = Algebra(uses, x, known=known | {spread(log.outputs[0], x, axes): _Y})
            if last := _giving(uses, log, algebra, algebra.of(z) - _Y):
                return call_of(uses, "LogSoftmax", last, lambda x: log_softmax(x, axes), x)
    algebra = Algebra(uses, terms, known={spread(op.outputs[0], x, axes): _Y})
    last = _giving(uses, op, algebra, X * Polynomial.symbol("y", -1))
    return call_of(uses, "Softmax", last, lambda x: softmax(x, axes), x) if last else None


def _shifted(uses: Uses, z: View, x: View, axes: Shape) -> tuple[View, dict[View, Polynomial]] | None:
    """`x` and its maximum, if `z` is their difference."""
    top = Polynomial.symbol("top")
    for op in (uses.source(each) for each in upstream(uses, z, 1)):
        if op and is_reduction(op, "max", x, axes) and op.inputs[0].parts == x.parts:
            known = {spread(op.outputs[0], x, axes): top}
            return (x, known) if Algebra(uses, x, known=known).of(z) == X - top else None
    return None


def find_log_of_softmax(uses: Uses, op: Op) -> Idiom | None:
    """In parts, a probability near 1 gets the logarithm 0, and one near 0 gets an infinite one."""
    source = uses.producer(op.inputs[0].whole) if function_of(op) == "log" else None
    if not source or not isinstance(call := source.primitive, Composite) or not is_call_of(source, softmax):
        return None
    return call_of(
        uses, "LogSoftmax", op, lambda x: log_softmax(*call.with_operands([x]), **call.keywords), *source.inputs
    )


def _giving(uses: Uses, start: Op, algebra: Algebra, wanted: Polynomial) -> Op | None:
    """The map after `start` whose result is this polynomial."""

    def match(op: Op) -> Op | None:
        y = op.outputs[0]
        return op if y.dtype == algebra.x.dtype and algebra.of(y).is_close(wanted, y.dtype) else None

    return longest(uses, start, match)
