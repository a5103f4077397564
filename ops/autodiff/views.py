"""Carries a gradient back through a view. This is the one place where broadcasts and repeated indices are summed."""

import functools
import operator
from collections.abc import Collection, Iterator

import numpy as np

from ipusim.dtypes import FLOAT32
from ipusim.ir.tensor import Tensor, concatenate, is_wide
from ipusim.layout.boxes import Boxes
from ipusim.layout.regions import covered
from ipusim.layout.steps import Broadcast, Embed, Reverse, Slice, Step, Take, Transpose
from ipusim.layout.views import Fill, Variable, View
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce

_TERMS_PER_MAP = 16


def through_view(view: View, gradient: Tensor, wanted: Collection[Variable]) -> Iterator[tuple[Variable, Tensor]]:
    """A term of the gradient of each wanted variable behind a view."""
    for part in view.parts:
        if isinstance(part.source, Variable) and part.source in wanted:
            term, steps = gradient, list(part.steps)
            wide = part.source.is_wide and part.source.dtype == FLOAT32
            while steps:
                is_broadcast = isinstance(steps[-1], Broadcast)
                term = _unbroadcast(term, steps, wide=wide) if is_broadcast else _undo(term, steps.pop(), wide=wide)
            yield part.source, term.reshape(part.source.shape)


def _undo(gradient: Tensor, step: Step, *, wide: bool) -> Tensor:
    match step:
        case Transpose():
            return gradient.reshape(step.inverse().shape).transpose(step.inverse().order)
        case Reverse(size, inner):
            return gradient.reshape(-1, size, inner)[:, ::-1]
        case Embed(Slice(size, inner, start, count)):
            return gradient.reshape(-1, size, inner)[:, start : start + count]
        case Take():
            return _untake(gradient.reshape(-1, step.count, step.inner), step, wide=wide)
    assert isinstance(step, Slice)
    spaced = gradient.reshape(-1, step.count, step.inner).dilate(1, step.step)
    return spaced.pad([(0, 0), (step.start, step.size - step.start - spaced.shape[1]), (0, 0)])


def _untake(gradient: Tensor, step: Take, *, wide: bool) -> Tensor:
    """Each position gets the sum of the terms that its indices have. The exchange brings them together.

    Positions with about as many terms are one reduction, with zeros up to a power of two. One term needs none.
    """
    order, zero = np.argsort(step.indices.array, kind="stable"), step.count
    indexed, firsts, counts = np.unique(step.indices.array[order], return_index=True, return_counts=True)
    widths = 1 << np.ceil(np.log2(counts)).astype(np.int64)
    terms = gradient.pad([(0, 0), (0, 1), (0, 0)])
    found, sums = [terms], order[firsts]
    for width in np.unique(widths[widths > 1]):
        own, slots = np.flatnonzero(widths == width)[:, None], np.arange(width)
        chosen = np.where(slots < counts[own], order.take(firsts[own] + slots, mode="clip"), zero)
        sums[own[:, 0]] = sum(each.shape[1] for each in found) + np.arange(len(own))
        found.append(reduce(terms[:, chosen], "sum", 2, wide=wide))
    # Each position without an index gets a zero of its own, so that a gap is one run.
    places = np.arange(step.size)
    places[indexed] = step.size + sums
    return concatenate(found, 1).pad([(0, 0), (step.size, 0), (0, 0)])[:, places]


def _unbroadcast(gradient: Tensor, steps: list[Step], *, wide: bool) -> Tensor:
    """Takes the broadcasts off the end of `steps`, as one reduction."""
    shape, rest = [], gradient.size
    while steps and isinstance(step := steps[-1], Broadcast) and rest % (step.count * step.inner) == 0:
        shape += [rest // (step.count * step.inner), step.count]
        rest = step.inner
        steps.pop()
    return reduce(gradient.reshape([*shape, rest]), "sum", range(1, len(shape), 2), wide=wide)


def total(terms: list[Tensor]) -> Tensor:
    """The sum of a variable's terms. Those of its disjoint slices, as after a Split, only need joining."""
    if len(terms) > 1 and (joined := _joined(terms)):
        return joined
    wide = all(is_wide(term) for term in terms)
    while len(terms) > 1:
        added = map(lambda *each: functools.reduce(operator.add, each), *terms[:_TERMS_PER_MAP], wide=wide)
        terms = [*terms[_TERMS_PER_MAP:], added]
    return terms[0]


def _joined(terms: list[Tensor]) -> Tensor | None:
    first = terms[0]
    parts = [p for term in terms for p in term.view.parts if not isinstance(p.source, Fill) or p.source.value != 0]
    if not all(isinstance(part.source, Variable) and part.steps for part in parts) or not parts:
        return None
    view = View(first.shape, first.dtype, tuple(parts))
    table = view.push(lambda variable: Boxes.whole(variable.shape))
    return Tensor(first.graph, view) if int(table.volumes.sum()) == first.size == covered(table) else None
