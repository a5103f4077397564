"""If, Loop and Scan. A body is scheduled once where its shapes allow that, and is otherwise unrolled."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from ipusim.dtypes import BOOL, INT64, is_float
from ipusim.errors import Error, LimitError
from ipusim.graph import programs
from ipusim.graph.graph import Graph
from ipusim.graph.programs import Copy, Execute, If, Repeat, RepeatWhile
from ipusim.graph.recipes import Recipe
from ipusim.graph.tensor import Tensor, concatenate, normal_axis
from ipusim.layout.views import View
from ipusim.ops.autodiff import backpropagate
from ipusim.ops.folding import NotStaticError
from ipusim.ops.primitive import Gradients, gradient_of, is_wide
from ipusim.ops.registry import Node, Subgraph, Value, operator
from ipusim.scheduler.flatten import check_trips, counted_trips, flatten

MAX_UNROLLED_TRIPS = 10_000
# So few trips are unrolled in any case, which lets their maps fuse and saves the copies between trips.
_FEW_TRIPS = 4


def _is_constant(x: Tensor) -> bool:
    return set(x.view.variables) <= x.graph.constants


def _scalar(x: Value) -> Tensor:
    if not isinstance(x, Tensor) or x.size != 1:
        raise Error("a condition or a trip count must be a tensor of one element")
    return x.reshape(())


def _either(first: Callable[[], list[Value]], second: Callable[[], list[Value]], node: Node) -> list[Value]:
    """Lowers one way or, if that fails, the other. Only the work of the way that succeeds is kept."""
    try:
        with node.budget.attempt(), node.graph.record() as work:
            results = first()
    except LimitError:
        raise
    except Error as error:
        try:
            return second()
        except NotStaticError as other:
            raise (other if isinstance(error, NotStaticError) else error) from None
    node.graph.add(work)
    return results


def _alike(these: Sequence[Value], those: Sequence[Value], what: str) -> list[tuple[Tensor, Tensor]]:
    pairs = [(a, b) for a, b in zip(these, those, strict=False) if isinstance(a, Tensor) and isinstance(b, Tensor)]
    if not len(pairs) == len(these) == len(those) or any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        raise Error(f"{what} must be tensors of the same shapes and types, since an IPU's shapes are fixed")
    return pairs


def _variable_like(x: Tensor) -> Tensor:
    return x.graph.variable(x.shape, x.dtype, full_precision=is_wide(x))


def _captured(graph: Graph, program: programs.Program, first_inside: int) -> list[Tensor]:
    """The variables from outside that a program reads."""
    read = dict.fromkeys(variable for stage in flatten(program) for variable in stage.reads)
    return [Tensor(graph, View.of(variable)) for variable in read if variable.index < first_inside]


@dataclass(frozen=True)
class _Branches:
    condition: Tensor
    results: tuple[list[Tensor], list[Tensor]]


def _run_time_if(*_: object) -> NoReturn:
    raise NotStaticError("a shape depends on which branch an If takes, but an IPU's shapes are fixed when it compiles")


def _run_time_loop(*_: object) -> NoReturn:
    raise NotStaticError("a shape depends on the result of a Loop, but an IPU's shapes are fixed when it compiles")


@operator("If")
def _if(node: Node, condition: Tensor) -> list[Value]:
    graph, condition = node.graph, _scalar(condition)
    bodies: tuple[Subgraph, Subgraph] = node["then_branch"], node["else_branch"]

    def chosen() -> list[Value]:
        return bodies[0 if node.value(condition) else 1]()

    def both() -> list[Value]:
        first_inside = graph.next_number()
        with graph.record() as then:
            these = bodies[0]()
        with graph.record() as otherwise:
            those = bodies[1]()
        pairs = _alike(these, those, "the results of its branches")
        results = [_variable_like(b if is_wide(b) else a) for a, b in pairs]
        for (a, b), result in zip(pairs, results, strict=True):
            then.add(Copy(a, result))
            otherwise.add(Copy(b, result))
        graph.add(program := If(condition, then, otherwise))
        branches = _Branches(condition, ([a for a, _ in pairs], [b for _, b in pairs]))
        arguments = (branches, *_captured(graph, program, first_inside))
        graph.recipes.record(Recipe(_run_time_if, arguments, {}, graph.origin(), tuple(results)))
        return list(results)

    return chosen() if _is_constant(condition) else _either(both, chosen, node)


@gradient_of(_run_time_if)
def _if_gradient(
    dy: Tensor | tuple[Tensor | None, ...], y: object, branches: _Branches, *captured: Tensor
) -> Gradients:
    graph, incoming = branches.condition.graph, dy if isinstance(dy, tuple) else (dy,)
    sums = {x: _variable_like(x) for x in captured if is_float(x.dtype) and not _is_constant(x)}
    variables = [variable for x in sums for variable in x.view.variables]
    stop = {variable for x in captured for variable in x.view.variables}
    bodies = []
    for results in branches.results:
        with graph.record() as body:
            seeds = [(result, seed) for result, seed in zip(results, incoming, strict=True) if seed]
            for total, found in zip(sums.values(), backpropagate(graph, seeds, variables, stop), strict=True):
                graph.add(Copy(found or graph.full(total.shape, 0, total.dtype), total))
        bodies.append(body)
    graph.add(If(branches.condition, *bodies))
    return [sums.get(x) for x in captured]


@operator("Loop")
def _loop(node: Node, limit: Tensor | None = None, condition: Tensor | None = None, *state: Value) -> list[Value]:
    if limit is None and condition is None:
        raise Error("with neither a trip count nor a condition it would never end")
    limit, condition = limit and _scalar(limit), condition and _scalar(condition)
    unrolled = functools.partial(_unrolled_loop, node, limit, condition, list(state))
    rolled = functools.partial(_rolled_loop, node, limit, condition, list(state))
    if node["body"].outputs != 1 + len(state):
        return unrolled()  # the number of trips is then part of a shape
    is_short = limit is not None and _is_constant(limit) and condition is None and node.value(limit) <= _FEW_TRIPS
    return _either(*((unrolled, rolled) if is_short or node.is_differentiated else (rolled, unrolled)), node)


def _rolled_loop(node: Node, limit: Tensor | None, condition: Tensor | None, initial: list[Value]) -> list[Value]:
    graph, first_inside = node.graph, node.graph.next_number()
    firsts = [x for x, _ in _alike(initial, initial, "the values that it carries")]
    state, trip, goes_on = [_variable_like(x) for x in firsts], graph.variable((), INT64), graph.variable((), BOOL)
    true = graph.constant(True)
    most = limit or graph.constant(2**63 - 1)

    def assignment(values: list[Tensor], number: Tensor, step: int, wanted: Tensor) -> Execute:
        compute_set = graph.compute_set("carry")
        for value, variable in zip(values, state, strict=True):
            compute_set.map(lambda x: x, value, out=variable)
        compute_set.map(lambda number: number + step, number, out=trip)
        compute_set.map(lambda wanted, number, most: wanted & (number + step < most), wanted, number, most, out=goes_on)
        return Execute(compute_set)

    start = assignment(firsts, graph.constant(0), 0, condition or true)
    with graph.record() as body:
        again, *results = node["body"](trip, true, *state)
        again = true if condition is None else _scalar(again)
        graph.add(
            assignment([x for x, _ in _alike(results, state, "what it carries from trip to trip")], trip, 1, again)
        )
    count = max(int(node.value(most)), 0) if _is_constant(most) else None
    is_counted = all(_is_constant(flag) and node.value(flag) for flag in (condition or true, again))
    if count is not None and count > programs.MAX_TRIPS:
        if is_counted:
            raise Error(f"its {count:,} trips are past the limit of {programs.MAX_TRIPS:,}")
        count = None  # exporters write a huge count for a while loop
    if is_counted and count is not None:
        check_trips(node.budget.trips * count * max((counted_trips(each.blocks) for each in flatten(body)), default=1))
        loop: programs.Program = Repeat(count, body)
    else:
        loop = RepeatWhile(goes_on, body, trips=1 if count is None else count)
    graph.add(program := programs.Sequence(start, loop))
    arguments = tuple(_captured(graph, program, first_inside))
    graph.recipes.record(Recipe(_run_time_loop, arguments, {}, graph.origin(), tuple(state)))
    return list(state)


def _unrolled_loop(node: Node, limit: Tensor | None, condition: Tensor | None, state: list[Value]) -> list[Value]:
    graph, body, carried = node.graph, node["body"], len(state)
    count, true = None if limit is None else int(node.value(limit)), graph.constant(True)
    rows: list[list[Value]] = []
    while (count is None or len(rows) < count) and (condition is None or node.value(condition)):
        _check_unrolled(len(rows) + 1 if condition or count is None else count)
        with node.budget.trip(len(rows), count) if count and count <= MAX_UNROLLED_TRIPS else contextlib.nullcontext():
            again, *results = body(graph.constant(len(rows)), true, *state)
        condition, state = condition and _scalar(again), results[:carried]
        rows.append(results[carried:])
    return state + _stacked(graph, rows, lambda: body(graph.constant(0), true, *state)[1 + carried :])


def _check_unrolled(trips: int) -> None:
    if trips > MAX_UNROLLED_TRIPS:
        raise Error(f"it must be unrolled, and has more trips than the limit of {MAX_UNROLLED_TRIPS:,} for that")


def _stacked(graph: Graph, rows: list[list[Value]], sample: Callable[[], list[Value]]) -> list[Value]:
    """Stacks what each trip yielded. Without trips, a sample that is never run gives the shapes."""
    with graph.record():
        shown = rows or [sample()]
    columns = zip(*([x for x, _ in _alike(row, shown[0], "what its trips yield")] for row in shown), strict=True)
    return [concatenate([x[None] for x in column])[: len(rows)] for column in columns]


@operator("Scan")
def _scan(node: Node, *inputs: Tensor | None) -> list[Value]:
    tensors = [x for x in inputs if x]
    if node.opset >= 9:
        return list(_unrolled_scan(node, tensors))
    if inputs[0] is not None:
        raise Error("sequence_lens is not supported; convert the model to opset 9 or later")
    # Opset 8 puts a batch axis in front of everything.
    batch = []
    for item in range(size := tensors[0].shape[0]):
        with node.budget.trip(item, size):
            batch.append(_unrolled_scan(node, [x[item] for x in tensors]))
    return [concatenate([x[None] for x in column]) for column in zip(*batch, strict=True)]


def _unrolled_scan(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    graph, body, scanned = node.graph, node["body"], node["num_scan_inputs"]
    carried = len(inputs) - scanned
    if scanned < 1 or carried < 0:
        raise Error(f"num_scan_inputs is {scanned}, but it has {len(inputs)} input(s)")

    def listed(name: str, count: int) -> list[int]:
        values: list[int] = node.get(name) or [0] * count
        if len(values) != count:
            raise Error(f"{name} must have {count} entries, not {len(values)}")
        return values

    directions = listed("scan_input_directions" if node.opset >= 9 else "directions", scanned)
    ways = zip(inputs[carried:], listed("scan_input_axes", scanned), directions, strict=True)
    sequences = [x.move_axis(axis, 0)[:: -1 if backwards else 1] for x, axis, backwards in ways]
    if len(lengths := {x.shape[0] for x in sequences}) > 1:
        raise Error(f"its scanned inputs must have one length, not {sorted(lengths)}")
    _check_unrolled(trips := lengths.pop())
    state, rows = inputs[:carried], []
    for trip in range(trips):
        with node.budget.trip(trip, trips):
            results = body(*state, *(x[trip] for x in sequences))
        state = results[:carried]
        rows.append(results[carried:])
    blanks = [graph.full(x.shape[1:], 0, x.dtype) for x in sequences]
    stacks = [x for x in _stacked(graph, rows, lambda: body(*state, *blanks)[carried:]) if isinstance(x, Tensor)]
    ways = zip(
        stacks, listed("scan_output_axes", len(stacks)), listed("scan_output_directions", len(stacks)), strict=True
    )
    return state + [x[:: -1 if backwards else 1].move_axis(0, normal_axis(axis, x.ndim)) for x, axis, backwards in ways]
