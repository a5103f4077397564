"""Repeated layers. An op that equals an earlier one in its structure and its operands' layouts is not planned again.

It gets the compute sets of the first, on its own variables, and its weights are laid out alike.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ipusim.eager.compute_set import ComputeSet
from ipusim.eager.graph import Graph
from ipusim.eager.programs import Execute, Program
from ipusim.eager.room import Room
from ipusim.ir.operators import Op, Origin
from ipusim.layout.boxes import Boxes
from ipusim.layout.views import Variable, View, structure


class Structure(NamedTuple):
    #: Equal for ops that differ only in their variables.
    key: Hashable
    variables: list[Variable]

    @staticmethod
    def of(op: Op) -> "Structure":
        views, variables = structure((*op.inputs, *op.outputs))
        return Structure((op.primitive, views, op.is_float32), variables)


@dataclass(frozen=True)
class Template:
    """How an op was emitted."""

    variables: list[Variable]
    origin: Origin
    room: Room
    compute_sets: list[ComputeSet]
    #: What took the place of its outputs, if anything did.
    results: tuple[View, ...] | None
    #: The variables that it added, such as partials.
    temporaries: list[Variable]
    #: The mappings that its variables had afterwards.
    mappings: dict[Variable, Boxes]

    @staticmethod
    def of(
        graph: Graph, op: Op, variables: list[Variable], programs: Iterable[Program], results: tuple[View, ...]
    ) -> "Template":
        compute_sets = [each.compute_set for each in programs if isinstance(each, Execute)]
        written = dict.fromkeys(variable for each in compute_sets for variable in each.written())
        temporaries = [variable for variable in written if variable not in variables]
        mappings = {v: table for v in (*variables, *temporaries) if (table := graph.mappings.fixed(v)) is not None}
        others = None if results is op.outputs else results
        return Template(variables, op.origin, graph.room, compute_sets, others, temporaries, mappings)

    def suits(self, room: Room) -> bool:
        return self.room.suits is None or self.room.suits(room)

    def emit(self, graph: Graph, op: Op, variables: list[Variable]) -> tuple[View, ...]:
        names = dict(zip(self.variables, variables, strict=True))
        # A temporary is called after the op or after an operand, and may have a word behind that.
        words = {old.name: new.name for old, new in names.items()} | {self.origin.name: op.origin.name}
        for old in self.temporaries:
            stem, _, last = old.name.rpartition(" ")
            name = words.get(old.name) or f"{words.get(stem, stem)} {last}"
            names[old] = Variable(graph.next_number(), name, old.shape, old.dtype, old.storage, old.is_wide)
        for old, table in self.mappings.items():
            graph.mappings.fix(names[old], table)
        graph.add(*(Execute(each.again(names, op.origin)) for each in self.compute_sets))
        return op.outputs if self.results is None else tuple(view.swapped(names) for view in self.results)
