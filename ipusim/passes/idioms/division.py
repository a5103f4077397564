"""Division by a constant, which becomes the much cheaper multiplication by its reciprocal."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import numpy as np

from ipusim.dtypes import compute_type, is_float
from ipusim.ir.operators import Op, all_ops
from ipusim.ir.uses import Uses
from ipusim.kernels.formula import Instruction
from ipusim.layout.memo import memo
from ipusim.layout.views import Variable
from ipusim.ops.composites.arithmetic import scale
from ipusim.ops.primitives.bit_cast import BitCast
from ipusim.ops.primitives.map import Map
from ipusim.passes.idioms.matching import Idiom, function_of, literal_of
from ipusim.tracing.opaque import Opaque

_JUMPING = {"floor", "ceil", "round", "mod", "fmod", "sign"}
# The results of these are inexact anyway, so no rounding behind them can count on a quotient's last bit.
_BLURRING = {"exp", "erf", "tanh", "sigmoid", "log", "sin", "cos"}


def find_division(uses: Uses, op: Op) -> Idiom | None:
    if op.origin.type != "Div" or function_of(op) != "divide":
        return None
    divisor, smallest = literal_of(op), float(np.finfo(compute_type(op.inputs[0].dtype)).smallest_normal)
    if not smallest < abs(divisor) < 1 / smallest:
        return None
    is_exact = abs(math.frexp(divisor)[0]) == 0.5
    if not is_exact and not _needing_last_bit(uses).isdisjoint(op.writes):
        return None
    return Idiom("Scale", [op], {op: lambda new: scale(new.tensor(op.inputs[0]), 1 / divisor)})


@partial(memo, size=1)
def _needing_last_bit(uses: Uses) -> set[Variable]:
    """The values that are rounded or compared, at once or later: 41 times 1 / 41 is just under 1."""
    ops = [op for op in all_ops(uses.graph.ops) if not op.bodies]
    sources: dict[Variable, list[Variable]] = defaultdict(list)
    for op in ops:
        for variable in op.writes if _BLURRING.isdisjoint(step.function for step in _steps(op)) else ():
            sources[variable] += op.reads
    pending = [variable for op in ops if _jumps(op) for variable in op.reads]
    found = set(pending)
    while pending:
        new = set(sources[pending.pop()]) - found
        found |= new
        pending += new
    return {variable for variable in found if is_float(variable.dtype)}


def _steps(op: Op) -> Iterable[Instruction]:
    return op.primitive.formula.operations if isinstance(op.primitive, Map) else ()


def _jumps(op: Op) -> bool:
    """A user's own vertices may do anything."""
    is_rounding = any(step.function in _JUMPING or not is_float(step.dtype) for step in _steps(op))
    return is_rounding or isinstance(op.primitive, BitCast | Opaque)
