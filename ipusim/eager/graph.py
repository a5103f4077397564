"""The eager graph: a builder that puts each op on the tiles of one target as it is appended."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ipusim.deployment import Deployment
from ipusim.dtypes import Array
from ipusim.eager.compute_set import ComputeSet
from ipusim.eager.flatten import flatten
from ipusim.eager.programs import Execute, Program, Sequence
from ipusim.eager.room import Room
from ipusim.errors import Error
from ipusim.graph.mappings import Mappings
from ipusim.graph.tile_graph import TileGraph
from ipusim.ir.builder import Builder, is_small
from ipusim.ir.operators import Loader, Op, OperatorGraph, Origin
from ipusim.ir.precision import half_scalar, storage_of
from ipusim.ir.tensor import Axes, Tensor, integers
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import blocked, ceil_div, from_owners
from ipusim.layout.views import Variable, View
from ipusim.options import GraphOptions, all_options, check_offchip, chip_of, target_of
from ipusim.targets.target import Target

_KEPT_BACK = 0.4


class Graph(Builder):
    """A computation on tiles. `ipusim.ops` adds to its program, and a `Session` runs it.

    Its keywords are the options that a session takes for a model. A graph is written for the tiles of one chip;
    `ipus`, `pins` and `recompute` tell the scheduler how to spread it over several.
    """

    def __init__(self, target: str | os.PathLike[str] | Target = "gc200", **options: Unpack[GraphOptions]) -> None:
        super().__init__(all_options({**options, "target": target}, is_tile_graph=True))
        self.mappings = Mappings(self.target, spread=self.options["spread"])
        self.program = self._current = Sequence()
        #: The operator graph that was emitted here, if one was.
        self.emitted: OperatorGraph | None = None
        #: The nodes whose matmuls and convolutions were planned. A repeated layer's are not.
        self.products: dict[str, Origin] = {}
        #: The constants that all products read in one way, so that they are loaded in the order which those want.
        self.in_product_order: set[Variable] = set()
        #: That of the op being emitted.
        self.room = Room(self.target.tile_memory_bytes)

    @property
    def target(self) -> Target:
        return target_of(self.options)

    @property
    def loaders(self) -> dict[Variable, Loader]:
        """How to get the first value of each variable that stays on the tiles."""
        return {**self.constants, **self.state}

    def tile_graph(self) -> TileGraph:
        return TileGraph(
            target=chip_of(self.options),
            tasks=tuple(flatten(self.program)),
            mappings=self.mappings,
            inputs={name: each.variable for name, each in self.inputs.items()},
            outputs=dict(self.outputs),
            resident=frozenset(self.loaders),
            split_inputs={name: each.cut for name, each in self.inputs.items() if each.cut},
            joined_outputs={name: cut for name, cut in self.cuts.items() if name in self.outputs},
            per_part=frozenset(each.variable for each in self.carried.values()),
            totals=dict(self.totals),
            shared_outputs=self._start.shared_outputs,
            numbers=self._numbers,
            given_chips=self._start.residence.chips,
        )

    def with_options(self, **changes: Any) -> Graph:
        """The same graph, for other options of the scheduler."""
        graph = copy.copy(self)
        graph.options = all_options({**self.options, **changes})
        graph.deployment = Deployment.of(graph.options)
        return graph

    def extended(self, extend: Callable[[], None]) -> Graph:
        """A graph with the work, inputs and outputs that `extend` adds. This one keeps its own."""
        own = self.inputs, self.outputs, self.is_backward
        self.inputs, self.outputs = dict(self.inputs), dict(self.outputs)
        try:
            with self.record() as added, self.body() as ops:
                extend()
            result = copy.copy(self)
        finally:
            self.inputs, self.outputs, self.is_backward = own
        result.program, result._ops = Sequence(self.program, added), self._ops + ops
        return result

    # Variables and mappings

    def variable(
        self,
        shape: Axes,
        dtype: DTypeLike = "float32",
        name: str | None = None,
        *,
        initial: ArrayLike | None = None,
        full_precision: bool = False,
    ) -> Tensor:
        """Adds a variable. It is zero at the start of each run, unless it has an `initial` value: then it stays on
        the tiles, and each run finds what the last one left. `full_precision` exempts it from the graph's precision.
        """
        variable = self._variable(shape, dtype, name, wide=full_precision)
        return Tensor(self, View.of(variable)) if initial is None else self._with_initial(variable, initial)

    def remote_buffer(
        self, shape: Axes, dtype: DTypeLike = "float32", name: str | None = None, *, initial: ArrayLike = 0
    ) -> Tensor:
        """Adds a variable in off-chip memory, where each run finds what the last one left.

        It is streamed in for the operations that read it, and out after those that write it. Of a slice just that
        slice moves, and `ops.gather` and `ops.scatter_into` move just their rows.
        """
        check_offchip(self.target, "for a remote buffer")
        variable = self._variable(shape, dtype, name, wide=False)
        return self._with_initial(replace(variable, is_offchip=True), initial)

    def lazy_constant(self, shape: Axes, dtype: DTypeLike, load: Loader, name: str | None = None) -> Tensor:
        variable = self._variable(shape, dtype, name, wide=False)
        is_offchip = "weights" in self.options["offload"] and not is_small(variable)
        return self.keep(self.constants, replace(variable, is_offchip=is_offchip), load)

    def _with_initial(self, variable: Variable, initial: ArrayLike) -> Tensor:
        try:
            value = np.broadcast_to(np.array(initial, variable.dtype), variable.shape)
        except (ValueError, TypeError, OverflowError) as error:
            wanted = f"{variable.dtype}{list(variable.shape)}"
            raise Error(f"the initial value of {variable.name} is not {wanted}: {error}") from None
        return self.keep(self.state, variable, lambda: value)

    def _variable(self, shape: Axes, dtype: DTypeLike, name: str | None, *, wide: bool) -> Variable:
        variable = super()._variable(shape, dtype, name, wide=wide)
        storage = storage_of(variable.dtype, self.options, wide=wide)
        return variable if storage == variable.storage else replace(variable, storage=storage)

    def scalar(self, tensor: Tensor) -> Array | None:
        value = super().scalar(tensor)
        return half_scalar(value) if value is not None and self.options["precision"] == "float16" else value

    def mapping_of(self, view: View) -> Boxes:
        return self.mappings.of_view(view)

    def map_linearly(self, tensor: Tensor) -> None:
        """Gives each tile one interval of the tensor."""
        self._assign(tensor, self.mappings.linear(tensor.shape, tensor.view.storage))

    def map_blocked(self, tensor: Tensor, grid: Axes) -> None:
        """Cuts each axis into so many parts, and gives the blocks to tiles in row-major order."""
        parts = integers(grid, "a grid's sizes")
        if len(parts) != tensor.ndim or min(parts, default=1) < 1:
            raise Error(f"a grid for {tensor.shape} needs {tensor.ndim} sizes of 1 or more, not {parts}")
        self._assign(tensor, blocked(tensor.shape, tuple(map(ceil_div, tensor.shape, parts))))

    def set_tile_mapping(self, tensor: Tensor, tiles: ArrayLike) -> None:
        """Maps a tensor, or any view of one, to one tile or by an array of tiles that broadcasts to its shape."""
        owners = np.asarray(tiles)
        if owners.dtype.kind not in "iu" or owners.min(initial=0) < 0:
            raise Error("tiles are whole numbers from 0")
        stretched = View.of(Variable(-1, "tiles", owners.shape, owners.dtype, owners.dtype))
        stretched = Tensor(self, stretched).broadcast_to(tensor.shape).view
        self._assign(tensor, stretched.push(lambda _: from_owners(owners)))

    def _assign(self, tensor: Tensor, table: Boxes) -> None:
        self.check(tensor)
        if (last := table.label.max(initial=0)) >= self.target.tiles:
            raise Error(f"the mapping uses tile {last}, but the graph's tiles are 0 to {self.target.tiles - 1}")
        self.mappings.assign(tensor.view, table)

    # Programs

    def compute_set(self, name: str = "compute set", *, type: str = "ComputeSet") -> ComputeSet:
        """Makes an empty compute set. It runs wherever a program has an `Execute` of it."""
        return ComputeSet(self, name, self.origin(name, type))

    def add(self, *programs: Program) -> None:
        """Appends to the graph's program, or to the one being recorded."""
        for program in programs:
            if isinstance(program, Execute) and program.compute_set.graph is not self:
                raise Error(f"the compute set {program.compute_set.name} belongs to another graph")
        self._current.add(*programs)

    @contextlib.contextmanager
    def record(self) -> Iterator[Sequence]:
        """Collects what is added inside the block in a new `Sequence`, such as the body of a `Repeat`."""
        outer, self._current = self._current, Sequence()
        try:
            yield self._current
        finally:
            self._current = outer

    def launch(self, name: str, *vertices: Vertices) -> None:
        """Appends a compute set of these vertices to the program."""
        compute_set = self.compute_set(name)
        for each in vertices:
            if len(each.boxes):
                compute_set.add(each)
        self.add(Execute(compute_set))

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[Sequence]:
        """Collects the compute sets of the block, and then forgets them and the mappings that they chose."""
        kept = self.mappings, self.overwritten
        self.mappings, self.overwritten = self.mappings.fork(), set()
        try:
            with self.record() as program:
                yield program
        finally:
            self.mappings, self.overwritten = kept

    def append(self, op: Op) -> Op:
        outer, self.room = self.room, self._room_for(op)
        try:
            return super().append(replace(op, outputs=self.emit(op)))
        finally:
            self.room = outer

    def _room_for(self, op: Op) -> Room:
        """It counts what stays on the tiles and the op's operands. What follows is not known yet, and gets a share."""
        operands = {v for v in op.reads if v.is_offchip or (v not in self.constants and v not in self.state)}
        held_bytes = self.resident_bytes / self.deployment.chips + sum(variable.chip_bytes for variable in operands)
        free_bytes = self.target.tile_memory_bytes - self.target.code.base_bytes - held_bytes / self.target.tiles
        spare_bytes = max(free_bytes - sum(variable.chip_bytes for variable in op.writes) / self.target.tiles, 0)
        return Room(int(free_bytes - spare_bytes * min(_KEPT_BACK, 1 - self.options["memory_proportion"])))

    def emit(self, op: Op) -> tuple[View, ...]:
        """Appends an op's compute sets to the program. Returns its outputs, or what takes their place."""
        keywords = {"bodies": op.bodies} if op.bodies else {}
        with self.attributed(op.origin), self.body():
            found = op.primitive.emit(self, *self.tensors(op.outputs), *self.tensors(op.inputs), **keywords)
        return (
            op.outputs if found is None else tuple(x.view for x in ((found,) if isinstance(found, Tensor) else found))
        )
