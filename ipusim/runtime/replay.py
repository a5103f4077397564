"""Turns a group's launches of one superstep into a routine, which it replays in every run. Equal steps share one."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Shape
from ipusim.jit.loops import record_copy
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder, Routine
from ipusim.kernels.access import Access
from ipusim.kernels.copies import Copies, Strided
from ipusim.kernels.rounding import Rounder, Rounding, Site
from ipusim.kernels.vertices import Kernel, Slab
from ipusim.layout.views import Fill, Variable
from ipusim.runtime.launches import Launch

#: How many supersteps have run, which keys stochastic rounding. It stands for the state of the tiles' hardware
#: generators, so it takes none of their memory. Every group has a copy, which is stored and fetched like a shard.
CLOCK = Variable(-2, "(supersteps run)", (1,), np.dtype(np.uint64), np.dtype(np.uint64))

#: What a buffer holds, and the group that it came from.
Source = tuple[Variable | Fill, int]


class Replay(NamedTuple):
    """The routine takes the buffers that are read, and then those that are written."""

    routine: Routine
    reads: list[Source]
    writes: list[Variable]
    #: The weights that it packs, in the order of its sources, if nothing needs them after that.
    replaces: tuple[Variable, ...] = ()


class _Window(NamedTuple):
    """An `Access` with the numbers of its buffers."""

    shape: Shape
    dtype: DType
    pieces: tuple[tuple[int, DType, Copies], ...]


class _Launch(NamedTuple):
    kernel: Kernel
    origin: Shape
    inputs: tuple[_Window, ...]
    outputs: tuple[_Window, ...]
    endangered: tuple[bool, ...]
    site: Site | None


class Replays:
    """Gives each step's, which it records when it is first asked for."""

    def __init__(
        self,
        steps: Sequence[Sequence[Launch]],
        rounding: Rounding,
        rank: int,
        constants: Collection[Variable],
        expendable: Collection[Variable],
    ) -> None:
        self._steps, self._rounding, self._rank, self._constants = steps, rounding, rank, constants
        self._replays: dict[int, Replay] = {}
        self._routines: dict[Hashable, Routine] = {}
        #: The steps that read each expendable variable.
        self._readers: dict[Variable | Fill, list[int]] = defaultdict(list)
        for step, launches in enumerate(steps):
            for source, _ in _numbered([each for launch in launches for each in launch.inputs], 0):
                if source in expendable:
                    self._readers[source].append(step)

    def __getitem__(self, step: int) -> Replay:
        if step not in self._replays:
            self._replays[step] = replay = self._recorded(step)
            weights = _packed_by(replay)
            if weights and all(weight in self._readers for weight in weights):
                # The micro-batches of a pipeline each have a step of their own.
                users = {each: self._recorded(each) for weight in weights for each in self._readers[weight]}
                if all(
                    (each.routine.key, _packed_by(each)) == (replay.routine.key, weights) for each in users.values()
                ):
                    self._replays |= {number: each._replace(replaces=weights) for number, each in users.items()}
        return self._replays[step]

    def _recorded(self, step: int) -> Replay:
        launches = self._steps[step]
        reads = _numbered([each for launch in launches for each in launch.inputs], 0)
        clock = reads.setdefault((CLOCK, self._rank), len(reads)) if self._rounding.is_stochastic else None
        writes = _numbered([each for launch in launches for each in launch.outputs], len(reads))
        plain = tuple(
            _Launch(x.kernel, x.origin, _windows(x.inputs, reads), _windows(x.outputs, writes), x.endangered, x.site)
            for x in launches
        )
        # A message is a new array in every run, even if it brings a constant.
        constant = tuple(
            number
            for (source, holder), number in reads.items()
            if isinstance(source, Fill) or (source in self._constants and holder == self._rank)
        )
        if (key := (plain, constant)) not in self._routines:
            recorder = Recorder(len(reads) + len(writes), constant)
            _record(recorder, plain, self._rounding, clock)
            self._routines[key] = recorder.finished()
        return Replay(self._routines[key], list(reads), [v for v, _ in writes if isinstance(v, Variable)])


