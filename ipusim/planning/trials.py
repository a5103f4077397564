"""Runs a product by a plan, either for good or on trial, for the cost model to price."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Shape
from ipusim.eager.flatten import flatten
from ipusim.eager.graph import Graph
from ipusim.eager.programs import Execute, Program
from ipusim.graph.mappings import bytes_by_tile
from ipusim.ir.tensor import Tensor, concatenate, is_wide
from ipusim.kernels import expr
from ipusim.kernels.elementwise import Rearrange
from ipusim.layout.mappings import ceil_div
from ipusim.layout.views import Variable, View
from ipusim.planning.products import Product, Slicing, stays_on_tiles
from ipusim.scheduler.costs.steps import for_each_step, step_cost
from ipusim.scheduler.liveness import lifetimes
from ipusim.scheduler.schedule import Placement
from ipusim.scheduler.supersteps import supersteps

Operands = tuple[Tensor, ...]


class Choice(NamedTuple):
    """The lengths of a tile's block, in a full slice of `length`."""

    block: Shape
    slicing: Slicing
    length: int


class Cost(NamedTuple):
    """Bytes are those of the fullest tile, and mean what they do in `Estimates`."""

    cycles: int
    temporary_bytes: int
    lasting_bytes: float
    weights_bytes: float
    #: Of the cycles, those that transpose operands, which every grid pays alike.
    rearranging_cycles: int


def run(graph: Graph, product: Product, choice: Choice, y: Tensor, operands: Operands) -> Tensor:
    """Returns `y`, or the results of its slices side by side."""
    axis, count = product.axes[choice.slicing.axis], ceil_div(product.sizes[choice.slicing.axis], choice.length)
    if count == 1:
        product.primitive.launch(graph, y, operands, choice.block, product.partials)
        return y
    slices = (_run_slice(graph, product, choice, y, _sliced(product, choice, operands, n), n) for n in range(count))
    if axis.result is not None:
        return concatenate(list(slices), axis.result)
    total = next(slices)
    for number, part in enumerate(slices, 2):
        _add(graph, total, part, y if number == count else total)
    return y


def _sliced(product: Product, choice: Choice, operands: Operands, number: int) -> Operands:
    axis, start = product.axes[choice.slicing.axis], number * choice.length
    stop = min(start + choice.length, axis.size)
    first, last = start * axis.window.stride, (stop - 1) * axis.window.stride + axis.window.extent
    a, *others = operands
    return (
        a if axis.first is None else a.slice(axis.first, first, last),
        *(b if axis.second is None else b.slice(axis.second, start, stop) for b in others),
    )


def _run_slice(graph: Graph, product: Product, choice: Choice, y: Tensor, operands: Operands, number: int) -> Tensor:
    """A short last slice is cut into as many parts as the others, so that the layout which they chose suits it."""
    position, axis = choice.slicing.axis, product.axes[choice.slicing.axis]
    size, block = min(choice.length, axis.size - number * choice.length), list(choice.block)
    if size < choice.length:
        block[position] = ceil_div(size, ceil_div(choice.length, block[position]))
    if axis.result is None:
        out = graph.new(y.shape, product.partials, f"{graph.scope_name} partials", wide=True)
    else:
        out = graph.new(y.slice(axis.result, stop=size).shape, y.dtype)
    product.primitive.launch(graph, out, operands, tuple(block), product.partials)
    return out


def _add(graph: Graph, total: Tensor, part: Tensor, out: Tensor) -> None:
    compute_set = graph.compute_set("add slices")
    compute_set.map(lambda total, part: expr.cast(total + part, out.dtype), total, part, out=out)
    graph.add(Execute(compute_set))


def trial(graph: Graph, product: Product, choice: Choice, y: Tensor, operands: Operands, *, exact: bool) -> Cost:
    """Prices the compute sets of a plan where the operands really lie.

    Unless it must be `exact`, the first slice is priced for all.
    """
    axis, count = product.axes[choice.slicing.axis], ceil_div(product.sizes[choice.slicing.axis], choice.length)
    new = [x for x in operands[:2] if not graph.mappings.is_mapped(x.view)]
    with graph.tentatively() as program:
        if exact or count == 1:
            result = run(graph, product, choice, y, operands)
            return _cost(graph, program, result, {x: (x, 1) for x in new})
        # An operand without a mapping is laid out by all its slices together, so a variable stands in for the first.
        slices = dict(zip(operands, _sliced(product, choice, operands, 0), strict=True))
        cut = [x for x in new if slices[x].shape != x.shape]
        slices |= {x: _like(slices[x]) for x in cut}
        piled = {x: (slices[x], count if x in cut else 1) for x in new}
        result = _run_slice(graph, product, choice, y, tuple(slices[x] for x in operands), 0)
        if axis.result is None:
            _add(graph, result, result, y)
            result = y
        cost = _cost(graph, program, result, piled, 1 if axis.result is None else count)
    return cost._replace(cycles=count * cost.cycles, rearranging_cycles=count * cost.rearranging_cycles)


def _like(x: Tensor) -> Tensor:
    return Tensor(x.graph, View.of(Variable(x.graph.next_number(), "", x.shape, x.dtype, x.view.storage, is_wide(x))))


def _cost(
    graph: Graph, program: Program, result: Tensor, laid_out: Mapping[Tensor, tuple[Tensor, int]], results: int = 1
) -> Cost:
    """`laid_out` gives, for each operand that had no mapping, what was laid out for it and how many such it has."""
    target, mappings, tasks = graph.target, graph.mappings, list(flatten(program))

    def held(variables: Iterable[Variable]) -> Array:
        tables = ((variable, mappings.of(variable)) for variable in variables)
        return sum((bytes_by_tile(table, v, target.tiles) for v, table in tables), np.zeros(target.tiles))

    steps = list(supersteps(tasks, mappings, target))
    cycles = for_each_step(steps, lambda step: step_cost(step, target, Placement()).total)
    lives = lifetimes(tasks, (), ())
    temporaries = {v: lives[v] for task in tasks for v in task.writes if v not in result.view.variables}
    peak = np.zeros(target.tiles)
    for number, step in enumerate(steps):
        live = held(variable for variable, life in temporaries.items() if life.first <= number <= life.last)
        peak = np.maximum(peak, live + step.buffer_bytes)
    lasting, weights = results * held(result.view.variables), np.zeros(target.tiles)
    for operand, (x, count) in laid_out.items():
        own = count * held(x.view.variables)
        pile = weights if stays_on_tiles(graph, operand) else lasting
        pile += own - own.mean()
    rearranging = sum(
        each for each, step in zip(cycles, steps, strict=True) if isinstance(step.vertices[0].kernel, Rearrange)
    )
    return Cost(
        sum(cycles), int(peak.max()), float((peak + lasting).max() - peak.max()), float(weights.max()), rearranging
    )
