"""Users' own vertices."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, compute_type, is_float
from ipusim.errors import Error
from ipusim.kernels.vertices import Cycles, NumpyKernel, Work, by_tile, by_worker
from ipusim.layout.boxes import Boxes, ranges
from ipusim.layout.indices import Indices
from ipusim.layout.mappings import to_owners
from ipusim.targets import Target

# Sums of so many cycles over all the trips of a run stay inside int64, for any likely number of vertices on a tile.
_MAX_COUNTED_CYCLES = 1 << 32
# Assumed cycles are summed only over one trip's vertices.
_MAX_ASSUMED_CYCLES = 1e12


@dataclass(frozen=True, eq=False)
class Vertex:
    """A kind of vertex: a NumPy function of one vertex's inputs, and its cycles.

    `cycles` is a number, or a function of the shapes of one vertex's inputs. Narrow floats arrive as float32.
    A `vectorized` function gets many vertices of equal shapes along a first axis, and must treat each by itself.
    One that `returns_cycles` gives those that it took after its outputs; `cycles` is then what an estimate assumes.
    """

    function: Callable[..., Any]
    cycles: float | Callable[..., float]
    vectorized: bool = False
    returns_cycles: bool = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "vertex")


class _Batch(NamedTuple):
    """The vertices of a call whose operands have equal shapes."""

    numbers: Ints
    #: For each operand, the index along its vertices' axis that gives their dense stack.
    places: list[Ints | slice]


@dataclass(frozen=True)
class Custom(NumpyKernel):
    """The last axis of each operand numbers the vertices or, if it has offsets, holds their elements end to end."""

    vertex: Vertex
    #: For each input and then each output.
    offsets: tuple[Indices | None, ...]
    #: Whether the user gave a sequence of outputs, so that the function returns one.
    has_many_outputs: bool = False
    #: Each vertex's worker, if they are placed.
    workers: Indices | None = None
    #: The vertices of one call, in the order of its operands.
    called: Boxes | None = None

    @property
    def counts_cycles(self) -> bool:
        return self.vertex.returns_cycles

    def offsets_of(self, operand: int) -> Indices | None:
        return self.offsets[operand]

    def workers_of(self) -> Indices | None:
        return self.workers

    def for_call(self, boxes: Boxes) -> Self:
        return replace(self, called=boxes)

    # Running

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        operands = [np.moveaxis(each, -1, 0) for each in (*inputs, *outputs)]
        for batch in self._batches:
            pairs = list(zip(operands, batch.places, strict=True))
            # Copies, since the function may write to what it is given.
            stacks = [x[at].astype(compute_type(x.dtype), order="C") for x, at in pairs[: len(inputs)]]
            results = [y[at] for y, at in pairs[len(inputs) :]]
            if self.vertex.vectorized:
                self._call(stacks, results, batch.numbers)
            else:
                for row, number in enumerate(batch.numbers):
                    self._call([x[row, ...] for x in stacks], [y[row, ...] for y in results], number)
            for (y, at), result in zip(pairs[len(inputs) :], results, strict=True):
                y[at] = result

    @cached_property
    def _batches(self) -> list[_Batch]:
        assert self.called
        _, (start,), (stop,) = self.called.corners((self.called.size,))
        called = ranges(start, stop)[1]
        lengths = {each: np.diff(each.array)[called] for each in self.offsets if each is not None}
        firsts = {each: np.cumsum(own) - own for each, own in lengths.items()}
        batches = []
        for rows in _alike(list(lengths.values()), len(called)):
            places = {each: firsts[each][rows, None] + np.arange(own[rows[0]]) for each, own in lengths.items()}
            even = rows if lengths else slice(None)
            operands = (*self.offsets, *[None] * self.counts_cycles)
            batches.append(_Batch(called[rows], [even if each is None else places[each] for each in operands]))
        return batches

    def _call(self, inputs: Sequence[Array], outputs: Sequence[Array], number: Ints) -> None:
        """`number` is that of the vertex, or has those of a stack."""
        name = self.vertex.name
        try:
            returned = self.vertex.function(*inputs)
        except Exception as error:
            raise Error(f"the vertex {name} raised {type(error).__name__}: {error}") from error
        if not (self.has_many_outputs or self.counts_cycles):
            returned = (returned,)
        elif not isinstance(returned, tuple | list) or len(returned) != len(outputs):
            found = f"{len(returned)}" if isinstance(returned, tuple | list) else f"a {type(returned).__name__}"
            parts = f"its {len(outputs) - self.counts_cycles} output(s)" + " and then its cycles" * self.counts_cycles
            raise Error(f"the vertex {name} must return a tuple of {len(outputs)}, with {parts}, but returned {found}")
        for position, (value, out) in enumerate(zip(returned, outputs, strict=True)):
            result = _as_array(value)
            if result is None or result.shape != out.shape or (out.size and not _suits(result.dtype, out.dtype)):
                raise self._mismatch(value, out, position, len(outputs), number)
            out[...] = result
        if self.counts_cycles and not (is_good := (outputs[-1] >= 0) & (outputs[-1] <= _MAX_COUNTED_CYCLES)).all():
            raise Error(
                f"the cycles that the vertex {name} returns must be from 0 to {_MAX_COUNTED_CYCLES:,}, "
                f"but number {np.asarray(number)[~is_good][0]} returned {outputs[-1][~is_good][0]}"
            )

    def _mismatch(self, value: object, out: Array, position: int, outputs: int, number: Ints) -> Error:
        result = _as_array(value)
        found = f"a {type(value).__name__} that is no array of numbers" if result is None else _described(result)
        what = f"output {position}" if self.has_many_outputs else "output"
        what = "count of cycles" if self.counts_cycles and position == outputs - 1 else what
        where = f"a stack of {number.size:,} along the first axis" if number.ndim else f"number {number}"
        return Error(f"the vertex {self.vertex.name} returned {found}, but its {what} is {_described(out)} ({where})")

    # Pricing

    def cycles(self, target: Target, work: Work) -> Cycles:
        if self.workers is not None:
            return np.zeros(target.tiles)
        each = self._assumed_cycles(work)
        return work.elements(target) * each if isinstance(each, float) else by_tile(target, to_owners(work.boxes), each)

    def worker_cycles(self, target: Target, work: Work) -> Cycles | None:
        if self.workers is None:
            return None
        each = np.broadcast_to(self._assumed_cycles(work), work.shape)
        return by_worker(target.tiles, target, to_owners(work.boxes), self.workers.array, each)

    def _assumed_cycles(self, work: Work) -> Cycles | float:
        """Of each vertex, or of all alike."""
        shapes = [shape[:-1] for shape in work.input_shapes]
        offsets = enumerate(self.offsets[: len(shapes)])
        lengths = {position: np.diff(each.array) for position, each in offsets if each is not None}
        if not lengths or not callable(self.vertex.cycles):
            return self._cycles_for(shapes)
        cycles = np.empty(work.shape)
        for rows in _alike(list(lengths.values()), len(cycles)):
            own = [(int(lengths[n][rows[0]]), *shape) if n in lengths else shape for n, shape in enumerate(shapes)]
            cycles[rows] = self._cycles_for(own)
        return cycles

    def _cycles_for(self, shapes: Sequence[Shape]) -> float:
        estimate = self.vertex.cycles
        what = f"the cycles of the vertex {self.vertex.name}"
        try:
            each = estimate(*shapes) if callable(estimate) else estimate
        except Exception as error:
            raise Error(f"{what} raised {type(error).__name__} for the shapes {list(shapes)}: {error}") from error
        if not isinstance(each, numbers.Real) or not 0 <= float(each) <= _MAX_ASSUMED_CYCLES:
            raise Error(f"{what} must be a number from 0 to {_MAX_ASSUMED_CYCLES:g}, not {each!r}")
        return float(each)


def _alike(lengths: Sequence[Ints], count: int) -> Iterator[Ints]:
    """The positions of each distinct combination of lengths."""
    if not lengths:
        return iter([np.arange(count)])
    order = np.lexsort(lengths)
    return iter(np.split(order, np.flatnonzero(np.diff(np.stack(lengths)[:, order]).any(axis=0)) + 1))


def _as_array(value: object) -> Array | None:
    try:
        return None if value is None else np.asarray(value)
    except ValueError:
        return None


def _suits(found: DType, wanted: DType) -> bool:
    return found.kind not in "SUOcMm" if is_float(wanted) else np.can_cast(found, wanted, "same_kind")


def _described(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