def _packed_by(replay: Replay) -> tuple[Variable, ...]:
    """What it packs, if that is all variables, which it reads for nothing else."""
    sources = [replay.reads[number][0] for number in replay.routine.sources]
    weights = tuple(source for source in sources if isinstance(source, Variable))
    return weights if len(weights) == len(sources) and replay.routine.reads_sources_only_once else ()


def _numbered(accesses: Sequence[Access], first: int) -> dict[Source, int]:
    sources = dict.fromkeys((source, holder) for access in accesses for source, holder, _ in access.pieces)
    return {source: number for number, source in enumerate(sources, first)}


def _windows(accesses: Sequence[Access], numbers: dict[Source, int]) -> tuple[_Window, ...]:
    def window(access: Access) -> _Window:
        pieces = (
            (numbers[source, holder], source.storage if isinstance(source, Variable) else source.dtype, copies)
            for source, holder, copies in access.pieces
        )
        return _Window(access.shape, access.dtype, tuple(pieces))

    return tuple(map(window, accesses))


def _record(recorder: Recorder, launches: Sequence[_Launch], rounding: Rounding, clock: int | None) -> None:
    """What the step may overwrite is copied before any kernel runs."""
    saved = [
        [
            _gathered(recorder, x) if endangered else None
            for x, endangered in zip(each.inputs, each.endangered, strict=True)
        ]
        for each in launches
    ]
    counter = None if clock is None else Region.dense(clock, CLOCK.storage, CLOCK.shape)
    for launch, copies in zip(launches, saved, strict=True):
        inputs = [copy or _in_place(x) or _gathered(recorder, x) for x, copy in zip(launch.inputs, copies, strict=True)]
        direct = list(map(_in_place, launch.outputs))
        outputs = [
            region or recorder.scratch(y.shape, y.dtype) for y, region in zip(launch.outputs, direct, strict=True)
        ]
        rounder = Rounder(rounding, launch.site, recorder, counter) if launch.site else None
        launch.kernel.record(recorder, Slab(inputs, outputs, launch.origin, rounder))
        for window, region, output in zip(launch.outputs, direct, outputs, strict=True):
            if not region:
                _move(recorder, window, output, is_reading=False)


def _in_place(window: _Window) -> Region | None:
    """The window in the one buffer that holds all of it, if strides can express that."""
    if len(window.pieces) != 1 or len(window.pieces[0][2].blocks) != 1:
        return None
    buffer, dtype, copies = window.pieces[0]
    return Region(buffer, dtype, *copies.blocks[0][1]).reshaped(window.shape)


def _gathered(recorder: Recorder, window: _Window) -> Region:
    _move(recorder, window, region := recorder.scratch(window.shape, window.dtype), is_reading=True)
    return region


def _move(recorder: Recorder, window: _Window, dense: Region, *, is_reading: bool) -> None:
    """Copies between a dense array of the window and the buffers that hold its elements."""

    def ordered(blocks: tuple[Strided, Strided], buffer: int, dtype: DType) -> list[Region]:
        regions = [Region(dense.buffer, dense.dtype, *blocks[0]), Region(buffer, dtype, *blocks[1])]
        return regions[::-1] if is_reading else regions

    for buffer, dtype, copies in window.pieces:
        for blocks in copies.blocks:
            record_copy(recorder, *ordered(blocks, buffer, dtype))
        if copies.indices:
            flat = (Strided((int(indices.max()) + 1,), 0, (1,)) for indices in copies.indices)
            source, out = ordered((next(flat), next(flat)), buffer, dtype)
            source_places, output_places = copies.indices[:: -1 if is_reading else 1]
            recorder.python(partial(_assign_at, source_places, output_places), [source], [out])


def _assign_at(source_places: Array, output_places: Array, sources: list[Array], outputs: list[Array]) -> None:
    outputs[0][output_places] = sources[0][source_places]
