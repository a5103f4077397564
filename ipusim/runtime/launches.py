"""Works out one group's part of a superstep: its messages, and a kernel call for each slab of its tiles' work."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ipusim.dtypes import Shape
from ipusim.kernels.access import Access
from ipusim.kernels.copies import Copies, copies_between
from ipusim.kernels.rounding import Site
from ipusim.kernels.vertices import Kernel, Vertices, operand_boxes
from ipusim.layout.boxes import Boxes, strides_of
from ipusim.layout.memo import memo
from ipusim.layout.views import Variable, View
from ipusim.runtime.meters import counter, counter_layout
from ipusim.runtime.routes import Bounds, incoming, outgoing, own_layout, slabs
from ipusim.runtime.totals import Totals
from ipusim.scheduler.schedule import Schedule, Superstep

# A scattered mapping leaves a group with many slabs. Past this many, a pointwise kernel gets them packed in a row.
_MAX_SLABS = 32

Sends = dict[int, list[tuple[Variable, Copies]]]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    origin: Shape
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    #: For each input, whether the compute set may overwrite it before the kernel has read it.
    endangered: tuple[bool, ...]
    #: None unless the kernel makes float16 values, and the schedule has its own way to round them.
    site: Site | None


@dataclass(frozen=True)
class GroupStep:
    sends: Sends
    senders: frozenset[int]
    launches: tuple[Launch, ...]
    #: How many of the group's elements of each variable the step writes.
    writes: Mapping[Variable, int]


@dataclass(frozen=True)
class Router:
    schedule: Schedule
    bounds: Bounds
    rank: int

    @property
    def tiles(self) -> range:
        return range(*self.bounds[self.rank : self.rank + 2])

    def own(self, variable: Variable) -> Boxes:
        return own_layout(self.schedule.mappings[variable], self.bounds, self.rank)

    def sends(self, needs: Mapping[Variable, Boxes]) -> Sends:
        sends = defaultdict(list)
        for variable, need in needs.items():
            for receiver, layout in outgoing(self.schedule.mappings[variable], need, self.bounds, self.rank).items():
                sends[receiver].append((variable, copies_between(layout, self.own(variable))[self.rank]))
        return dict(sends)

    def inbox(self, needs: Mapping[Variable, Boxes]) -> dict[Variable, Boxes]:
        return {v: incoming(self.schedule.mappings[v], need, self.bounds, self.rank) for v, need in needs.items()}

    def step(self, step: Superstep, totals: Totals) -> GroupStep:
        # One group holds every tile, so nothing crosses its border.
        needs = step.exchange.needs if len(self.bounds) > 2 else {}
        inbox = self.inbox(needs)
        writers = Counter(v for each in step.vertices for v in {v for view in each.outputs for v in view.variables})

        def own(variable: Variable) -> list[Boxes]:
            return [_whole((variable.size,), self.rank) if variable in totals.made else self.own(variable)]

        def readable(variable: Variable) -> list[Boxes]:
            return [*own(variable), *([inbox[variable]] if variable in inbox else [])]

        def is_endangered(view: View, vertices: Vertices) -> bool:
            in_place = vertices.kernel.may_overwrite and view == vertices.outputs[0]
            return any(writers[variable] > in_place for variable in view.variables)

        launches, each_replica = [], max(len(step.vertices) // self.schedule.members, 1)
        for number, each in enumerate(map(totals.applied, step.vertices)):
            rounds = not self.schedule.rounding.is_ieee and each.kernel.rounds(each.work)
            endangered = tuple(is_endangered(view, each) for view in each.inputs)
            for boxes, shape, origin in _calls(each.boxes, each.shape, each.kernel.pointwise, self.bounds, self.rank):
                inputs = tuple(Access.of(*window, readable) for window in _input_windows(each, boxes, shape))
                outputs = tuple(Access.of(*window, own) for window in _output_windows(each, boxes, shape, totals))
                if each.kernel.counts_cycles:
                    outputs += (self._counter_access(each, number, boxes, shape),)
                site = _site(each, number % each_replica, boxes, shape) if rounds else None
                launches.append(Launch(each.kernel.for_call(boxes), origin, inputs, outputs, endangered, site))
        senders = frozenset(sender for layout in inbox.values() for sender in layout.label.tolist())
        writes = Counter[Variable]()
        for variable, _, copies in (piece for each in launches for access in each.outputs for piece in access.pieces):
            assert isinstance(variable, Variable)
            writes[variable] += copies.count
        return GroupStep(self.sends(needs), senders, tuple(launches), writes)

    def _counter_access(self, vertices: Vertices, number: int, boxes: Boxes, shape: Shape) -> Access:
        layout = _packed(counter_layout(vertices, self.tiles).relabel(self.rank))
        return Access.of(View.of(counter(vertices, number)), _packed(boxes), shape, lambda _: [layout])


@memo
def _calls(work: Boxes, shape: Shape, pointwise: bool, bounds: Bounds, rank: int) -> list[tuple[Boxes, Shape, Shape]]:
    """The boxes of each of a group's calls of a kernel, the shape that the kernel sees them in, and their origin."""
    merged = slabs(work, bounds)
    mine = merged.take(merged.label == rank).relabel(0)
    if pointwise:
        # With the cuts of the work's shape, a broadcast operand can stay a view.
        mine = mine.simplify().refine(strides_of(shape))
        if len(mine) > _MAX_SLABS:
            return [(mine, _in_a_row(mine), ())]
        shape = mine.dims or (1,)
    label, start, stop = mine.corners(shape)
    mine = Boxes.of(shape, label, start, stop)
    corners = zip((stop - start).T.tolist(), start.T.tolist(), strict=True)
    return [(mine.take(np.array([row])), tuple(size), tuple(origin)) for row, (size, origin) in enumerate(corners)]


