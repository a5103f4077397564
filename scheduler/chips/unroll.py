"""Writes a schedule out for the executor: over the tiles of all chips and replicas, and for each micro-batch.

The steps keep the order that the timeline prices. The result is an ordinary schedule of one large machine.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.graph.instructions import Branch, Instruction, Loop, Release, Run, While
from ipusim.kernels.generate import Generate
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import blocked
from ipusim.layout.views import Variable, View
from ipusim.scheduler.chips.links import copy_vertices
from ipusim.scheduler.chips.pipeline import Pipeline
from ipusim.scheduler.chips.replicas import piece, sum_vertices
from ipusim.scheduler.exchange import needs_of
from ipusim.scheduler.schedule import Placement, Schedule, Superstep

MAX_STEPS = 500_000


class Unrolled:
    """The first replica and micro-batch keep the schedule's own variables."""

    def __init__(self, source: Schedule) -> None:
        self._source, self._placement = source, source.placement
        self._replicas, self._count = range(source.placement.replicas), source.placement.micro_batches
        self._numbers = itertools.count(max((variable.index for variable in source.mappings), default=0) + 1)
        self._twins: dict[tuple[Variable, int, int], Variable] = {}
        self._own = source.placement.in_flight | source.placement.per_part
        self._mappings: dict[Variable, Boxes] = {}
        self._shifted = functools.cache(lambda table, chip: table.relabel(table.label + chip * source.target.tiles))
        self._steps: list[Superstep] = []
        #: For each step, the source's; and where each of the source's is, for each micro-batch.
        self._origins: list[int] = []
        self._positions: dict[tuple[int, int], int] = {}
        self._chips = source.placement.chips * source.placement.replicas
        self._flags = {flag: self._wide(flag) for flag in dict.fromkeys(_flags(source.program))}
        self._results = {variable for view in source.outputs.values() for variable in view.variables}
        self.schedule = source if self._chips == self._count == 1 else self._schedule()

    def originals(self) -> dict[Variable, Variable]:
        """For each resident variable, the graph's variable whose first value it takes."""
        resident, duplicates = self._source.resident, self._placement.originals
        return {copy: duplicates.get(variable, variable) for variable in resident for copy in self.copies(variable)}

    def copies(self, variable: Variable) -> list[Variable]:
        """Those of a resident variable: one for each replica, or for each part of the batch in order."""
        return [self._twin(variable, *part) for part in self._parts(variable in self._placement.per_part)]

    def feeds(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Deals the batch out to the replicas, and each share to its micro-batches."""
        if self.schedule is self._source:
            return dict(inputs)
        found: dict[str, Array] = {}
        for name, variable in self._source.inputs.items():
            cut = self._placement.split_inputs.get(name)
            count = len(self._parts(cut is not None))
            arrays = enumerate(cut.split(inputs[name], count) if cut else [inputs[name]] * count)
            found |= {f"{number} {name}": array.reshape(variable.shape) for number, array in arrays}
        return found

    def source_trips(self, trips: Mapping[int, int]) -> Mapping[int, int]:
        if self.schedule is self._source:
            return trips
        totals = Counter[int]()
        for step, count in trips.items():
            totals[self._origins[step]] += count
        return totals

    def _parts(self, is_split: bool) -> list[tuple[int, int]]:
        return list(itertools.product(self._replicas, range(self._count if is_split else 1)))

    def _schedule(self) -> Schedule:
        source, placement, pipeline = self._source, self._placement, Pipeline(self._source)
        if (steps := (pipeline.length * (self._count - 1) + len(source.steps)) * len(self._replicas)) > MAX_STEPS:
            raise Error(
                f"all micro-batches and replicas together have {steps:,} steps, and a run may have {MAX_STEPS:,}; "
                "use fewer, or estimate"
            )
        by_step: dict[int, list[Instruction]] = defaultdict(list)
        step = 0
        for instruction in source.program:
            step = step if isinstance(instruction, Release) else _first_step(instruction)
            by_step[step].append(instruction)
        program = [
            each for run, part in pipeline.order() for step in run for each in self._instructions(by_step[step], part)
        ]
        inputs = {
            f"{number} {name}": self._twin(variable, *part)
            for name, variable in source.inputs.items()
            for number, part in enumerate(self._parts(name in placement.split_inputs))
        }
        outputs = {
            name: cut.join([self._view(view, *part) for part in self._parts(True)])
            if (cut := placement.joined_outputs.get(name))
            else self._view(view, 0, 0)
            for name, view in source.outputs.items()
        }
        resident = tuple(self.originals())
        lifetimes = dict.fromkeys(self._flags.values(), (0, len(self._steps) - 1))
        for (variable, _, part), new in self._twins.items():
            if variable in source.lifetimes:
                first, last = source.lifetimes[variable]
                last_part = part if variable in placement.in_flight or last >= pipeline.length else self._count - 1
                end = self._positions.get((last, last_part), -1 if last < 0 else len(self._steps))
                lifetimes[new] = self._positions.get((first, part), -1), end
        return replace(
            source,
            target=source.target.with_tiles(source.target.tiles * self._chips),
            steps=tuple(self._steps),
            program=tuple(program),
            mappings=self._mappings,
            inputs=inputs,
            outputs=outputs,
            resident=resident,
            lifetimes=lifetimes,
            zeroed=frozenset(new for (variable, _, _), new in self._twins.items() if variable in source.zeroed),
            placement=Placement(),
            chips=self._chips,
            replicas=placement.replicas,
        )

    def _instructions(self, instructions: Sequence[Instruction], part: int | None) -> Iterator[Instruction]:
        for instruction in instructions:
            match instruction:
                case Run(step):
                    self._positions[step, part or 0] = len(self._steps)
                    yield Run(len(self._steps))
                    self._origins.append(step)
                    self._steps.append(self._step(self._source.steps[step], part or 0))
                case Release(variables):
                    # The host's side of a micro-batch's outputs is kept in the group until the run ends.
                    ended = [v for v in variables if v not in self._results and v not in self._placement.originals]
                    ended = [v for v in ended if part in (None, self._count - 1) or v in self._placement.in_flight]
                    views = (self._view(View.of(v), replica, part or 0) for v in ended for replica in self._replicas)
                    yield Release(tuple(variable for view in views for variable in view.variables))
                case Loop(_, body):
                    yield replace(instruction, body=tuple(self._instructions(body, part)))
                case Branch() | While():
                    body = tuple(self._instructions(instruction.body, part))
                    yield replace(instruction, flag=self._flags[instruction.flag], body=body)

    def _step(self, step: Superstep, part: int) -> Superstep:
        """The replicas run a step together."""
        vertices = tuple(
            replace(each, boxes=self._shifted(each.boxes, self._chip(step.place.chip, replica)))
            for replica in self._replicas
            for each in (self._collective(step, replica) if step.place.collective else self._work(step, replica, part))
            if len(each.boxes)
        )
        needs = needs_of(read for each in vertices for read in each.reads(each.boxes)) if step.exchange.needs else {}
        if not step.place.uses_link:
            moving = {
                self._twin(variable, replica, part) for variable in step.exchange.needs for replica in self._replicas
            }
            needs = {variable: need for variable, need in needs.items() if variable in moving}
        return replace(step, exchange=replace(step.exchange, needs=needs), vertices=vertices)

    def _work(self, step: Superstep, replica: int, part: int) -> Iterator[Vertices]:
        for each in step.vertices:
            inputs, outputs = (
                tuple(self._view(v, replica, part) for v in views) for views in (each.inputs, each.outputs)
            )
            kernel = each.kernel
            if isinstance(kernel, Generate):  # Each replica draws numbers of its own.
                kernel = replace(kernel, key=kernel.key ^ (replica << 48))
            yield replace(each, kernel=kernel, inputs=inputs, outputs=outputs)

    def _collective(self, step: Superstep, replica: int) -> Iterator[Vertices]:
        for variable, mapping in step.exchange.needs.items():
            terms = [self._twin(variable, each, 0) for each in self._replicas]
            if step.place.collective == "reduce-scatter":
                yield sum_vertices(terms, replica, mapping)
            else:
                for other in set(self._replicas) - {replica}:
                    yield copy_vertices(View.of(terms[other]), terms[replica], piece(mapping, other, len(terms)))

    def _chip(self, chip: int, replica: int) -> int:
        return replica * self._placement.chips + chip

    def _twin(self, variable: Variable, replica: int, part: int) -> Variable:
        key = variable, replica, part if variable in self._own else 0
        if key not in self._twins:
            self._twins[key] = new = replace(variable, index=next(self._numbers)) if any(key[1:]) else variable
            chip = self._chip(self._placement.home(variable), replica)
            self._mappings[new] = self._shifted(self._source.mappings[variable], chip)
        return self._twins[key]

    def _wide(self, flag: Variable) -> Variable:
        """The flags of all chips as one variable, so that every group holds some of it."""
        wide = replace(flag, index=next(self._numbers), shape=(flag.size * self._chips,))
        self._mappings[wide] = blocked(wide.shape, (1,))
        return wide

    def _view(self, view: View, replica: int, part: int) -> View:
        def replacement(variable: Variable) -> View:
            if wide := self._flags.get(self._placement.originals.get(variable, variable)):
                first = self._chip(self._placement.home(variable), replica) * variable.size
                return View.of(wide).slice(0, range(first, first + variable.size))
            return View.of(self._twin(variable, replica, part))

        return view.substitute(replacement)


def _first_step(instruction: Run | Loop | Branch | While) -> int:
    if isinstance(instruction, Run):
        return instruction.step
    return _first_step(next(each for each in instruction.body if not isinstance(each, Release)))


def _flags(program: Sequence[Instruction]) -> Iterator[Variable]:
    for instruction in program:
        if isinstance(instruction, Branch | While):
            yield instruction.flag
        if isinstance(instruction, Loop | Branch | While):
            yield from _flags(instruction.body)
