"""Steps a program and its float32 twins side by side, and compares what each node gives. Only live values are held."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Final

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT32, Array, is_float, largest, saturate
from ipusim.eager.graph import Graph
from ipusim.errors import OtherSizeError
from ipusim.ir.operators import Origin
from ipusim.jit.overflow import watching_for_overflow
from ipusim.kernels.access import read_view
from ipusim.kernels.elementwise import Map
from ipusim.layout.views import Variable, View
from ipusim.numerics.findings import Fault, NodeError
from ipusim.numerics.tally import HALF_OVERFLOW, Distance, Tally
from ipusim.numerics.widening import twin_view, widened
from ipusim.options import all_options
from ipusim.runtime.blas import one_blas_thread
from ipusim.runtime.footprint import check_footprint
from ipusim.runtime.group import TileGroup
from ipusim.scheduler.build import build_schedule
from ipusim.scheduler.loop import run_program
from ipusim.scheduler.schedule import Schedule, Superstep
from ipusim.support.progress import Progress, track

#: The type of the row of an input, which the host rounds.
INPUT: Final = "Input"
_ROUNDING_OPTIONS: Final = ("half_overflow", "stochastic_rounding", "seed")


@dataclass(frozen=True)
class Diagnosis:
    #: The first of each node and kind, in the order in which they happen.
    faults: Mapping[tuple[Origin, str], Fault]
    #: Each node and input, after those that it reads from, but for a loop's way back.
    tallies: Mapping[Origin, Tally]
    #: Of the program's outputs, by the nodes that give them.
    outputs: Mapping[Origin, Distance]

    @property
    def rows(self) -> tuple[NodeError, ...]:
        rows = (tally.row(node) for node, tally in self.tallies.items() if tally.count)
        return tuple(sorted(rows, key=lambda row: -row.own_error))

    @property
    def error(self) -> float:
        return max((each.relative for each in self.outputs.values()), default=0.0)


def diagnose(
    graph: Graph, feeds: Mapping[str, Array], progress: Progress, essence: Callable[[Array], Array] = np.asarray
) -> Diagnosis:
    """Runs the graph on one chip, however full, and with no pass that keeps a node's result from memory.

    The parts of a batch go through it one after another. `essence` gives what matters of an output.
    """
    plain = {"target": graph.target, **{name: graph.options[name] for name in _ROUNDING_OPTIONS}}
    schedule = build_schedule(graph.tile_graph(), all_options(plain, is_tile_graph=True), progress)
    parts, loaders = graph.deployment.parts, graph.loaders
    check_footprint(schedule, "the diagnosis")
    with np.errstate(all="ignore"), one_blas_thread():
        watch = _Watch(schedule)
        for variable in track(schedule.resident, "Loading weights", progress):
            values = loaders[variable]().reshape(-1)
            watch.store(variable, values, saturate(values, variable.storage))
        for part in range(parts):
            for name, variable in schedule.inputs.items():
                if name not in feeds:
                    values = np.full(variable.shape, graph.inputs[name].default, variable.dtype)
                else:
                    values = cut.split(feeds[name], parts)[part] if (cut := graph.inputs[name].cut) else feeds[name]
                watch.feed(name, variable, values.reshape(-1))
            run_program(schedule, watch, lambda _, done, total: progress("Comparing with float32", done, total))
            watch.measure_outputs(essence)
            watch.release(schedule.lifetimes)
    return Diagnosis(watch.faults, {node: watch.tallies[node] for node in watch.finished}, dict(watch.outputs))


class _Chip(TileGroup):
    """One group of all the tiles, so each of its buffers is a whole variable in order."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule, (0, schedule.target.tiles), 0, stores_partials=True)
        #: Whether the host's own arithmetic overflowed in the last step.
        self.has_overflowed = False

    def __getitem__(self, variable: Variable) -> Array:
        return self._buffer(variable)

    def read(self, view: View) -> Array:
        return read_view(view, self.__getitem__).reshape(-1)

    def step(self, step: int) -> None:
        """All chips go on with the program's sizes, also if they round to others."""
        with watching_for_overflow() as overflows, contextlib.suppress(OtherSizeError):
            self.compute(step, {})
        self.has_overflowed = bool(overflows)


