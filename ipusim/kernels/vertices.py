"""Vertices: one kernel applied to boxes of an output, each box on the tile that holds it."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ipusim.dtypes import FLOAT16, FLOAT32, Array, DType, Ints, Shape
from ipusim.jit.loops import record_map
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder
from ipusim.kernels.formula import unchanged
from ipusim.kernels.rounding import Rounder
from ipusim.layout.boxes import Boxes
from ipusim.layout.indices import Indices
from ipusim.layout.memo import memo
from ipusim.layout.steps import Transpose
from ipusim.layout.views import Part, View
from ipusim.targets import Target

Cycles = NDArray[np.floating[Any]]


def by_tile(target: Target, tiles: Ints, cycles: Cycles) -> Cycles:
    """Adds up the cycles of boxes for each tile."""
    return np.bincount(tiles, cycles, target.tiles).astype(np.float64)


def by_worker(size: int, target: Target, tiles: Ints, workers: Ints, cycles: Cycles) -> Cycles:
    """Adds up the cycles of vertices for each worker of so many tiles."""
    each = target.tile.workers
    return np.bincount(tiles * each + workers, cycles, size * each).astype(np.float64).reshape(size, each)


def phase_cycles(target: Target, busy: Cycles) -> Ints:
    """How long the compute phase lasts on tiles whose vertices take so many cycles."""
    return np.ceil(np.where(busy, busy + target.tile.compute_set_cycles, 0)).astype(np.int64)


class Load(NamedTuple):
    """The cycles of each tile's vertices in a compute set, as they would be with all its workers busy."""

    shared: Cycles
    #: Those of the vertices that are placed on a worker, as (tile, worker), if there are any.
    placed: Cycles | None

    @property
    def cycles(self) -> Cycles:
        """A worker has one cycle in each round of all the workers, and the tile waits for its busiest."""
        return self.shared if self.placed is None else self.shared + self.placed.shape[1] * self.placed.max(axis=1)

    def plus(self, other: Load) -> Load:
        if self.placed is None or other.placed is None:
            return Load(self.shared + other.shared, other.placed if self.placed is None else self.placed)
        return Load(self.shared + other.shared, self.placed + other.placed)

    def on(self, tiles: slice) -> Load:
        return Load(self.shared[tiles], None if self.placed is None else self.placed[tiles])


@dataclass(frozen=True)
class Reach:
    """How an input's axis follows an axis of the work: position `i` reads `extent` elements from `i * stride`.

    `extent` is at least `stride`, so that neighbouring tiles' needs leave no gaps. The input's end clips them.
    """

    axis: int
    stride: int = 1
    extent: int = 1


Reaches = tuple[Reach | None, ...]


@dataclass(frozen=True)
class Work:
    """What a kernel's cost may depend on: sizes and stored types, never values."""

    shape: Shape
    boxes: Boxes
    input_shapes: tuple[Shape, ...]
    input_types: tuple[DType, ...]
    output_types: tuple[DType, ...]
    #: What the tiles read through views that move the innermost axis: the boxes of each variable, and its type.
    transposed: tuple[tuple[Boxes, DType], ...] = ()

    def elements(self, target: Target) -> Ints:
        """How many positions of the work each tile has."""
        return self.boxes.count(target.tiles)

    def lead(self, operand: int = 0) -> Shape:
        """The axes that an input of a pointwise kernel has in front of the work's."""
        shape = self.input_shapes[operand]
        return shape[: len(shape) - len(self.shape)]


class Slab(NamedTuple):
    """The operands of one dense box of the work, whose first corner is `origin`."""

    inputs: Sequence[Region]
    outputs: Sequence[Region]
    origin: Shape = ()
    #: None where float16 results are rounded as a plain conversion would.
    rounder: Rounder | None = None


@contextlib.contextmanager
def rounded_afterwards(recorder: Recorder, slab: Slab) -> Iterator[list[Region]]:
    """Gives the outputs to fill, for a kernel that has no use for a rounder."""
    rounder, outputs = slab.rounder, slab.outputs
    wide = [
        recorder.scratch(out.shape, FLOAT32) if rounder and out.dtype == FLOAT16 and out.size else out
        for out in outputs
    ]
    yield wide
    for number, (out, values) in enumerate(zip(outputs, wide, strict=True)):
        if rounder and values is not out:
            record_map(recorder, unchanged(FLOAT32).stage([values], rounder.for_output(number), out), out)


class Kernel(ABC):
    """The code of a vertex. Subclasses are frozen dataclasses.

    A tile group runs a kernel once on each dense slab of its tiles' boxes. The bits of each output must therefore not
    depend on which other boxes share its slab.
    """

    #: Every operand is some leading axes, read whole, and then the work's own axes; and position does not matter.
    #: A group may then present its boxes in any shape. Other kernels get the work's axes, and say what they read.
    pointwise: ClassVar[bool] = True
    #: What the first axes of the work are called, where a planner splits them.
    axis_names: ClassVar[tuple[str, ...]] = ()
    #: Whether its own cycles include rearranging the operands, so that its `Work` says which are `transposed`.
    pays_for_transposes: ClassVar[bool] = False

    @property
    def code(self) -> object:
        """Equal for kernels that are the same code with other parameters."""
        return type(self)

    @property
    def may_overwrite(self) -> bool:
        """Whether it still works if its first output is the very elements of an input."""
        return False

    @property
    def scratch_bytes(self) -> int:
        """What each tile that runs it holds meanwhile, besides its operands and results."""
        return 0

    @property
    def counts_cycles(self) -> bool:
        """Whether its cycles depend on data. Its slabs then have one more output, for those of each position."""
        return False

    def offsets_of(self, operand: int) -> Indices | None:
        """Operands count through the inputs and then the outputs. If one has offsets, the work has one axis.

        Position `i` of the work then has the elements from `offsets[i]` up to `offsets[i + 1]` of its last axis.
        """
        return None

    def workers_of(self) -> Indices | None:
        """The worker of each position of the work, if they are placed on workers."""
        return None

    def for_call(self, boxes: Boxes) -> Self:
        """The kernel for a group's call on these boxes, for a pointwise one that must know which it has."""
        return self

    def reaches(self) -> tuple[Reaches, ...]:
        """For each axis of each input, what it follows, or None if it is read whole."""
        return ()

    @abstractmethod
    def record(self, recorder: Recorder, slab: Slab) -> None:
        """Records the calls that fill the slab's outputs."""

    def rounds(self, work: Work) -> bool:
        """Whether it makes float16 values, other than by moving them."""
        return FLOAT16 in work.output_types

    @abstractmethod
    def cycles(self, target: Target, work: Work) -> Cycles:
        """Compute cycles on each tile, of the vertices that all its workers share."""

    def worker_cycles(self, target: Target, work: Work) -> Cycles | None:
        """Those of the vertices that are placed on workers, as (tile, worker)."""
        return None

    def start_cycles(self, target: Target) -> float:
        """What a tile pays once in a compute set, however many vertices of this kind it has there."""
        return 0

    def flops(self, work: Work) -> int:
        return 0


