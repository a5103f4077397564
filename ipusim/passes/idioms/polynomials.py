"""Reads maps as polynomials, so that an idiom is recognised in whatever order its factors and terms are written."""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import ml_dtypes

from ipusim.dtypes import DType, Shape, is_float
from ipusim.ir.operators import Op
from ipusim.ir.uses import Uses
from ipusim.layout.views import View
from ipusim.ops.primitives.map import Map
from ipusim.ops.primitives.reduce import Reduce

#: Symbols with their exponents.
Monomial = frozenset[tuple[Hashable, int]]

# No idiom is longer than this, and without limits a long chain of maps would take exponential time.
_MAX_DEPTH = _MAX_TERMS = 12
# A model's constants are rounded, and some are products of two.
_ROUNDINGS = 4


@dataclass(frozen=True)
class Polynomial:
    terms: Mapping[Monomial, float]

    @staticmethod
    def of(value: Polynomial | float) -> Polynomial:
        return value if isinstance(value, Polynomial) else Polynomial({frozenset(): value} if value else {})

    @staticmethod
    def symbol(name: Hashable, exponent: int = 1) -> Polynomial:
        return Polynomial({frozenset({(name, exponent)}): 1.0})

    def __add__(self, other: Polynomial | float) -> Polynomial:
        terms = defaultdict(float, self.terms)
        for monomial, factor in Polynomial.of(other).terms.items():
            terms[monomial] += factor
        return Polynomial(terms)

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return self + other * -1

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        terms: dict[Monomial, float] = defaultdict(float)
        for these, a in self.terms.items():
            for those, b in Polynomial.of(other).terms.items():
                exponents = Counter(dict(these))
                exponents.update(dict(those))
                terms[frozenset(exponents.items())] += a * b
        return Polynomial(terms)

    def inverse(self) -> Polynomial | None:
        """Only a single term has one."""
        if len(self.terms) != 1 or not all(self.terms.values()):
            return None
        ((monomial, factor),) = self.terms.items()
        return Polynomial({frozenset((name, -exponent) for name, exponent in monomial): 1 / factor})

    @property
    def symbols(self) -> set[Hashable]:
        return {name for monomial in self.terms for name, _ in monomial}

    def factor_of(self, term: Polynomial | float) -> float:
        """The coefficient of a single term."""
        (monomial,) = Polynomial.of(term).terms
        return self.terms.get(monomial, 0.0)

    def is_close(self, other: Polynomial, dtype: DType) -> bool:
        tolerance = _ROUNDINGS * float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]
        return all(
            math.isclose(self.terms.get(each, 0), other.terms.get(each, 0), rel_tol=tolerance)
            for each in {*self.terms, *other.terms}
        )


_ARITHMETIC: dict[str, Callable[..., Polynomial | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: (inverse := b.inverse()) and a * inverse,
    "reciprocal": Polynomial.inverse,
    "negative": lambda a: a * -1,
    "square": lambda a: a * a,
    "cast": lambda a: a,
}

X = Polynomial.symbol("x")


def moment(power: int) -> Polynomial:
    """The mean of a power of x."""
    return Polynomial.symbol(power)


class Algebra:
    """Gives the values that follow from `x` as polynomials in `X`, and in its moments along `axes`.

    `known` gives some other values. One that is no such polynomial is a symbol of its own: its view.
    """

    def __init__(self, uses: Uses, x: View, axes: Shape = (), known: Mapping[View, Polynomial] | None = None) -> None:
        self._uses, self.x, self.axes = uses, x, axes
        self._found = {view.parts: value for view, value in {x: X, **(known or {})}.items()}
        self._newest = max((variable.index for variable in x.variables), default=math.inf)

    def of(self, view: View, depth: int = 0) -> Polynomial:
        if view.parts not in self._found:
            found = self._expanded(view, depth + 1) if depth < _MAX_DEPTH else None
            is_related = found and not all(isinstance(name, View) for name in found.symbols)
            self._found[view.parts] = found if found and is_related else Polynomial.symbol(view)
        return self._found[view.parts]

    def _expanded(self, view: View, depth: int) -> Polynomial | None:
        op = self._uses.source(view)
        if not op or view.variables[0].index <= self._newest:
            return None
        if isinstance(op.primitive, Map):
            return self._of_map(op.primitive, operands(op, view), depth)
        if is_reduction(op, "sum", self.x, self.axes) and view.parts == spread(op.outputs[0], self.x, self.axes).parts:
            return self._sum(self.of(op.inputs[0], depth))
        return None

    def _of_map(self, primitive: Map, inputs: list[View], depth: int) -> Polynomial | None:
        values: list[Polynomial] = []
        steps = primitive.formula.instructions
        for step in steps:
            function, dtype, arguments, payload = step
            # A Cast node rounds on purpose. The cast that ends a mean does not.
            if not is_float(dtype) or (function == "cast" and steps[arguments[0]].function == "input"):
                return None
            if isinstance(payload, bytes):
                values.append(Polynomial.of(step.number))
            elif function == "input":
                values.append(self.of(inputs[payload], depth))
            elif function not in _ARITHMETIC:
                return None
            elif (found := _ARITHMETIC[function](*(values[n] for n in arguments))) and len(found.terms) <= _MAX_TERMS:
                values.append(found)
            else:
                return None
        return values[-1]

    def _sum(self, summed: Polynomial) -> Polynomial | None:
        if not all(name == "x" or isinstance(name, int) for name in summed.symbols):
            return None
        total, count = Polynomial.of(0), math.prod(self.x.shape[axis] for axis in self.axes)
        for monomial, factor in summed.terms.items():
            power = dict(monomial).get("x")
            rest = Polynomial({monomial - {("x", power)}: factor * count})
            total += rest if power is None else rest * moment(power)
        return total


def operands(op: Op, view: View) -> list[View]:
    """A map's inputs, seen as `view` sees its result."""
    return [view.substitute(lambda _, x=x: x) for x in op.inputs]  # type: ignore[misc]


def is_reduction(op: Op, operation: str, x: View, axes: Shape) -> bool:
    """Whether it reduces something of the shape of `x` along these axes."""
    found = op.primitive
    return isinstance(found, Reduce) and (found.operation, found.axes, op.inputs[0].shape) == (operation, axes, x.shape)


def spread(reduced: View, x: View, axes: Shape) -> View:
    """A value for each line along these axes of `x`, repeated along them."""
    return reduced.reshape(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))).broadcast(x.shape)
