"""Work that a group of chips does together. Each tile exchanges with the same tile of the other chips.

A collective's vertices are written for any one chip, and `of_member` gives the maps that a certain one runs. Their
input, or else their output, has a first axis with a share for each chip.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ipusim.dtypes import DType
from ipusim.jit.routines import Recorder
from ipusim.kernels import expr
from ipusim.kernels.elementwise import Map, copy_vertices
from ipusim.kernels.formula import Formula
from ipusim.kernels.vertices import Cycles, Kernel, Slab, Vertices, Work
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import one_piece
from ipusim.layout.shares import Group
from ipusim.layout.views import View
from ipusim.targets import Target

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "product": operator.mul,
    "max": expr.maximum,
    "min": expr.minimum,
    "and": operator.and_,
    "or": operator.or_,
}


@dataclass(frozen=True)
class Collective(Kernel):
    kind: Literal["reduce-scatter", "all-gather"]
    group: Group
    members: int
    operation: str = "sum"
    #: Whether a chip's share is instead a piece of every tile's shard, of an input and an output of one shape.
    is_in_pieces: bool = False

    def of_member(self, member: int, vertices: Sequence[Vertices]) -> Iterator[Vertices]:
        """`vertices` are the same ones on each chip's variables."""
        own = vertices[member]
        inputs, (out,) = [each.inputs[0] for each in vertices], own.outputs
        in_pieces = self.is_in_pieces
        if self.kind == "reduce-scatter":
            kernel = combining(self.operation, out.dtype, self.members)
            terms = inputs if in_pieces else [_share(each, member) for each in inputs]
            yield Vertices(kernel, own.shape, self.boxes_of(member, own.boxes), tuple(terms), (out,))
            return
        for other, source in enumerate(inputs):
            if other != member or not in_pieces:
                yield copy_vertices(source, out if in_pieces else _share(out, other), self.boxes_of(other, own.boxes))

    def boxes_of(self, member: int, boxes: Boxes) -> Boxes:
        """Those of a member's share. The first member's are the largest, and the last one's the smallest."""
        return one_piece(boxes, member, self.members) if self.is_in_pieces else boxes

    def record(self, recorder: Recorder, slab: Slab) -> None:
        raise AssertionError("a run has each member's own vertices")

    def cycles(self, target: Target, work: Work) -> Cycles:
        """Of the first member. What the others send to an all-gather lands in place."""
        terms = self.members if self.kind == "reduce-scatter" else 1
        (storage,), elements = work.input_types, self.boxes_of(0, work.boxes).count(target.tiles)
        kernel, has_work = combining(self.operation, storage, terms), terms > 1 or not self.is_in_pieces
        return kernel.cycles_for(target, (storage,) * terms, work.output_types[0], elements * has_work)

    def flops(self, work: Work) -> int:
        if self.kind == "all-gather":
            return 0
        elements = work.boxes.size // (self.members if self.is_in_pieces else 1)
        return combining(self.operation, work.input_types[0], self.members).formula.flops * elements


def in_pieces(group: Group, members: int, operation: str) -> tuple[Collective, Collective]:
    """The two halves of an all-reduce that leaves each element on its tile."""
    first = Collective("reduce-scatter", group, members, operation, is_in_pieces=True)
    return first, replace(first, kind="all-gather")


def _share(view: View, member: int) -> View:
    return view.slice(0, range(member, member + 1)).reshape(view.shape[1:])


@functools.lru_cache
def combining(operation: str, dtype: DType, terms: int) -> Map:
    return Map(Formula.trace(lambda *each: functools.reduce(OPERATIONS[operation], each), *[dtype] * terms))
