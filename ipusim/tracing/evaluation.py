"""Works out a value on the host while compiling or loading, with the ordinary kernels on one tile."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from ipusim.dtypes import Array
from ipusim.eager.emission import emitted
from ipusim.errors import NotStaticError
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Loader, Op, OperatorGraph, all_ops
from ipusim.kernels.access import read_view
from ipusim.layout.views import Variable, View
from ipusim.options import Options, all_options, target_of
from ipusim.runtime.engine import Engine
from ipusim.runtime.footprint import check_footprint
from ipusim.runtime.local import LocalBackend
from ipusim.scheduler.build import build_schedule
from ipusim.targets.files import load_target

NO_CUT = (
    "and the host cannot read that inside a Loop or an If that stays in the program, with micro-batches or replicas, "
    "or in a decoder's step"
)


@functools.cache
def _scratch_options(tiles: int, seed: int) -> Options:
    """Full precision, and memory enough that no product is sliced."""
    target = replace(load_target(overrides={"tiles": tiles}), tile_memory_bytes=1 << 60)
    return all_options({"target": target, "seed": seed}, is_tile_graph=True)


def evaluate(graph: Builder, view: View, fed: Callable[[Variable], Array], stop: Collection[Variable] = ()) -> Array:
    """`fed` gives the values of `stop`, and the others at which the ops start that are not constants.

    Small constants on the way become known.
    """
    if view.whole and view.whole in graph.known:
        return graph.known[view.whole].reshape(view.shape)
    ops, starts = [], dict[Variable, Loader]()
    for each in graph.ancestors(view.variables, stop):
        if isinstance(each, Variable):
            starts[each] = _loader(graph, each, fed)
        elif reason := each.primitive.why_not_static:
            raise NotStaticError(f"{reason}, {NO_CUT}")
        else:
            ops.append(each)
    small = [variable for op in ops for variable in op.writes if graph.is_known(variable)]
    value, *others = run_ops(graph, ops, starts, [view, *map(View.of, small)])
    graph.known.update(zip(small, others, strict=True))
    return value


def run_ops(graph: Builder, ops: Sequence[Op], starts: Mapping[Variable, Loader], views: Sequence[View]) -> list[Array]:
    if not ops:
        return [read_view(view, lambda variable: starts[variable]()) for view in views]
    outputs = {str(number): view for number, view in enumerate(views)}
    operators = OperatorGraph(tuple(ops), outputs=outputs, constants=starts, next_number=graph.next_number())
    tiles = target_of(graph.options).tiles if any(op.primitive.names_tiles for op in all_ops(ops)) else 1
    scratch = emitted(operators, _scratch_options(tiles, graph.options["seed"]))
    schedule = build_schedule(scratch.tile_graph(), scratch.options)
    check_footprint(schedule, "an expression of constants")
    return list(Engine(schedule, scratch.loaders, LocalBackend()).run({}).values())


def _loader(graph: Builder, variable: Variable, fed: Callable[[Variable], Array]) -> Loader:
    if variable in graph.constants and variable not in graph.known:
        return graph.constants[variable]
    value = graph.known[variable] if variable in graph.known else fed(variable)
    return lambda: value
