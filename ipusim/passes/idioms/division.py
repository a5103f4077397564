"""Division by a constant, which becomes the much cheaper multiplication by its reciprocal."""

import numpy as np

from ipusim.dtypes import compute_type, is_float
from ipusim.ir.operators import Op
from ipusim.ir.uses import Uses
from ipusim.ops.composites.arithmetic import scale
from ipusim.ops.primitives.map import Map
from ipusim.passes.idioms.matching import Idiom, function_of, literal_of

_JUMPING = {"floor", "ceil", "round", "mod", "fmod", "sign"}
_MAX_MAPS = 32


def find_division(uses: Uses, op: Op) -> Idiom | None:
    if op.origin.type != "Div" or function_of(op) != "divide" or _needs_last_bit(uses, op):
        return None
    divisor, smallest = literal_of(op), float(np.finfo(compute_type(op.inputs[0].dtype)).smallest_normal)
    if not smallest < abs(divisor) < 1 / smallest:
        return None
    return Idiom("Scale", [op], {op: lambda new: scale(new.tensor(op.inputs[0]), 1 / divisor)})


def _needs_last_bit(uses: Uses, op: Op) -> bool:
    """Whether the maps that follow round or compare the quotient: 41 times 1 / 41 is just under 1."""
    following = [op]
    for each in following:
        assert isinstance(each.primitive, Map)
        steps = each.primitive.formula.operations
        if len(following) > _MAX_MAPS or any(s.function in _JUMPING or not is_float(s.dtype) for s in steps):
            return True
        readers = uses.readers(each)
        following += [new for new in readers if new and isinstance(new.primitive, Map) and new not in following]
    return False
