"""Einstein summation, as views, reductions and matmuls."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.matmul import grouped_matmul
from ipusim.ops.primitives.operation import operation
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.registry import Node, operator

# NumPy's own limit. Choosing the order of products takes time as the fourth power of their number.
_MAX_OPERANDS = 64
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each axis: a letter, or for an axis of the ellipsis its position from the right."""

    tensor: Tensor
    labels: Sequence[str]

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """A view with one axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        sizes = [math.prod(self.tensor.shape[axis] for axis in group) for group in axes]
        return self.tensor.transpose([axis for group in axes for axis in group]).reshape(sizes)


@operation
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """NumPy's einsum. The pair of operands with the smallest product is multiplied first."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(texts := given.split(",")) != len(operands):
        raise Error(f"the equation {equation!r} has {len(texts)} term(s) for {len(operands)} operand(s)")
    terms = [_Term(x, _labels(text, x.ndim)) for x, text in zip(operands, texts, strict=True)]
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            if size != x.shape[labels.index(label)] or len({size, sizes.get(label, 1)} - {1}) > 1:
                shapes = " and ".join(str(each.shape) for each in operands)
                raise Error(
                    f"shapes {shapes} disagree on the size of {label if label.isalpha() else '...'} in {equation!r}"
                )
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    if not arrow:
        wanted = "..." + "".join(sorted(c for c, count in Counter(given).items() if count == 1 and c.isalpha()))
    stretched = sum(not label.isalpha() for label in sizes) if "..." in wanted else 0
    result = _labels(wanted, len(wanted.replace(".", "")) + stretched)
    if len(set(result)) < len(result) or not set(result) <= sizes.keys():
        raise Error(f"the output of {equation!r} must name letters of the operands, each once")

    def needed(*gone: int) -> set[str]:
        return set(result).union(*(term.labels for number, term in enumerate(terms) if number not in gone))

    def product_size(pair: tuple[int, int]) -> int:
        return math.prod(sizes[label] for label in {*terms[pair[0]].labels, *terms[pair[1]].labels} & needed(*pair))

    if len(terms) > _MAX_OPERANDS:
        raise Error(f"{len(terms):,} operands are past the limit of {_MAX_OPERANDS}")
    terms = [_plain(term) for term in terms]
    terms = [_summed(term, needed(number)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=product_size)
        terms[first] = _product(terms[first], terms[second], needed(first, second), sizes)
        del terms[second]
    return terms[0].grouped(*([label] if label in terms[0].labels else [] for label in result))


def _labels(text: str, rank: int) -> list[str]:
    if not (match := _TERM.fullmatch(text)):
        raise Error(f"{text!r} is not a term of an equation: it takes letters and at most one '...'")
    before, ellipsis, after = match.groups()
    spare = rank - len(before + after)
    if spare < 0 or (spare and not ellipsis):
        raise Error(f"the term {text!r} does not fit an operand with {rank} axes")
    return [*before, *(str(position) for position in range(spare, 0, -1)), *after]


def _plain(term: _Term) -> _Term:
    """Without axes of size 1, which broadcast, and with the diagonal of those that share a label."""
    x = term.tensor.squeeze()
    labels = [label for label, size in zip(term.labels, term.tensor.shape, strict=True) if size != 1]
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        for _ in range(2):
            x = x.move_axis(labels.index(repeated), -1)
            labels.remove(repeated)
        x = x.reshape((*x.shape[:-2], x.shape[-1] ** 2))[..., :: x.shape[-1] + 1]
        labels.append(repeated)
    return _Term(x, labels)


def _summed(term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(reduce(term.tensor, "sum", axes), [c for c in term.labels if c in needed]) if axes else term


def _product(a: _Term, b: _Term, needed: Collection[str], sizes: Mapping[str, int]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = [c for c in a.labels if c not in b.labels], [c for c in b.labels if c not in a.labels]
    left, right = a.grouped(batch, rows, inner), b.grouped(batch, inner, columns)
    product = grouped_matmul(left, right) if inner else map(lambda a, b: a * b, left, right)
    labels = batch + rows + columns
    return _Term(product.reshape([sizes[label] for label in labels]), labels)


@operator("Einsum")
def _einsum(node: Node, *operands: Tensor) -> Tensor:
    return einsum(node["equation"], *operands)