class NumpyKernel(Kernel):
    """One that NumPy runs as quickly as compiled code would."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        """Fills the outputs of a slab, whose first corner is `origin`."""

    def record(self, recorder: Recorder, slab: Slab) -> None:
        with rounded_afterwards(recorder, slab) as outputs:
            recorder.python(partial(self.run, origin=slab.origin), slab.inputs, outputs)


@dataclass(frozen=True)
class Vertices:
    """`boxes` partition `shape` over tiles. An output is any leading axes, then `shape`, and lies on those tiles."""

    kernel: Kernel
    shape: Shape
    boxes: Boxes
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def work(self) -> Work:
        return Work(
            self.shape,
            self.boxes,
            tuple(view.shape for view in self.inputs),
            tuple(view.storage for view in self.inputs),
            tuple(view.storage for view in self.outputs),
            self._transposed() if self.kernel.pays_for_transposes else (),
        )

    def _transposed(self) -> tuple[tuple[Boxes, DType], ...]:
        """Operands that are transposed along with the output need no rearranging."""
        views = [replace(view, parts=parts) for view in self.inputs if (parts := _transposed_parts(view))]
        if not views or any(map(_transposed_parts, self.outputs)):
            return ()
        return tuple((boxes, source.storage) for view in views for source, boxes in view.pull_variables(self.boxes))

    def lead(self, view: View) -> Shape:
        return view.shape[: len(view.shape) - len(self.shape)]

    def reads(self, boxes: Boxes) -> Iterator[tuple[View, Boxes]]:
        """Each input, with what these boxes of the work need of it."""
        if self.kernel.pointwise:
            return self._with_boxes(self.inputs, 0, boxes)
        pairs = zip(self.inputs, self.kernel.reaches(), strict=True)
        return ((view, reached(boxes, self.shape, view.shape, reaches)) for view, reaches in pairs)

    def writes(self) -> Iterator[tuple[View, Boxes]]:
        return self._with_boxes(self.outputs, len(self.inputs), self.boxes)

    def _with_boxes(self, views: Sequence[View], first: int, boxes: Boxes) -> Iterator[tuple[View, Boxes]]:
        for operand, view in enumerate(views, first):
            yield view, operand_boxes(boxes, self.kernel.offsets_of(operand), self.lead(view))


@memo
def operand_boxes(boxes: Boxes, offsets: Indices | None, lead: Shape) -> Boxes:
    """The elements of a pointwise kernel's operand that boxes of the work have, in their order."""
    if offsets is not None:
        label, start, stop = boxes.corners((len(offsets) - 1,))
        boxes = Boxes.of((int(offsets.array[-1]),), label, offsets.array[start], offsets.array[stop])
    return boxes.prefix(lead)


def _transposed_parts(view: View) -> tuple[Part, ...]:
    return tuple(
        part for part in view.parts if any(isinstance(step, Transpose) and step.breaks_rows for step in part.steps)
    )


def kernel_cycles(vertices: Sequence[Vertices], target: Target) -> Cycles:
    """Each tile's cycles for these vertices."""
    return load_of(vertices, target).cycles


def load_of(vertices: Sequence[Vertices], target: Target) -> Load:
    return _load_together(tuple((each.kernel, each.work) for each in vertices), target)


@memo
def _load_together(works: tuple[tuple[Kernel, Work], ...], target: Target) -> Load:
    load = Load(np.zeros(target.tiles), None)
    starts: dict[type, Cycles] = defaultdict(lambda: np.zeros(target.tiles))
    for kernel, work in works:
        own = kernel.cycles(target, work)
        starts[type(kernel)] = np.maximum(starts[type(kernel)], np.where(own, kernel.start_cycles(target), 0.0))
        load = load.plus(Load(own, kernel.worker_cycles(target, work)))
    return Load(sum(starts.values(), load.shared), load.placed)


@memo
def reached(boxes: Boxes, work_shape: Shape, shape: Shape, reaches: Reaches) -> Boxes:
    """The boxes of an input that boxes of the work read."""
    label, first, last = boxes.corners(work_shape)
    start, stop = np.zeros((2, len(shape), len(label)), np.int64)
    for axis, reach in enumerate(reaches):
        stop[axis] = shape[axis]
        if reach:
            start[axis] = first[reach.axis] * reach.stride
            stop[axis] = np.minimum((last[reach.axis] - 1) * reach.stride + reach.extent, shape[axis])
    return Boxes.of(shape, label, start, stop)
