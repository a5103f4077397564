"""Puts an operator graph on tiles, op by op."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from numpy.typing import DTypeLike

from ipusim.dtypes import bytes_of
from ipusim.eager.graph import Graph
from ipusim.eager.repeats import Structure, Template
from ipusim.eager.room import Occupancy, Room
from ipusim.errors import Error
from ipusim.ir.operators import Op, OperatorGraph, Origin, all_ops
from ipusim.ir.tensor import Axes, Tensor
from ipusim.layout.views import Variable, View
from ipusim.options import Options
from ipusim.support.progress import Progress, silent, track

# A trial takes about as long as emitting the op, so a model of many kinds of product spares those that gain little.
_FEW_PRODUCTS, _TOLERANCE = 8, 0.02
# A weight with fewer bytes than this on each tile is quick to move.
_STILL_BYTES = 1024


class Emitter(Graph):
    """A graph whose ops were built beforehand. It keeps their variables, except where a plan gives other results.

    `rooms` has the bytes that some nodes proved to have free. The ops that repeat theirs get no more.
    """

    def __init__(self, operators: OperatorGraph, options: Options, rooms: Mapping[Origin, int]) -> None:
        super().__init__(**cast("dict[str, Any]", options))
        self.open(self.options, replace(operators, ops=()))
        self.emitted = operators
        for variable in self.loaders if operators.residence.mappings else ():
            if (table := operators.residence.mappings.get(variable.likeness)) is not None:
                self.mappings.fix(variable, table)
        if not options["spread"]:  # A tile adds so many elements in the time that the least exchange takes.
            rates = self.target.exchange
            least_cycles = rates.sync_cycles + rates.latency_cycles + rates.setup_cycles
            self.mappings.few_elements = least_cycles / max(self.target.functions["add"].float32, 1)
        self._occupancy = Occupancy(operators, self.mappings, self.target, self.deployment)
        self._replaced: dict[Variable, View] = {}
        self._structures = {op: Structure.of(op) for op in all_ops(operators.ops)}
        self._left = Counter(each.key for each in self._structures.values())
        ways = {
            (view, side) for op in self._structures if op.primitive.has_plans for side, view in enumerate(op.inputs)
        }
        readers = Counter(variable for view, _ in ways for variable in view.variables)
        self.in_product_order = {v for v, count in readers.items() if count == 1 and v in self.constants}
        self._rooms: dict[Hashable, int] = {}
        for op, (key, _) in self._structures.items() if rooms else ():
            if op.primitive.has_plans and op.origin in rooms:
                self._rooms[key] = min(rooms[op.origin], self._rooms.get(key, rooms[op.origin]))
        self._templates: dict[Hashable, Template] = {}
        code, kinds = self.target.code, len({op.primitive.code for op in self._structures})
        # Before anything is emitted, each distinct op is taken to have two steps, as a product and its sum have.
        steps = 2 * len(self._left) / self.deployment.chips
        self._code_bytes = (
            code.base_bytes + kinds * code.kernel_bytes + steps * (code.vertex_bytes + code.exchange_bytes)
        )
        products = {each.key for op, each in self._structures.items() if op.primitive.has_plans}
        self._tolerance = _TOLERANCE * (len(products) > _FEW_PRODUCTS)
        self._op: Op | None = None
        self._is_float32 = False

    def emit_program(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self._op = op
            self.emit_all([op])
            self._occupancy.after(op, self.current)

    def emit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self._is_float32 = op.is_float32
            try:
                found = self._emit_once(op)
            except Error as error:
                if not op.bodies:
                    error.args = (f"{op.origin.type} node {op.origin.name}: {error}",)
                raise
            if found is not op.outputs:
                pairs = ((old.whole, new) for old, new in zip(op.outputs, found, strict=True) if new != old)
                self._replaced.update({old: new.reshape(old.shape) for old, new in pairs if old})

    def is_read(self, result: Tensor) -> bool:
        """For a result of the op being emitted. Inside a branch or a loop, every result counts as read."""
        op = self._op
        return op is None or bool(op.bodies) or any(self._occupancy.is_read_after(v, op) for v in result.view.variables)

    def current(self, view: View) -> View:
        """A view of the operator graph, in the variables that hold it on the tiles."""
        return view.renamed(self._replaced)

    def _variable(self, shape: Axes, dtype: DTypeLike, name: str | None, *, wide: bool) -> Variable:
        return super()._variable(shape, dtype, name, wide=wide or self._is_float32)

    def _room_for(self, op: Op) -> Room:
        """The ops that another one's emission calls share its room."""
        return self.room

    def _emit_once(self, op: Op) -> tuple[View, ...]:
        key, variables = self._structures[op]
        free_bytes = self.target.tile_memory_bytes - self._code_bytes - self._occupancy.held_bytes
        free_bytes -= sum(variable.chip_bytes for variable in variables if variable.is_offchip) / self.target.tiles
        self.room = Room(
            int(min(free_bytes, self._rooms.get(key, free_bytes))),
            max(self._left[key] / self.deployment.chips, 1),
            self._tolerance,
        )
        self.is_backward, is_last = op.is_backward, self._left[key] == 1
        self._left[key] -= 1
        if not self._replaced.keys().isdisjoint(variables):
            op = replace(op, inputs=tuple(map(self.current, op.inputs)))
            key, variables = Structure.of(op)
        if not self._can_repeat(op, variables):
            return self.emit(op)
        with_layouts = key, tuple((self.mappings.fixed(v), v in self.in_product_order) for v in variables)
        if (template := self._templates.get(with_layouts)) and template.suits(self.room):
            return template.emit(self, op, variables)
        with self.record() as program:
            found = self.emit(op)
        self.add(program)
        if not is_last and self._can_repeat(op, variables):
            self._templates[with_layouts] = Template.of(self, op, variables, program.programs, found)
        return found

    def _can_repeat(self, op: Op, variables: Iterable[Variable]) -> bool:
        """Not if it may be a user's own code, if the user plans it by name, or if a scalar's value is in its code."""
        if op.bodies or not (op.primitive.is_pure or op.overwrites):
            return False
        if op.primitive.has_plans and (self.options["planner"] or forced_split(self.options, op.origin)):
            return False
        return not any(self.mappings.is_in_pieces(v) or (v in self.known and v.size == 1) for v in variables)


def forced_split(options: Options, origin: Origin) -> Mapping[str, int]:
    """Of the patterns that match a product's node, the last decides."""
    return next((split for pattern, split in reversed([*options["splits"].items()]) if origin.has_product(pattern)), {})


def still_split(graph: Graph, weight: Tensor) -> Mapping[str, int]:
    """With its rows in one part, a matmul lays its weight out in blocks that a product of any rows finds in place."""
    is_large = bytes_of(weight.size, weight.view.storage) >= _STILL_BYTES * graph.target.tiles
    is_wanted = graph.emitted and graph.emitted.keeps_weights_still and not graph.mappings.is_mapped(weight.view)
    is_weight = all(v in graph.constants and not v.is_offchip for v in weight.view.variables)
    return {"rows": 1} if is_wanted and is_large and is_weight and weight.ndim == 3 else {}


def emitted(
    operators: OperatorGraph,
    options: Options,
    progress: Progress = silent,
    rooms: Mapping[Origin, int] | None = None,
) -> Graph:
    graph = Emitter(operators, options, rooms or {})
    graph.emit_program(track(operators.ops, "Planning operators", progress))
    graph.is_backward = any(op.is_backward for op in operators.ops)
    graph.outputs = {name: graph.current(view) for name, view in operators.outputs.items()}
    return graph
