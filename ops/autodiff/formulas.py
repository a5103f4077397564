"""Differentiates the expression of a map."""

import math
from collections.abc import Callable, Sequence

from ipusim.dtypes import is_float
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import Formula

# For each argument of a function: the change of its result, given the change `d` of that argument, the result `y`
# and the arguments. Functions that are missing are flat.
_RULES: dict[str, tuple[Callable[..., Expr], ...]] = {
    "cast": (lambda d, y, x: d,),
    "add": (lambda d, y, a, b: d, lambda d, y, a, b: d),
    "subtract": (lambda d, y, a, b: d, lambda d, y, a, b: -d),
    "multiply": (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a),
    "divide": (lambda d, y, a, b: d / b, lambda d, y, a, b: -d * y / b),
    "mod": (lambda d, y, a, b: d, lambda d, y, a, b: d * expr.rint((y - a) / b)),
    "fmod": (lambda d, y, a, b: d, lambda d, y, a, b: d * expr.rint((y - a) / b)),
    "negative": (lambda d, y, x: -d,),
    "square": (lambda d, y, x: d * 2 * x,),
    "abs": (lambda d, y, x: d * expr.sign(x),),
    "reciprocal": (lambda d, y, x: -d * y * y,),
    "sqrt": (lambda d, y, x: d / (2 * y),),
    "power": (
        lambda d, y, a, b: expr.where(b == 0, 0, d * b * a ** (b - 1)),
        lambda d, y, a, b: expr.where(a == 0, 0, d * y * expr.log(a)),
    ),
    "exp": (lambda d, y, x: d * y,),
    "expm1": (lambda d, y, x: d * expr.exp(x),),
    "log": (lambda d, y, x: d / x,),
    "log1p": (lambda d, y, x: d / (1 + x),),
    "tanh": (lambda d, y, x: d * (1 - y * y),),
    "sigmoid": (lambda d, y, x: d * y * (1 - y),),
    "erf": (lambda d, y, x: d * (2 / math.sqrt(math.pi)) * expr.exp(-x * x),),
    "erfc": (lambda d, y, x: d * (-2 / math.sqrt(math.pi)) * expr.exp(-x * x),),
    "normal_cdf": (lambda d, y, x: d * (1 / math.sqrt(2 * math.pi)) * expr.exp(-0.5 * x * x),),
    "softplus": (lambda d, y, x: d * expr.sigmoid(x),),
    "sin": (lambda d, y, x: d * expr.cos(x),),
    "cos": (lambda d, y, x: -d * expr.sin(x),),
    "tan": (lambda d, y, x: d * (1 + y * y),),
    "asin": (lambda d, y, x: d / expr.sqrt(1 - x * x),),
    "acos": (lambda d, y, x: -d / expr.sqrt(1 - x * x),),
    "atan": (lambda d, y, x: d / (1 + x * x),),
    "sinh": (lambda d, y, x: d * expr.cosh(x),),
    "cosh": (lambda d, y, x: d * expr.sinh(x),),
    "asinh": (lambda d, y, x: d / expr.sqrt(x * x + 1),),
    "acosh": (lambda d, y, x: d / expr.sqrt(x * x - 1),),
    "atanh": (lambda d, y, x: d / (1 - x * x),),
}


def change_of(formula: Formula, inputs: Sequence[Expr], position: int, change: Expr) -> Expr | None:
    """The change of a formula's result for a change of one input, or None if there is none.

    For one element this is also the input's gradient, given the result's. Working forwards lets a selection pick
    between two changes, where working backwards would multiply the other branch's infinity by zero.
    """
    values = formula.expressions(inputs)
    changes: list[Expr | None] = []
    for step, y in zip(formula.instructions, values, strict=True):
        arguments, moved = [values[n] for n in step.arguments], [changes[n] for n in step.arguments]
        if step.function == "input":
            changes.append(change if step.payload == position else None)
        elif not is_float(step.dtype) or all(d is None for d in moved):
            changes.append(None)
        elif step.function in ("where", "maximum", "minimum"):
            # A tie goes to the second argument, so Relu's gradient at 0 is 0.
            *_, a, b = arguments
            first = arguments[0] if step.function == "where" else a > b if step.function == "maximum" else a < b
            changes.append(expr.where(first, *(0.0 if d is None else d for d in moved[-2:])))
        else:
            rules = zip(_RULES.get(step.function, ()), moved, strict=False)
            terms = [rule(d, y, *arguments) for rule, d in rules if d is not None]
            changes.append(sum(terms[1:], terms[0]) if terms else None)
    return changes[-1]
