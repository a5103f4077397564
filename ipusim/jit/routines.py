"""A routine: calls that are recorded once, on regions, and then replayed on whichever buffers are at hand."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ipusim.dtypes import INT64, Array, DType, Ints, Shape
from ipusim.jit.code import Code, Pointer, Recipe, compiled, written
from ipusim.jit.overflow import numpy_errors
from ipusim.jit.regions import Region
from ipusim.jit.spares import Shelf, Spares, aligned
from ipusim.jit.threads import TEAM

# Optimising takes time in proportion to the square of the code's lines, so it is done only for calls whose estimated
# cycles on the host are at least this share of that square. Smaller calls take less time than the Python around them.
_OPTIMISED_CYCLES = 1 / 8
_SHARED_CYCLES = 1 << 15
# Ctrl-C is noticed only between calls, so longer ones are cut up.
_UNBROKEN_CYCLES = 1 << 29
# A packed constant is kept only if it is at most this many times its source. Padding stays under that; a broadcast
# does not, and its result is not worth the memory.
_MOST_GROWTH = 2


class Call(NamedTuple):
    #: Equal for calls that do the same with the same regions.
    name: Hashable
    #: Takes the buffer of each region.
    perform: Callable[[list[Array]], None]
    reads: tuple[Region, ...]
    writes: tuple[Region, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.reads + self.writes


class Table(NamedTuple):
    """A compiled function is given the addresses of the lists, which calls may share, and then the numbers."""

    lists: Sequence[Ints]
    numbers: Sequence[int]

    @staticmethod
    def read(code: Code, lists: int) -> tuple[list[Pointer], Pointer]:
        return [code.pointer(code.table[number], INT64) for number in range(lists)], code.table + lists


class _Launcher:
    def __init__(self, recipe: Recipe, table: Table, buffers: int, items: int, cycles: int) -> None:
        self._compiled = compiled(recipe, cycles >= _OPTIMISED_CYCLES * written(recipe).count("\n") ** 2)
        self._lists = [np.ascontiguousarray(each, np.int64) for each in table.lists]
        self._table = np.array([*(each.ctypes.data for each in self._lists), *table.numbers], np.int64)
        self._address = self._table.ctypes.data
        self._packed, self._is_shared = struct.Struct(f"{buffers}Q").pack, items > 1 and cycles >= _SHARED_CYCLES
        step = max(items * _UNBROKEN_CYCLES // max(cycles, 1), 1)
        self._ranges = [(first, min(first + step, items)) for first in range(0, items, step)]

    def __call__(self, buffers: list[Array]) -> None:
        arrays = self._packed(*map(id, buffers))
        for first, last in self._ranges:
            if self._is_shared and (team := TEAM.get()):
                team.share(self._compiled, self._address, arrays, first, last)
            else:
                self._compiled.function(self._address, arrays, first, last)


class Recorder:
    """The caller will give so many buffers. Those among them that are `constant` never change their values."""

    def __init__(self, given: int, constant: Collection[int] = ()) -> None:
        self._given, self._constant = given, set(constant)
        self._calls: list[Call] = []
        self._scratch: dict[int, Region] = {}
        self._worth_keeping: set[int] = set()

    def scratch(self, shape: Shape, dtype: DType, *, is_worth_keeping: bool = False) -> Region:
        """One that is worth keeping is filled only once, if it follows from constants alone."""
        region = Region.dense(self._given + len(self._scratch), dtype, shape)
        self._scratch[region.buffer] = region
        if is_worth_keeping:
            self._worth_keeping.add(region.buffer)
        return region

    def compiled(
        self,
        name: Hashable,
        recipe: Recipe,
        table: Table,
        reads: Sequence[Region],
        out: Region,
        items: int,
        cycles: int,
    ) -> None:
        """The table must lead the function to no element outside the regions. A call with no name is like no other."""
        launcher = _Launcher(recipe, table, len(reads) + 1, items, cycles)
        self._calls.append(Call(name or launcher, launcher, tuple(reads), (out,)))

    def python(
        self,
        function: Callable[[list[Array], list[Array]], object],
        reads: Sequence[Region],
        writes: Sequence[Region],
        name: Hashable = None,
    ) -> None:
        """The function is given the regions as arrays."""
        regions, count = (*reads, *writes), len(reads)

        def perform(buffers: list[Array]) -> None:
            arrays = list(map(Region.of, regions, buffers))
            with numpy_errors():
                function(arrays[:count], arrays[count:])

        self._calls.append(Call(name or function, perform, tuple(reads), tuple(writes)))

    def finished(self) -> Routine:
        once = self._buffers_filled_once()
        first = [call for call in self._calls if any(region.buffer in once for region in call.writes)]
        rest = [call for call in self._calls if not any(region.buffer in once for region in call.writes)]
        kept = once & {region.buffer for call in rest for region in call.reads}
        # In the order of use, so that another program's routine, with other numbers, finds the same results.
        order = list(dict.fromkeys(region.buffer for call in first for region in call.regions))
        key = tuple((c.name, *(r._replace(buffer=order.index(r.buffer)) for r in c.regions)) for c in first)
        temporary = {number: region for number, region in self._scratch.items() if number not in kept}
        return Routine(
            len(self._scratch),
            self._program(first, temporary),
            self._program(rest, temporary),
            frozenset([(key, *(number in kept for number in order))]),
            tuple(number for number in order if number < self._given),
            tuple(self._scratch[number] for number in order if number in kept),
        )

    def _buffers_filled_once(self) -> set[int]:
        """A scratch buffer is filled before it is read, so one pass each way finds them."""
        changing = set(range(self._given)) - self._constant
        for call in self._calls:
            if len(call.writes) > 1 or any(region.buffer in changing for region in call.reads):
                changing.update(region.buffer for region in call.writes)
        found, sources = self._worth_keeping - changing, Counter[int]()
        kept_elements = sum(self._scratch[number].size for number in found)
        for call in reversed(self._calls):
            for region in call.reads if any(region.buffer in found for region in call.writes) else ():
                if region.buffer >= self._given:
                    found.add(region.buffer)
                else:
                    sources[region.buffer] = max(sources[region.buffer], region.reach_bytes() // region.dtype.itemsize)
        return found if kept_elements <= _MOST_GROWTH * sources.total() else set()

    def _program(self, calls: Sequence[Call], temporary: dict[int, Region]) -> _Program:
        reach_bytes = Counter[int]()
        for region in (region for call in calls for region in call.regions):
            reach_bytes[region.buffer] = max(reach_bytes[region.buffer], region.reach_bytes())
        if any(reach_bytes[number] > region.reach_bytes() for number, region in self._scratch.items()):
            raise AssertionError("a kernel reaches outside its scratch memory")
        written = {region.buffer for call in calls for region in call.writes}
        needs = [(number, size, number in written) for number, size in reach_bytes.items() if number < self._given]
        steps = [_Step(call.perform, tuple(region.buffer for region in call.regions), [], []) for call in calls]
        firsts = {number: step for step in reversed(steps) for number in step.buffers if number in temporary}
        for number, last in {number: step for step in steps for number in step.buffers if number in temporary}.items():
            firsts[number].opens.append(temporary[number])
            last.closes.append(number)
        return _Program(needs, steps)


class _Step(NamedTuple):
    """A call, the numbers of its buffers, and the scratch that it is the first and the last to use."""

    perform: Callable[[list[Array]], None]
    buffers: tuple[int, ...]
    opens: list[Region]
    closes: list[int]


class _Program(NamedTuple):
    #: Each given buffer that the calls use, the bytes that they reach, and whether they write to it.
    needs: list[tuple[int, int, bool]]
    steps: list[_Step]

    def run(self, buffers: list[Any], spares: Spares) -> None:
        """Compiled code checks nothing, so the buffers are checked here."""
        for number, reach_bytes, is_written in self.needs:
            flags = buffers[number].flags
            if buffers[number].nbytes < reach_bytes or not flags.c_contiguous or (is_written and not flags.writeable):
                raise AssertionError("a kernel reaches outside its buffer")
        for perform, numbers, opens, closes in self.steps:
            for region in opens:
                buffers[region.buffer] = spares.take(region.size, region.dtype)
            perform([buffers[number] for number in numbers])
            for number in closes:
                spares.give_back(buffers[number])
                buffers[number] = None


@dataclass(frozen=True)
class Routine:
    scratch: int
    #: The calls that fill `kept` from the constant buffers `sources`, and the others.
    once: _Program
    always: _Program
    #: What `once` does. A set, since that remembers its hash.
    key: frozenset[Hashable]
    sources: tuple[int, ...]
    kept: tuple[Region, ...]

    def __deepcopy__(self, _: object) -> Routine:
        """It never changes, and holds addresses."""
        return self

    @cached_property
    def kept_bytes(self) -> int:
        return sum(region.reach_bytes() for region in self.kept)

    @property
    def reads_sources_only_once(self) -> bool:
        return not any(number in self.sources for number, _, _ in self.always.needs)

    def run(self, given: Sequence[Array], spares: Spares, shelf: Shelf | None = None) -> None:
        """Without a shelf, or room on it, the calls that could be made once are made each time."""
        buffers: list[Any] = [*given, *[None] * self.scratch]
        borrowed = self._fill_kept(buffers, spares, shelf) if self.kept else []
        self.always.run(buffers, spares)
        for buffer in borrowed:
            spares.give_back(buffer)

    def _fill_kept(self, buffers: list[Any], spares: Spares, shelf: Shelf | None) -> list[Array]:
        """Returns those that go back to the spares."""
        sources = [buffers[number] for number in self.sources]
        found = shelf and shelf.find(self.key, sources)
        if not found and shelf and not shelf.has_room(self.kept_bytes):
            shelf = None
        results = found or [(aligned if shelf else spares.take)(region.size, region.dtype) for region in self.kept]
        for region, result in zip(self.kept, results, strict=True):
            buffers[region.buffer] = result
        if not found:
            self.once.run(buffers, spares)
            if shelf:
                shelf.keep(self.key, sources, results)
        return [] if shelf else results