class _Watch:
    """Three chips in step: the program itself, float32 throughout, and float32 for one node at a time.

    The last, `_alone`, has each node's results replaced by the program's own, so it shows what that node adds.
    """

    def __init__(self, schedule: Schedule) -> None:
        wide, self._twins = widened(schedule)
        self._schedule, self._results = schedule, _results(schedule)
        self._actual = self._alone = self._reference = _Chip(schedule)
        if any(variable != twin for variable, twin in self._twins.items()):
            self._alone, self._reference = _Chip(wide), _Chip(wide)
        self.faults: dict[tuple[Origin, str], Fault] = {}
        self.tallies: dict[Origin, Tally] = defaultdict(Tally)
        self.outputs: dict[Origin, Distance] = defaultdict(Distance)
        #: The nodes in the order of their first results.
        self.finished: dict[Origin, None] = {}
        #: For each live result, its node and how far it is from the reference.
        self._given: dict[Variable, tuple[Origin, Distance]] = {}
        #: The variables with a NaN that is accounted for, and the nodes that have read one.
        self._with_nan: set[Variable] = set()
        self._given_nan: set[Origin] = set()

    def store(self, variable: Variable, values: Array, stored: Array) -> None:
        twin = self._twins[variable]
        wide = {twin: np.ascontiguousarray(values, twin.storage)}
        self._alone.store(wide)
        self._reference.store(wide)
        self._actual.store({variable: np.ascontiguousarray(stored)})

    def feed(self, name: str, variable: Variable, values: Array) -> None:
        stored = values.astype(variable.storage, copy=False)
        self.store(variable, values, stored)
        if is_float(variable.dtype):
            node = Origin(name, INPUT, -1)
            self._note_range(node, variable)
            self._note_overflow(node, values[_is_too_large(values, stored) & ~_is_mask(values)])
            self._finish(node, variable)

    def superstep(self, step: int) -> None:
        superstep = self._schedule.steps[step]
        for view in (view for each in superstep.vertices for view in each.inputs):
            self._note_operand(superstep.origin, view)
        for chip in dict.fromkeys((self._actual, self._alone, self._reference)):
            chip.step(step)
        if not self._with_nan.isdisjoint(_reads(superstep)):
            self._given_nan.add(superstep.origin)
        for variable in _writes(superstep):
            self._note_range(superstep.origin, variable)
            if is_float(variable.dtype) and (superstep.origin, "overflow") not in self.faults:
                self._note_overflow(superstep.origin, self._overflowed(superstep, variable))
        for variable in self._results[step]:
            self._finish(superstep.origin, variable)

    def measure_outputs(self, essence: Callable[[Array], Array]) -> None:
        for view in self._schedule.outputs.values():
            if nodes := [self._given[variable][0] for variable in view.variables if variable in self._given]:
                actual, expected = (essence(each.reshape(view.shape)) for each in self._both(view))
                distance = Distance.between(actual, expected, has_masks=not self.faults)
                for node in nodes:
                    self.outputs[node].include(distance)

    def flag(self, variable: Variable) -> bool:
        return self._actual.flag(variable)

    def release(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            self._given.pop(variable, None)
            self._actual.release([variable])
            for chip in (self._alone, self._reference):
                chip.release([self._twins[variable]])

    def _overflowed(self, step: Superstep, variable: Variable) -> Array:
        """The float32 values that the step could not store, or that float32 itself could not."""
        alone = self._alone[self._twins[variable]]
        found = _is_too_large(alone, self._actual[variable])
        if self._alone.has_overflowed:
            found |= np.isinf(alone)
        first = step.vertices[0]
        if found.any() and isinstance(first.kernel, Map) and first.outputs[0].whole == variable:
            for view in first.inputs:
                if is_float(view.dtype):
                    found &= ~(_is_mask(self._actual.read(view)) & (alone < 0))
        overflowed: Array = alone[found]
        return overflowed

    def _note_operand(self, reader: Origin, view: View) -> None:
        for variable in filter(self._given.__contains__, view.variables):
            node, distance = self._given[variable]
            if node == reader:
                continue
            # A slice may be further off than the whole.
            if distance.squared_error and len(view.variables) == 1 and view.size < variable.size:
                distance = Distance.between(*self._both(view), has_masks=not self.faults)
            self.tallies[reader].operands[node].include(distance)

    def _both(self, view: View) -> tuple[Array, Array]:
        """What the view shows in the program, and in float32 throughout."""
        return self._actual.read(view), self._reference.read(twin_view(view, self._twins))

    def _note_range(self, node: Origin, variable: Variable) -> None:
        if (variable.dtype, variable.storage) == (FLOAT32, FLOAT16):
            self.tallies[node].note_range(self._reference[self._twins[variable]])

    def _note_overflow(self, node: Origin, values: Array) -> None:
        if values.size:
            fault = Fault(node.name, node.type, "overflow", values.size, float(np.abs(values).max()))
            self.faults.setdefault((node, "overflow"), fault)

    def _note_nan(self, node: Origin, variable: Variable, is_nan: Array) -> None:
        self._with_nan.add(variable)
        if (node, "overflow") in self.faults and variable.storage == FLOAT16:
            # What overflowed may be stored as NaN, which is no second fault.
            is_nan = is_nan & ~(np.abs(self._alone[self._twins[variable]]) >= HALF_OVERFLOW)
        if node not in self._given_nan and (count := int(np.count_nonzero(is_nan))):
            self.faults.setdefault((node, "nan"), Fault(node.name, node.type, "nan", count))

    def _finish(self, node: Origin, variable: Variable) -> None:
        twin, actual = self._twins[variable], self._actual[variable]
        distance = self.tallies[node].add(actual, self._alone[twin], self._reference[twin], has_masks=not self.faults)
        self._given[variable], self.finished[node] = (node, distance), None
        if is_float(variable.dtype) and (is_nan := np.isnan(actual)).any():
            self._note_nan(node, variable, is_nan)
        if self._alone is not self._actual:
            self._alone.store({twin: actual.astype(twin.storage)})


def _is_too_large(wide: Array, stored: Array) -> Array:
    is_beyond = np.abs(wide) >= (HALF_OVERFLOW if stored.dtype == FLOAT16 else math.inf)
    found: Array = np.isfinite(wide) & (is_beyond | np.isinf(stored))
    return found


def _is_mask(values: Array) -> Array:
    """A type's lowest value stands for minus infinity, so whatever takes it lower still has lost nothing."""
    return values <= -largest(values.dtype)


def _reads(step: Superstep) -> set[Variable]:
    return {variable for each in step.vertices for view in each.inputs for variable in view.variables}


def _writes(step: Superstep) -> list[Variable]:
    return list(dict.fromkeys(v for each in step.vertices for view in each.outputs for v in view.variables))


def _results(schedule: Schedule) -> dict[int, list[Variable]]:
    """For each step, the variables that its node has then finished, and that other nodes or the host read."""
    readers: dict[Variable, set[Origin | None]] = defaultdict(set)
    for step in schedule.steps:
        for variable in _reads(step):
            readers[variable].add(step.origin)
    for variable in (*schedule.resident, *(v for view in schedule.outputs.values() for v in view.variables)):
        readers[variable].add(None)
    results = defaultdict(list)
    for node, steps in itertools.groupby(enumerate(schedule.steps), lambda pair: pair[1].origin):
        last = {variable: number for number, step in steps for variable in _writes(step)}
        for variable, number in last.items():
            if readers[variable] - {node}:
                results[number].append(variable)
    return results
