"""What the finders of idioms have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ipusim.dtypes import is_float
from ipusim.ir.operators import Op
from ipusim.ir.tensor import Tensor
from ipusim.ir.uses import Uses
from ipusim.layout.views import View
from ipusim.ops.primitives.map import Map
from ipusim.tracing.rewriter import Rewriter

T = TypeVar("T")

#: Gives what takes the place of an op's result.
Build = Callable[[Rewriter], Tensor]

# TensorFlow's LayerNorm ends five maps after its square root.
_MAX_MAPS = 6


@dataclass(frozen=True)
class Idiom:
    #: The type of its row in the profile.
    type: str
    #: In the order in which they run. Those that something else reads stay as well.
    members: Sequence[Op]
    builds: Mapping[Op, Build]
    has_products: bool = False


def call_of(uses: Uses, type: str, last: Op, function: Callable[..., Tensor], *inputs: View) -> Idiom | None:
    """The idiom that ends with `last` and is a function of these values, unless it lies within one node."""
    members = uses.between(inputs, last)
    if all(op.origin == last.origin for op in members):
        return None
    return Idiom(type, members, {last: lambda new: function(*map(new.tensor, inputs))})


def function_of(op: Op | None) -> str | None:
    """The function of a map of floats that is only that, of one input and perhaps of literals behind it."""
    if not op or not isinstance(op.primitive, Map) or len(op.inputs) != 1 or not is_float(op.inputs[0].dtype):
        return None
    first, *rest = op.primitive.formula.instructions
    is_plain = rest and first.function == "input" and all(each.function == "literal" for each in rest[:-1])
    return rest[-1].function if is_plain and rest[-1].arguments == tuple(range(len(rest))) else None


def literal_of(op: Op) -> float:
    """The second operand of the function that `function_of` gives."""
    assert isinstance(op.primitive, Map)
    return op.primitive.formula.instructions[1].number


def upstream(uses: Uses, view: View, maps: int = _MAX_MAPS) -> list[View]:
    """A value, and those that it follows from element by element through so many maps, nearest first."""
    found, level = {view.parts: view}, [view]
    for _ in range(maps):
        ops = (uses.producer(each.whole) for each in level)
        inputs = (x.reshape(view.shape) for op in ops if op and isinstance(op.primitive, Map) for x in op.inputs)
        level = [found.setdefault(x.parts, x) for x in inputs if x.parts not in found]
    return list(found.values())


def longest(uses: Uses, start: Op, match: Callable[[Op], T | None]) -> T | None:
    """The last match among the maps that follow an op. A match that has several readers is not extended."""
    best, op = None, start
    for _ in range(_MAX_MAPS):
        readers = uses.readers(op)
        maps = (each for each in readers if each and isinstance(each.primitive, Map))
        if (best and len(readers) > 1) or not (following := next(maps, None)):
            break
        op = following
        best = match(op) or best
    return best


def first(matches: Iterable[T | None]) -> T | None:
    return next(filter(None, matches), None)