_packed = memo(Boxes.packed)


@memo
def _whole(shape: Shape, label: int = 0) -> Boxes:
    return Boxes.whole(shape).relabel(label).packed()


def _site(vertices: Vertices, number: int, boxes: Boxes, shape: Shape) -> Site:
    def site(boxes: Boxes, shape: Shape) -> Site:
        return Site(number, shape, copies_between(_packed(boxes), _whole((boxes.size,)))[0])

    offsets = (vertices.kernel.offsets_of(len(vertices.inputs) + n) for n in range(len(vertices.outputs)))
    uneven = {n: operand_boxes(boxes, each, ()) for n, each in enumerate(offsets) if each is not None}
    of_outputs = tuple((n, site(own, _in_a_row(own))) for n, own in uneven.items() if len(own))
    return replace(site(boxes, shape), of_outputs=of_outputs)


def _in_a_row(boxes: Boxes) -> Shape:
    return (int(boxes.volumes.sum()),)


def _window(vertices: Vertices, operand: int, view: View, boxes: Boxes, shape: Shape) -> tuple[View, Boxes, Shape]:
    if (offsets := vertices.kernel.offsets_of(operand)) is not None:
        boxes = operand_boxes(boxes, offsets, ())
        shape = _in_a_row(boxes)
    lead = vertices.lead(view)
    return view, _packed(boxes, lead), lead + shape


def _output_windows(
    vertices: Vertices, boxes: Boxes, shape: Shape, totals: Totals
) -> Iterator[tuple[View, Boxes, Shape]]:
    for operand, view in enumerate(vertices.outputs, len(vertices.inputs)):
        if view.whole in totals.made:
            yield view, _whole(view.shape), view.shape
        else:
            yield _window(vertices, operand, view, boxes, shape)


def _input_windows(vertices: Vertices, boxes: Boxes, shape: Shape) -> Iterator[tuple[View, Boxes, Shape]]:
    if vertices.kernel.pointwise:
        yield from (_window(vertices, operand, view, boxes, shape) for operand, view in enumerate(vertices.inputs))
        return
    for view, need in vertices.reads(boxes):
        _, start, stop = need.corners(view.shape)
        yield view, _packed(need), tuple((stop - start)[:, 0].tolist())
