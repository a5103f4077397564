"""Finds the partials that never leave a group. Their product adds them up in registers, in the reduction's order.

They are priced and sized all the same, and the bits are those of groups of one tile, which store and send every one.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ipusim.dtypes import compute_type
from ipusim.jit.loops import RUN_TERMS
from ipusim.kernels.matrix import Product
from ipusim.kernels.reduce import Reduce
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.views import Variable, View
from ipusim.runtime.routes import Bounds, slabs
from ipusim.scheduler.schedule import Schedule


class Totals:
    def __init__(self, stand_ins: Mapping[Variable, Variable]) -> None:
        #: For each such variable, the one that takes its place, with the sum of each run of its parts.
        self.stand_ins = stand_ins
        self.made = frozenset(stand_ins.values())

    def applied(self, vertices: Vertices) -> Vertices:
        kernel = vertices.kernel
        if isinstance(kernel, Product) and (partials := vertices.outputs[0].whole) and partials in self.stand_ins:
            outputs = (View.of(self.stand_ins[partials]),)
            return replace(vertices, kernel=replace(kernel, summing=partials.storage), outputs=outputs)
        if isinstance(kernel, Reduce) and (partials := vertices.inputs[0].whole) and partials in self.stand_ins:
            totals = self.stand_ins[partials]
            inputs = View.of(totals).reshape((totals.shape[0], *vertices.shape)), *vertices.inputs[1:]
            return replace(vertices, kernel=replace(kernel, run_terms=1), inputs=inputs)
        return vertices


def find_totals(schedule: Schedule, bounds: Bounds, rank: int) -> Totals:
    readers, writers = (defaultdict[Variable, list[Vertices]](list) for _ in range(2))
    for each in (each for step in schedule.steps for each in step.vertices):
        for users, views in ((readers, each.inputs), (writers, each.outputs)):
            for variable in (variable for view in views for variable in view.variables):
                users[variable].append(each)
    lasting = {*schedule.resident, *(variable for view in schedule.outputs.values() for variable in view.variables)}

    def is_here(boxes: Boxes) -> bool:
        merged = slabs(boxes, bounds)
        return merged.label.tolist() == [rank] and int(merged.volumes[0]) == merged.size

    def parts_of(variable: Variable, product: Vertices) -> tuple[int, tuple[int, ...]] | None:
        """Their number, and the shape of each."""
        kernel = product.kernel
        if not isinstance(kernel, Product) or product.outputs[0].whole != variable or not is_here(product.boxes):
            return None
        if not schedule.rounding.is_ieee and kernel.rounds(product.work):
            return None
        return math.prod(product.shape[: kernel.part_axes]), product.shape[kernel.part_axes :]

    def adds_up(variable: Variable, reduction: Vertices, parts: int) -> bool:
        kernel = reduction.kernel
        if not isinstance(kernel, Reduce) or replace(kernel, after=None) != Reduce("sum"):
            return False
        is_read_once = not any(variable in view.variables for view in reduction.inputs[1:])
        is_all = reduction.inputs[0].whole == variable and parts * math.prod(reduction.shape) == variable.size
        return is_read_once and is_all and is_here(reduction.boxes)

    stand_ins = {}
    for variable, products in writers.items():
        (cut, *others) = {parts_of(variable, each) for each in products}
        if cut and cut[0] > 1 and not others and variable not in lasting:
            (parts, shape), wide = cut, compute_type(variable.storage)
            if all(adds_up(variable, each, parts) for each in readers[variable]):
                runs = -(-parts // RUN_TERMS)
                stand_ins[variable] = replace(variable, shape=(runs, *shape), dtype=wide, storage=wide)
    return Totals(stand_ins)
