"""Writes a schedule out for the executor: over the tiles of all chips and replicas, and for each micro-batch.

The steps keep the order that the timeline prices. The result is an ordinary schedule of one large machine.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.graph.instructions import Branch, Instruction, Loop, Release, Run, While
from ipusim.kernels.gather import Lookup, Scatter
from ipusim.kernels.generate import Generate
from ipusim.kernels.vertices import Vertices
from ipusim.layout import shares
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import blocked
from ipusim.layout.views import Variable, View, numbers_from
from ipusim.scheduler.chips.pipeline import Pipeline
from ipusim.scheduler.exchange import needs_of
from ipusim.scheduler.schedule import Member, Placement, Schedule, Superstep

T = TypeVar("T")

MAX_STEPS = 500_000


class Unrolled:
    """The first member and micro-batch keep the schedule's own variables."""

    def __init__(self, source: Schedule) -> None:
        self._source, self._placement = source, source.placement
        self._machine, self._count = source.placement.machine, source.placement.micro_batches
        self._members, self._replicas = self._machine.members, self._machine.groups("tensor_parallel")
        self._numbers = numbers_from(max((variable.index for variable in source.mappings), default=0) + 1)
        self._twins: dict[tuple[Variable, Member, int], Variable] = {}
        self._own = source.placement.in_flight | source.placement.per_part
        self._mappings: dict[Variable, Boxes] = {}
        self._shifted = functools.cache(lambda table, chip: table.relabel(table.label + chip * source.target.tiles))
        self._steps: list[Superstep] = []
        #: For each step, the source's; and where each of the source's is, for each micro-batch.
        self._origins: list[int] = []
        self._positions: dict[tuple[int, int], int] = {}
        self._chips = math.prod(self._machine)
        self._flags = {flag: self._wide(flag) for flag in dict.fromkeys(_flags(source.program))}
        self._results = {variable for view in source.outputs.values() for variable in view.variables}
        self.schedule = source if self._chips == self._count == 1 else self._schedule()

    def originals(self) -> dict[Variable, Variable]:
        """For each resident variable, the graph's variable whose first value it takes."""
        resident, duplicates = self._source.resident, self._placement.originals
        return {copy: duplicates.get(v, v) for v in resident for copies in self.copies(v) for copy in copies}

    def copies(self, variable: Variable) -> list[list[Variable]]:
        """Those of a resident variable. If each part of the batch has its own, there is a list for each in order."""
        is_own = variable in self._placement.per_part
        found = [[self._twin(variable, member, part) for member in ranks] for ranks, part in self._parts(is_own)]
        return found if is_own else [[copy for copies in found for copy in copies]]

    def feeds(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Deals the batch out to the replicas, and each share to its micro-batches."""
        if self.schedule is self._source:
            return dict(inputs)
        found: dict[str, Array] = {}
        for name, variable in self._source.inputs.items():
            cut = self._placement.split_inputs.get(name)
            parts = self._parts(cut is not None)
            arrays = cut.split(inputs[name], len(parts)) if cut else [inputs[name]] * len(parts)
            for (ranks, part), array in zip(parts, arrays, strict=True):
                for member in ranks:
                    own = shares.cut(array, self._twin(variable, member, part).shares)
                    found[f"{member} {part} {name}"] = own.reshape(variable.shape)
        return found

    def by_source(self, figures: Mapping[int, T]) -> dict[int, list[T]]:
        """For each of the source's steps, the figures of the steps that it was written out as."""
        found = defaultdict(list)
        for step, figure in figures.items():
            found[step if self.schedule is self._source else self._origins[step]].append(figure)
        return found

    def _parts(self, is_split: bool) -> list[tuple[list[Member], int]]:
        """The members that work on each part of the batch, and its number among their micro-batches."""
        return list(itertools.product(self._replicas, range(self._count if is_split else 1)))

    def _output(self, name: str, view: View) -> View:
        cut, shared = self._placement.joined_outputs.get(name), self._placement.shared_outputs.get(name)
        parts = [
            shared.join([self._view(view, member, part) for member in ranks])
            if shared
            else self._view(view, ranks[0], part)
            for ranks, part in (self._parts(True) if cut else self._parts(False)[:1])
        ]
        return cut.join(parts) if cut else parts[0]

    def _schedule(self) -> Schedule:
        source, placement, pipeline = self._source, self._placement, Pipeline(self._source)
        if (steps := (pipeline.length * (self._count - 1) + len(source.steps)) * len(self._members)) > MAX_STEPS:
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
            f"{member} {part} {name}": self._twin(variable, member, part)
            for name, variable in source.inputs.items()
            for ranks, part in self._parts(name in placement.split_inputs)
            for member in ranks
        }
        outputs = {name: self._output(name, view) for name, view in source.outputs.items()}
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
            members=len(self._members),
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
                    views = (self._view(View.of(v), member, part or 0) for v in ended for member in self._members)
                    yield Release(tuple(variable for view in views for variable in view.variables))
                case Loop(_, body):
                    yield replace(instruction, body=tuple(self._instructions(body, part)))
                case Branch() | While():
                    body = tuple(self._instructions(instruction.body, part))
                    yield replace(instruction, flag=self._flags[instruction.flag], body=body)

    def _step(self, step: Superstep, part: int) -> Superstep:
        """The members run a step together."""
        work = {member: list(self._work(step, member, part)) for member in self._members}
        if kernel := step.place.collective:
            work = {
                member: [
                    each
                    for alike in zip(*(work[peer] for peer in group), strict=True)
                    for each in kernel.of_member(position, alike)
                ]
                for group in self._machine.groups(kernel.group)
                for position, member in enumerate(group)
            }
        vertices = tuple(
            replace(each, boxes=self._shifted(each.boxes, self._machine.number(step.place.chip, member)))
            for member in self._members
            for each in work[member]
            if len(each.boxes)
        )
        needs = needs_of(read for each in vertices for read in each.reads(each.boxes)) if step.exchange.needs else {}
        if not step.place.uses_link:
            moving = {self._twin(v, member, part) for v in step.exchange.needs for member in self._members}
            needs = {variable: need for variable, need in needs.items() if variable in moving}
        return replace(step, exchange=replace(step.exchange, needs=needs), vertices=vertices)

    def _work(self, step: Superstep, member: Member, part: int) -> Iterator[Vertices]:
        for each in step.vertices:
            inputs, outputs = (
                tuple(self._view(v, member, part) for v in views) for views in (each.inputs, each.outputs)
            )
            kernel = each.kernel
            if isinstance(kernel, Generate):  # Each replica draws numbers of its own.
                kernel = replace(kernel, key=kernel.key ^ (member.replica << 48))
            if isinstance(kernel, Generate | Lookup | Scatter) and kernel.dealing.ranks > 1:
                kernel = replace(kernel, dealing=kernel.dealing._replace(rank=member.rank))
            yield replace(each, kernel=kernel, inputs=inputs, outputs=outputs)

    def _twin(self, variable: Variable, member: Member, part: int) -> Variable:
        key = variable, member, part if variable in self._own else 0
        if key not in self._twins:
            new = variable
            if key[1:] != (Member(), 0):
                own = tuple(each._replace(start=each.start + member.position(each.group)) for each in new.shares)
                new = replace(variable, index=next(self._numbers), shares=own)
            chip = self._machine.number(self._placement.home(variable), member)
            self._twins[key], self._mappings[new] = new, self._shifted(self._source.mappings[variable], chip)
        return self._twins[key]

    def _wide(self, flag: Variable) -> Variable:
        """The flags of all chips as one variable, so that every group holds some of it."""
        wide = replace(flag, index=next(self._numbers), shape=(flag.size * self._chips,))
        self._mappings[wide] = blocked(wide.shape, (1,))
        return wide

    def _view(self, view: View, member: Member, part: int) -> View:
        def replacement(variable: Variable) -> View:
            if wide := self._flags.get(self._placement.originals.get(variable, variable)):
                first = self._machine.number(self._placement.home(variable), member) * variable.size
                return View.of(wide).slice(0, range(first, first + variable.size))
            return View.of(self._twin(variable, member, part))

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
